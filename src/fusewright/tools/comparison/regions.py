"""Cutting a graph into regions. A cut is a value whose readers get the reference's array in its place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from fusewright.ir import Array, Graph, Node, TensorType, Value, rebuild, topological_order
from fusewright.ir.attributes import symbols_in
from fusewright.transforms.extract import varying_values


def possible_cuts(graph: Graph) -> dict[str, Value]:
    """The values, in order, that have a name of their own and could be inputs: their shapes do not depend on data."""
    varying, known = varying_values(graph), set(graph.input_symbols)
    values = [value for node in graph.nodes for value in node.outputs if value.name and value in varying]
    uses = Counter(value.name for value in (*graph.inputs, *values))
    return {
        value.name: value
        for value in values
        if uses[value.name] == 1
        and graph.outputs.get(value.name, value) is value
        and isinstance(value.type, TensorType)
        and value.dtype.isbuiltin == 1
        and known.issuperset(symbols_in(value.type))
    }


def cuts_between(graph: Graph, groups: Iterable[Sequence[str]], candidates: Iterable[Value]) -> set[Value]:
    """The candidates that split no group of source nodes, such as the nodes of one kernel."""
    groups_of: dict[str, set[int]] = {}
    for number, origins in enumerate(groups):
        for origin in origins:
            groups_of.setdefault(origin, set()).add(number)
    own = {node: {number for origin in node.origins for number in groups_of.get(origin, ())} for node in graph.nodes}
    # A node that is in no group, such as a view, passes on the groups of its neighbours.
    above: dict[Node | None, set[int]] = {None: set()}
    below: dict[Node, set[int]] = {}
    for node in graph.nodes:
        above[node] = own[node] or set().union(*(above[value.node] for value in node.operands))
    for node in reversed(graph.nodes):
        readers = (reader for value in node.outputs for reader in graph.users.get(value, ()))
        below[node] = own[node] or set().union(*(below[reader] for reader in readers))
    return {
        value
        for value in candidates
        if all(above[value.node].isdisjoint(below[reader]) for reader in graph.users.get(value, ()))
    }


def region_of(end: Value, cuts: Collection[Value]) -> list[Node]:
    """The nodes that compute `end` from the cuts."""
    return topological_order([end], lambda value: value in cuts and value is not end, lambda size: None)


def cut_apart(
    graph: Graph, cuts: Collection[Value], ends: Sequence[Value], arrays: Mapping[Value, Array]
) -> tuple[Graph, dict[str, Array]]:
    """One graph that holds the regions of all `ends` side by side, so that they compile at once, and its inputs."""
    stand_ins = {value: Value(value.type, f"cut:{value.name}") for value in cuts}

    def detach(node: Node, inputs: Sequence[Value | None]) -> tuple[Value, ...]:
        return node.with_inputs([stand_ins.get(old, new) for old, new in zip(node.inputs, inputs, strict=True)]).outputs

    apart = rebuild(graph.replace(outputs=list(ends)), detach, inputs=[*graph.inputs, *stand_ins.values()])
    # The graph's own inputs stay even if unread, since they decide the symbolic sizes.
    needed = sorted((value for value in cuts if stand_ins[value] in apart.users), key=lambda value: value.serial)
    inputs = {**{value: value for value in graph.inputs}, **{value: stand_ins[value] for value in needed}}
    feed = {new.name: arrays[old] for old, new in inputs.items()}
    return apart.replace(inputs=list(inputs.values())), feed
