"""Constant folding. Rules, lowering and the exporter each decide what is worth folding, and all compute it here."""

from __future__ import annotations

from fusewright import ops
from fusewright.errors import InputError
from fusewright.evaluate.interpreter import run_node, run_node_later
from fusewright.ir import Node, TensorType, Value, subgraphs


def is_foldable(node: Node) -> bool:
    """Whether the node computes tensors of fixed sizes from constants alone."""
    op = node.op
    if op is ops.constant_op or any(value is not None and value.constant is None for value in node.inputs):
        return False
    if node.symbols or not op.pure or subgraphs(node) or not (op.meaning or op.definition):
        return False
    return all(isinstance(value.type, TensorType) and isinstance(value.size, int) for value in node.outputs)


def folded(node: Node, *, later: bool = False) -> list[Value] | None:
    """The results of a node that `is_foldable` as constants. None if it fails, which it must do only when it runs.

    With `later`, for a node that cannot fail, a large result is computed only when it is read.
    """
    try:
        arrays = (run_node_later if later else run_node)(node, [value and value.constant for value in node.inputs])
    except InputError:
        return None
    return [ops.constant_op(array=array) for array in arrays]
