"""A layer needs all its inputs before it gives anything, so steps whose inputs are fed back must stay apart."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import chain
from typing import NamedTuple

from fusewright.ir import Graph, Node, Value, topological_order


class Run(NamedTuple):
    """Steps that could become one node: what they share, what each reads besides, and what each gives."""

    operands: Sequence[Value]
    inputs: Sequence[Sequence[Value]]
    results: Sequence[Sequence[Value]]


def safe_lengths(graph: Graph, runs: Sequence[Run]) -> list[int]:
    """How many steps of each run can be merged, all runs at once, without making a cycle. It is never one."""
    if not runs:
        return []
    inputs = [value for run in runs for value in chain(*run.inputs)]
    nodes = topological_order([*graph.roots, *inputs], source_of=graph.sizes.get)
    needs = {node: [*node.operands, *filter(None, map(graph.sizes.get, node.symbols))] for node in nodes}
    lengths = [len(run.inputs) for run in runs]
    while culprits := _on_a_cycle(needs, runs, lengths):
        for index in culprits:
            length = _independent_steps(needs, runs[index])
            lengths[index] = length if 2 <= length < lengths[index] else 0
    return lengths


def _on_a_cycle(needs: dict[Node, list[Value]], runs: Sequence[Run], lengths: Sequence[int]) -> set[int]:
    owners = {value: index for index, run in enumerate(runs) for value in chain(*run.results[: lengths[index]])}
    sorter: TopologicalSorter[Hashable] = TopologicalSorter()
    for node, values in needs.items():
        sorter.add(node, *(owners.get(value, value.node) for value in values))
    for index, run in enumerate(runs):
        reads = chain(run.operands, *run.inputs[: lengths[index]])
        sorter.add(index, *(owners.get(value, value.node) for value in reads))
    try:
        sorter.prepare()
    except CycleError as cycle:
        return {item for item in cycle.args[1] if isinstance(item, int)}
    return set()


def _independent_steps(needs: dict[Node, list[Value]], run: Run) -> int:
    """The number of steps before the first whose inputs depend on the run itself."""
    later = set(run.results[0])
    for node, values in needs.items():
        if not later.isdisjoint(values):
            later.update(node.outputs)
    return next((index for index, values in enumerate(run.inputs) if not later.isdisjoint(values)), len(run.inputs))
