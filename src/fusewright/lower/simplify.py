"""Two passes that lowering repeats: spelling out composites, and folding constants."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import InputError
from fusewright.evaluate import run_node
from fusewright.ir import Graph, Node, Op, TensorType, Value, rebuild, subgraphs

SMALL_TENSOR = 4096
PACKING_GROWTH = 64


def expand_composites(graph: Graph, keep: Callable[[Node], bool]) -> Graph:
    """Replaces each node that has a definition by it, unless `keep` says otherwise."""

    def expands(node: Node) -> bool:
        return node.op.definition is not None and not keep(node)

    while any(map(expands, graph.nodes)):
        graph = rebuild(graph, lambda node, inputs: node.op.expand(node, inputs) if expands(node) else None)
    return graph


def fold_constants(graph: Graph, always: tuple[Op, ...] = ()) -> Graph:
    """Computes what depends only on constants, unless that takes more memory than they do.

    The ops in `always` pack weights, and may grow them by `PACKING_GROWTH`.
    """

    def fold(node: Node, inputs: list[Any]) -> list[Value] | None:
        arrays = [value and value.constant for value in inputs]
        if (
            any(value and array is None for value, array in zip(inputs, arrays, strict=True))
            or node.output.constant is not None
        ):
            return None
        if node.symbols or not node.op.pure or subgraphs(node) or not (node.op.meaning or node.op.definition):
            return None
        sizes: list[Any] = [value.size if isinstance(value.type, TensorType) else None for value in node.outputs]
        allowed = sum(array.size for array in arrays if array is not None) + SMALL_TENSOR
        if not all(isinstance(size, int) for size in sizes) or sum(sizes) > allowed * (
            PACKING_GROWTH if node.op in always else 1
        ):
            return None
        try:
            return [ops.constant(np.asarray(array)) for array in run_node(node.with_inputs(inputs), arrays)]
        except InputError:  # It must fail only if it runs.
            return None

    return rebuild(graph, fold)
