"""Stacking along a new last axis, as for the parts of complex numbers, by shuffles instead of strided stores."""

from __future__ import annotations

from fusewright.codegen.language import flatten, ramp_in
from fusewright.ir import TensorType, Value, primitive
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.elementwise import elements
from fusewright.kernels.transpose import store_interleaved


@primitive
def interleaved_pairs(first: Value, second: Value) -> TensorType:
    """The concatenation of two tensors whose last axis has length 1, along that axis."""
    return TensorType(first.dtype, (*first.shape[:-1], 2))


@kernel(interleaved_pairs, read_once=(0, 1), epilogue=False, flops=lambda node: 0)
def interleave(context: KernelContext) -> None:
    shape = context.inputs[0].shape
    for at in elements(context.machine, shape, 4):
        store_interleaved(context.outputs[0] + 2 * flatten(at, shape), ramp_in(*at), [x[at] for x in context.inputs])
