"""The names of nodes, and the `exclude=` option that picks nodes by them."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase

from fusewright.errors import InputError
from fusewright.ir import Graph, Node, Value, rebuild, subgraphs, with_bodies

EXCLUDED = "it is excluded"


def with_named_nodes(graph: Graph, source: Graph | None = None) -> Graph:
    """The graph, in which a node that has no name takes that of its result, or its op's with a number.

    A node that stands for several of the `source` goes first by the name of one with the same op.
    """
    numbers = {node: number for number, node in enumerate(node for node in graph.nodes if node.inputs)}
    alike = {(node.op, name) for node in (source or graph).nodes for name in node.origins}

    def named(node: Node, inputs: list[Value | None]) -> tuple[Value, ...] | None:
        if not node.inputs:
            return None
        names = node.origins or [node.output.name or f"{node.op.name}_{numbers[node]}"]
        origins = tuple(sorted(names, key=lambda name: (node.op, name) not in alike))
        bodies = {name: with_named_nodes(body) for name, body in subgraphs(node).items()}
        return node.copy(inputs, origins, bodies).outputs

    return rebuild(graph, named)


def excluded_names(graph: Graph, patterns: Iterable[str] | str) -> set[str]:
    """The nodes whose own name, or that of their weights, is one of the patterns or matches it as a file name would."""
    origins: dict[str, set[str]] = {}
    for node in with_bodies(graph.nodes):
        for name in node.origins if node.inputs else ():
            for spelling in (name, name.lstrip("/")):  # PyTorch's exporter starts every name with a slash.
                origins.setdefault(spelling, set()).add(name)
        for value in node.operands:
            if value.name and value.constant is not None:
                origins.setdefault(value.name, set()).update(node.origins)
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) or not isinstance(patterns, Iterable) else patterns:
        if not isinstance(pattern, str):
            raise InputError(f"exclude takes names of nodes, or patterns for them, not {pattern!r}")
        if not (names := [name for name in origins if name == pattern or fnmatchcase(name, pattern)]):
            hint = "".join(f"; did you mean {close!r}?" for close in difflib.get_close_matches(pattern, origins, 1))
            raise InputError(f"no node matches {pattern!r}, so it cannot be excluded{hint}")
        found.update(*map(origins.__getitem__, names))
    return found


def is_excluded(node: Node, names: set[str]) -> bool:
    return not names.isdisjoint(node.origins)
