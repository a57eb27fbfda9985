"""All that a kernel of your own needs: declaring its op, the kernel language, and mathematics on its values.

docs/extending.md describes these names. They stay the same from release to release, unlike the modules they come from.
"""

from __future__ import annotations

from functools import partial

from fusewright import ops
from fusewright.codegen.language import (
    Buffer,
    Expression,
    Variable,
    across_lanes,
    below,
    flatten,
    lift,
    local,
    loop,
    loops,
    multiply_add,
    otherwise,
    select,
    vectors,
    when,
)
from fusewright.ir import Op, TensorType, Value, primitive
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.elementwise import elements
from fusewright.kernels.fusion.composition import evaluate
from fusewright.kernels.tasks import each_row

__all__ = [
    "Buffer", "Expression", "KernelContext", "TensorType", "Variable", "absolute", "across_lanes", "below", "compute",
    "cos", "each_row", "elements", "erf", "exp", "flatten", "floor", "kernel", "local", "log", "loop", "loops",
    "maximum", "minimum", "multiply_add", "otherwise", "primitive", "select", "sigmoid", "sin", "sqrt", "tanh",
    "vectors", "when",
]  # fmt: skip


def compute(op: Op, *operands: Expression | float, **attributes: object) -> Expression:
    """Any elementwise op of `fw.ops` on a kernel's values. Numbers take the dtype of the last value."""
    dtype = [item.dtype for item in operands if isinstance(item, Expression)][-1]
    values = [lift(item, dtype) for item in operands]
    like = [Value(TensorType(item.dtype, ())) for item in values]
    return evaluate(lambda *inputs: [op(*inputs, **attributes)], like, values)[0]


absolute, floor, sqrt, maximum, minimum = (
    partial(compute, op) for op in (ops.absolute, ops.floor, ops.sqrt, ops.maximum, ops.minimum)
)
exp, log, tanh, sigmoid, erf, sin, cos = (
    partial(compute, op) for op in (ops.exp, ops.log, ops.tanh, ops.sigmoid, ops.erf, ops.sin, ops.cos)
)
