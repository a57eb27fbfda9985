"""Stacking along a new last axis, as for the parts of complex numbers, by shuffles instead of strided stores."""

from __future__ import annotations

from fusewright.codegen.language import flatten, join, lift, ramp_in, shuffle
from fusewright.ir import TensorType, Value, primitive
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.elementwise import elements


@primitive
def interleaved_pairs(first: Value, second: Value) -> TensorType:
    """The concatenation of two tensors whose last axis has length 1, along that axis."""
    return TensorType(first.dtype, (*first.shape[:-1], 2))


@kernel(interleaved_pairs, read_once=(0, 1), epilogue=False, flops=lambda node: 0)
def interleave(context: KernelContext) -> None:
    shape = context.inputs[0].shape
    for at in elements(context.machine, shape, 4):
        lanes, count = (used.lanes, used.count) if (used := ramp_in(*at)) else (1, 1)
        both = join([lift(part[at], lanes=lanes) for part in context.inputs])
        pairs = shuffle(both, [lane + side for lane in range(lanes) for side in (0, lanes)])
        context.outputs[0].store(2 * flatten(at, shape), pairs, 2 * lanes, 2 * count)
