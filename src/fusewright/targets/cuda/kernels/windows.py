"""Convolution and pooling, on channels-last images."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fusewright import ops
from fusewright.codegen.language import (
    Expression,
    Variable,
    all_of,
    below,
    lift,
    multiply_add,
    select,
    unflatten,
)
from fusewright.codegen.triton.tiles import Lanes, guarded, summing
from fusewright.ir import Dimension, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import product
from fusewright.kernels.context import Source
from fusewright.kernels.conv.depthwise import depthwise
from fusewright.kernels.conv.input_bands import Placement
from fusewright.kernels.scalar.table import SCALARS
from fusewright.ops.reductions import identity_element
from fusewright.targets.cuda.kernels.context import KernelContext, kernel
from fusewright.targets.cuda.kernels.elementwise import each_element
from fusewright.targets.cuda.kernels.products import split_shape, write_products
from fusewright.targets.cuda.kernels.tiling import Tiling

UNROLLED_TAPS = 25


@primitive
def implicit_conv(
    x: Value, matrices: Value, *, shape: Shape, placement: Placement, groups: int, tiling: Tiling | None, packed: bool
) -> TensorType:
    """The product of patches, which are never stored, and `matrices` of [groups, window * channels, filters].

    A later pass adds the `tiling`, and says whether it has `packed` the matrices.
    """
    return TensorType(x.dtype, split_shape(shape, tiling))


def _read_tap(x: Source, placement: Placement, pixel: Shape, tap: Shape, channel: Dimension, fill: float) -> Expression:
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
def convolve(
    context: KernelContext, *, shape: Shape, placement: Placement, groups: int, tiling: Tiling, packed: bool
) -> None:
    x = context.inputs[0]
    channels, filters = x.shape[-1] // groups, shape[-1] // groups

    def patches(group: Dimension, pixel: Dimension, places: Lanes) -> Expression:
        *tap, channel = unflatten(places.at, (*placement.window, channels))
        return _read_tap(x, placement, unflatten(pixel, shape[:-1]), tuple(tap), group * channels + channel, 0)

    write_products(
        context,
        (groups, product(shape[:-1]), filters, product(placement.window) * channels),
        patches,
        lambda group: (group,),
        lambda group, pixel, column: (pixel * groups + group) * filters + column,
    )


@kernel(depthwise, read_once=())
def slide(context: KernelContext, *, shape: Shape, placement: Placement, combiner: str) -> None:
    (x, weights), offset = context.inputs, each_element(context, product(shape))
    *pixel, channel = unflatten(offset, shape)
    identity, taps = identity_element(combiner, x.dtype), product(placement.window)
    result = Variable(identity, x.dtype)
    # A loop would wait for each load before it starts the next.
    if isinstance(taps, int) and taps <= UNROLLED_TAPS:
        turns: Iterable[tuple[Dimension, Sequence[Variable]]] = ((number, [result]) for number in range(taps))
    else:
        turns = summing(taps, [result], levels=2 if combiner == "add" else 0)
    for number, (total,) in turns:
        tap = unflatten(number, placement.window)
        element = _read_tap(x, placement, tuple(pixel), tap, channel, identity)
        if weights:
            total.value = multiply_add(element, weights[(*tap, channel)], total.value)
        else:
            total.value = SCALARS[getattr(ops, combiner)](total.value, element)
    context.write(offset, result.value)
