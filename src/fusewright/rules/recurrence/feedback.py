"""A layer needs all its inputs before it gives anything, so steps whose inputs are fed back must stay unrolled."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from graphlib import CycleError, TopologicalSorter

from fusewright.ir import Graph, Node, Value, topological_order
from fusewright.rules.recurrence.chains import Chain


def without_feedback(graph: Graph, chains: Sequence[Chain]) -> list[Chain]:
    """The chains, shortened or dropped until replacing them all makes no cycle."""
    inputs = [value for chain in chains for step in chain.inputs for value in step]
    nodes = topological_order([*graph.roots, *inputs], source_of=graph.sizes.get)
    needs = {node: [*node.operands, *filter(None, map(graph.sizes.get, node.symbols))] for node in nodes}
    chains = list(chains)
    while culprits := _on_a_cycle(needs, chains):
        for chain in culprits:
            length = _independent_steps(needs, chain)
            if not 2 <= length < len(chain.steps):
                chains.remove(chain)
            del chain.steps[length:], chain.inputs[length:]
    return chains


def _on_a_cycle(needs: dict[Node, list[Value]], chains: Sequence[Chain]) -> set[Chain]:
    owners = {value: chain for chain in chains for step in chain.steps for value in (step.hidden, step.memory) if value}
    sorter: TopologicalSorter[Hashable] = TopologicalSorter()
    for node, values in needs.items():
        sorter.add(node, *(owners.get(value, value.node) for value in values))
    for chain in chains:
        values = [*chain.operands, *(value for step in chain.inputs for value in step)]
        sorter.add(chain, *(owners.get(value, value.node) for value in values))
    try:
        sorter.prepare()
    except CycleError as cycle:
        return {item for item in cycle.args[1] if isinstance(item, Chain)}
    return set()


def _independent_steps(needs: dict[Node, list[Value]], chain: Chain) -> int:
    """The number of steps before the first whose inputs depend on the chain itself."""
    later = {chain.steps[0].hidden, chain.steps[0].memory}
    for node, values in needs.items():
        if not later.isdisjoint(values):
            later.update(node.outputs)
    return next((index for index, values in enumerate(chain.inputs) if not later.isdisjoint(values)), len(chain.steps))
