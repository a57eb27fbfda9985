"""Computing what does not depend on the inputs, and computing nothing twice."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import InputError
from fusewright.evaluate import run_node
from fusewright.ir import HALF_FLOATS, Node, Op, TensorType, Value, subgraphs
from fusewright.rewrite import Match, each_node, need, rule

SMALL_BYTES = 4096
"""A result of this size is folded even if its operands are smaller."""

VIEWS = (ops.reshape, ops.transpose, ops.slice, ops.assume_shape)
KEPT = (ops.constant_op, ops.dequantize, ops.broadcast_to)


def _is_foldable(op: Op) -> bool:
    return op.pure and op not in KEPT and bool(op.meaning or op.definition)


def _folded(node: Node) -> list[Any] | None:
    arrays = [value and value.constant for value in node.inputs]
    if any(array is None and value for array, value in zip(arrays, node.inputs, strict=True)) or node.symbols:
        return None
    if subgraphs(node) or not all(isinstance(value.type, TensorType) for value in node.outputs):
        return None
    if node.op not in VIEWS:
        made = sum(value.tensor.bytes for value in node.outputs)
        given = sum(value.tensor.bytes for value in set(node.operands))
        need(isinstance(made, int) and made <= max(given, SMALL_BYTES), "the result is larger than its operands")
        # Arithmetic on half floats is done in float32, and its result is not rounded before the next op.
        rounds = node.op not in (ops.cast, ops.concatenate, ops.gather, ops.pad, ops.negative, ops.where)
        need(not rounds or all(value.dtype not in HALF_FLOATS for value in node.outputs), "it would round early")
    try:
        return [ops.constant(np.asarray(array)) for array in run_node(node, arrays)]
    except InputError as problem:
        return need(False, f"it fails, which must be left to run time: {problem}")


@rule(each_node(where=lambda op: _is_foldable(op) and op is not ops.matmul))
def fold_constants(node: Node) -> list[Value] | None:
    """Computes nodes whose operands are constants, unless that makes the model larger."""
    return _folded(node)


@rule(ops.matmul)
def fold_constant_products(node: Node) -> list[Value] | None:
    """Computes matrix products of constants."""
    return _folded(node)


@rule(each_node(where=lambda op: op.pure))
def merge_equal_nodes(node: Node, match: Match) -> tuple[Value, ...] | None:
    """Keeps one of several nodes with the same op, inputs and attributes."""
    twin = match.graph.twin(node)
    return None if twin is node else twin.outputs
