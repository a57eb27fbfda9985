"""The form in which every target states its lowering: a list of named passes from graph to graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from fusewright.errors import Error
from fusewright.ir import Graph, Op, Value, rebuild
from fusewright.machine.variants import overriding

Lowering: TypeAlias = Callable[..., Sequence[Value] | Value | None]
"""Takes a node and its new inputs, and gives its new outputs, or None to keep it."""

PREFIX = "lower."
OPTIONAL = ("lower.fusion", "lower.integers", "lower.layouts", "lower.winograd")
"""What `skip=` can turn off. The other passes are needed for every node to have a kernel."""
WINOGRAD_VARIANTS = ("winograd", "integer_winograd", "float_inner_product")


class Pass(NamedTuple):
    name: str
    run: Callable[[Graph], Graph]


def run_passes(graph: Graph, passes: Iterable[Pass], skip: Collection[str] = ()) -> Graph:
    """The graph after each pass in turn, but for those that `skip` names as "lower.NAME"."""
    if unknown := [name for name in skip if name.startswith(PREFIX) and name not in OPTIONAL]:
        raise Error(f"there is no pass {unknown[0]!r} to skip; the passes are {', '.join(OPTIONAL)}")
    with overriding(avoid=WINOGRAD_VARIANTS if "lower.winograd" in skip else ()):
        for name, run in passes:
            if PREFIX + name not in skip:
                graph = run(graph)
    return graph


def by_op(lowerings: Mapping[Op, Lowering], *context: object) -> Callable[[Graph], Graph]:
    """A pass that replaces each node of these ops by `lowering(*context, node, *inputs)`."""

    def run(graph: Graph) -> Graph:
        if not any(node.op in lowerings for node in graph.nodes):
            return graph
        return rebuild(
            graph, lambda node, inputs: lowerings[node.op](*context, node, *inputs) if node.op in lowerings else None
        )

    return run
