"""Settling the Switch and Merge nodes with which a graph chooses between training and inference."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from fusewright.frontends.tensorflow.graph_file import Port, SourceNode

ANY_OUTPUT = -1
"""The port that a control input reads."""


def settle_conditions(nodes: Mapping[str, SourceNode]) -> None:
    """Where a condition is a constant, or a placeholder that defaults to one, only the taken side is kept."""
    readers: dict[Port, list[SourceNode]] = defaultdict(list)
    pending: list[Port] = []
    for node in nodes.values():
        for source in (*node.inputs, *((name, ANY_OUTPUT) for name in node.controls)):
            readers[source].append(node)
        if node.kind == "Switch" and (taken := _truth(nodes, node.inputs[1])) is not None:
            node.kind, node.inputs = "IdentityN", [node.inputs[0]] * 2
            pending.append((node.name, int(not taken)))
    outputs = defaultdict(list)
    for source in readers:
        outputs[source[0]].append(source)
    dead: set[Port] = set()
    while pending:
        if (source := pending.pop()) not in dead:
            dead.add(source)
            for node in readers.get(source, ()):
                if node.kind != "Merge" or dead.issuperset(node.inputs):
                    pending.extend(outputs[node.name])
    for node in nodes.values():
        if node.kind == "Merge" and len(live := [source for source in node.inputs if source not in dead]) == 1:
            node.kind, node.inputs = "Identity", live


def _truth(nodes: Mapping[str, SourceNode], condition: Port) -> bool | None:
    seen = set()
    while (node := nodes.get(condition[0])) and node not in seen:
        if node.kind == "Const":
            return bool(node.option("value").all())
        if node.kind not in ("Identity", "IdentityN", "Switch", "PlaceholderWithDefault"):
            break
        seen.add(node)
        condition = node.inputs[condition[1] if node.kind == "IdentityN" else 0]
    return None
