"""Convolution and pooling, on channels-last images."""

from __future__ import annotations

from typing import Any

from fusewright import ops
from fusewright.codegen.language import (
    Expression,
    Variable,
    all_of,
    below,
    lift,
    loops,
    multiply_add,
    select,
    unflatten,
)
from fusewright.codegen.triton.tiles import Lanes, guarded
from fusewright.ir import Dimension, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import product
from fusewright.kernels.context import Source
from fusewright.kernels.conv.depthwise import depthwise
from fusewright.kernels.conv.input_bands import Placement
from fusewright.kernels.scalar.table import SCALARS
from fusewright.ops.reductions import identity_element
from fusewright.targets.cuda.kernels.context import KernelContext, kernel
from fusewright.targets.cuda.kernels.elementwise import each_element
from fusewright.targets.cuda.kernels.products import multiply, share_tiles


@primitive
def implicit_conv(x: Value, matrices: Value, *, shape: Shape, placement: Placement) -> TensorType:
    """The product of patches, which are never stored, and `matrices` of [groups, window * channels, filters]."""
    return TensorType(x.dtype, shape)


def _read_tap(x: Source, placement: Placement, pixel: Shape, tap: Shape, channel: Dimension, fill: Any) -> Expression:
    """The element under one tap of a result pixel's window, or `fill` in the padding."""
    image, *corner = pixel
    at, conditions = [], []
    for axis, size in enumerate(x.shape[1:-1]):
        position = corner[axis] * placement.strides[axis] + tap[axis] * placement.dilations[axis] - placement.low[axis]
        inside = all_of(
            placement.low[axis] == 0 or below(-1, position), placement.high[axis] == 0 or below(position, size)
        )
        at.append(guarded(position, inside, size))
        conditions.append(inside)
    element = x[(image, *at, channel)]
    for inside in conditions:
        element = select(inside, element, lift(fill, x.dtype))
    return element


@kernel(implicit_conv, read_once=())
def convolve(context: KernelContext, *, shape: Shape, placement: Placement) -> None:
    x, matrices = context.inputs
    groups, depth, filters = matrices.shape
    channels = x.shape[-1] // groups
    group, tile = share_tiles(context, groups, product(shape[:-1]), filters)

    def patches(places: Lanes) -> Expression:
        *tap, channel = unflatten(places.at, (*placement.window, channels))
        return _read_tap(x, placement, unflatten(tile.rows.at, shape[:-1]), tuple(tap), group * channels + channel, 0)

    (total,) = multiply(context, tile, depth, patches, lambda place: matrices[group, place, tile.columns.at])
    context.write((tile.rows.at * groups + group) * filters + tile.columns.at, total)


@kernel(depthwise, read_once=())
def slide(context: KernelContext, *, shape: Shape, placement: Placement, combiner: str) -> None:
    (x, weights), offset = context.inputs, each_element(context, product(shape))
    *pixel, channel = unflatten(offset, shape)
    identity = identity_element(combiner, x.dtype)
    total = Variable(identity, x.dtype)
    for tap in loops(placement.window):
        element = _read_tap(x, placement, tuple(pixel), tap, channel, identity)
        if weights:
            total.value = multiply_add(element, weights[(*tap, channel)], total.value)
        else:
            total.value = SCALARS[getattr(ops, combiner)](total.value, element)
    context.write(offset, total.value)
