"""Convolutions, dense layers and pools, restated as the ops that are computed row by row.

A node that they do not cover stays as it is, for the general kernels.
"""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Dimension, DType, Node, Op, Value
from fusewright.ir.dimensions import product, round_up
from fusewright.kernels.conv.input_bands import Placement
from fusewright.lower.layouts import lies_channels_last
from fusewright.lower.passes import Lowering
from fusewright.ops.reductions import COMBINERS, identity_element
from fusewright.ops.windows import pool_placement, window_counts
from fusewright.targets.mcu.kernels.convolution import Tiling, row_conv
from fusewright.targets.mcu.kernels.microkernel import merged_excess, pack_words
from fusewright.targets.mcu.kernels.rows import SUM_BLOCK, Sizes, fixed
from fusewright.targets.mcu.kernels.scalars import drop_zeros
from fusewright.targets.mcu.kernels.windows import (
    LARGEST_OFFSET,
    pack_columns,
    row_three_by_three,
    row_totals,
    row_windows,
)
from fusewright.targets.mcu.lower.hybrid import as_int8_if_exact

POINTWISE = Placement((1, 1), (1, 1), (1, 1), (0, 0), (0, 0))
PLAIN_TILES = {3: (2, 3.2), 5: (1, 3.2), 4: (1, 3.3), 2: (2, 3.5), 1: (4, 4.9)}
MERGED_TILES = {4: (2, 2.9), 3: (2, 2.9), 5: (1, 2.9), 2: (2, 3.1), 1: (4, 3.9)}
"""For so many pixels: the filters that fill the other registers, and the instructions for four products."""
FLOAT_FILTERS = 4
SMALL_INTEGERS = (np.int8, np.uint8, np.int16)


def _as_image(x: Value, placement: Placement) -> tuple[Value, Placement]:
    """[batch, channels, *space] as channels last with two spatial axes. A single column becomes a single row."""
    x = ops.move_axis(x, 1, -1)
    if x.rank == 4 and (x.shape[2], *(item[1] for item in placement)) != (1, *(item[1] for item in POINTWISE)):
        return x, placement
    row = Placement._make((idle[0], item[0]) for idle, item in zip(POINTWISE, placement, strict=True))
    return ops.reshape(x, shape=(x.shape[0], 1, x.shape[1], x.shape[-1])), row


def _from_image(image: Value, node: Node) -> Value:
    batch, channels, *space = node.output.shape
    shape = (batch, *space, channels)
    return ops.move_axis(ops.reshaped(image, shape), -1, 1)


def _result_shape(x: Value, placement: Placement, channels: Dimension) -> Sizes:
    return fixed((x.shape[0], *window_counts(x.shape[1:3], *placement), channels))


def _numbers(
    x: Value, weights: Value, x_zero: Value | None, weights_zero: Value | None, zero_shape: Sizes
) -> tuple[Array, float] | None:
    """The weights less their zero points, and the element that pads `x`, if the row kernels can take them."""
    fill, zero = (value.constant if value else np.array(0) for value in (x_zero, weights_zero))
    if weights.constant is None or fill is None or zero is None:
        return None
    if x.dtype == np.float32:
        return weights.constant, 0.0
    if x.dtype not in SMALL_INTEGERS or weights.dtype.itemsize > 1 or fill.size > 1:
        return None
    centred = weights.constant.astype(np.int16) - zero.astype(np.int16).reshape(zero_shape)
    return (centred, fill.item()) if centred.min() >= -128 and centred.max() < 128 else None


def _would_drift(x: Value, terms: Dimension) -> bool:
    """Whether a float sum is too long for a kernel that keeps one running total. The general kernels sum in blocks."""
    return x.dtype == np.float32 and fixed([terms])[0] > SUM_BLOCK


def _plus(total: Value, correction: Array) -> Value:
    return total + correction.astype(np.int32) if correction.any() else total


def _product(x: Value, weights: Array, placement: Placement, fill: float, has_dsp: bool) -> Value:
    """The convolution by weights of [filters, depth], with the zero point's share taken out afterwards."""
    shape = _result_shape(x, placement, len(weights))
    by_words = x.dtype == np.int8 and x.shape[3] % 4 == 0
    excess = merged_excess(weights) if by_words and has_dsp else None
    tiles = PLAIN_TILES if excess is None else MERGED_TILES
    fitting = [count for count in tiles if count <= shape[2]]
    pixels = min(fitting, key=lambda count: round_up(shape[2], count) * tiles[count][1])
    attributes = {"shape": shape, "placement": placement, "fill": fill}
    if x.dtype == np.float32:
        filters = min(FLOAT_FILTERS, len(weights))
        panels = np.pad(weights, [(0, -len(weights) % filters), (0, 0)]).reshape(-1, filters, weights.shape[1])
        return row_conv(x, as_int8_if_exact(panels.swapaxes(1, 2)), tiling=Tiling(pixels, filters), **attributes)
    tiling = Tiling(pixels, min(tiles[pixels][0], len(weights)), by_words, excess is not None)
    total = row_conv(x, pack_words(weights, tiling.filters, tiling.merged, not by_words), tiling=tiling, **attributes)
    correction = -fill * weights.sum(1, np.int64)
    return _plus(total, correction) if excess is None else _plus(drop_zeros(total, bits=8), correction - excess)


def _depthwise(x: Value, weights: Array, placement: Placement, fill: float, has_dsp: bool) -> Value:
    """The same for weights of [filters, *window], each of which reads one channel."""
    attributes = {"shape": _result_shape(x, placement, len(weights)), "placement": placement, "fill": fill}
    by_taps = np.ascontiguousarray(np.moveaxis(weights, 0, -1))
    if x.dtype == np.float32:
        return row_windows(x, as_int8_if_exact(by_taps), combiner="add", dtype=x.dtype, **attributes)
    slides = (
        placement.window == (3, 3)
        and placement.dilations[1] == 1
        and max(fixed((placement.low[1], placement.high[1]))) < 3
    )
    in_pairs = has_dsp and x.dtype == np.int8 and x.shape[3] == len(weights)
    if in_pairs and slides and len(weights) <= LARGEST_OFFSET // 2:
        total = row_three_by_three(x, pack_columns(weights), **attributes)
    else:
        attributes["by_words"] = in_pairs and len(weights) % 4 == 0
        total = row_windows(x, by_taps.astype(np.int8), combiner="add", dtype=np.dtype(np.int32), **attributes)
    return _plus(total, -fill * weights.sum((1, 2), np.int64))


def _without_padding(x: Value, placement: Placement, fill: float) -> tuple[Value, Placement]:
    """Takes a `pad` with the window's own filling into the window, so that rows need not be copied."""
    inner, order = x, tuple(range(x.rank))
    if x.node and x.op is ops.transpose:
        inner, order = x.node.inputs[0], x.node.attributes["permutation"]
    if not inner.node or inner.op is not ops.pad or inner.node.attributes["mode"] != "constant":
        return x, placement
    source, filling = inner.node.inputs
    low, high = (tuple(inner.node.attributes[side][axis] for axis in order) for side in ("low", "high"))
    if (
        any(low[:2] + high[:2])
        or min(low + high) < 0
        or (filling.constant if filling else 0) != fill
        or not source.size
    ):
        return x, placement
    low, high = (tuple(map(sum, zip(a[2:], b, strict=True))) for a, b in ((low, placement.low), (high, placement.high)))
    return ops.transpose(source, permutation=order), placement._replace(low=low, high=high)


def _conv(node: Node, has_dsp: bool, x: Value, weights: Value, *rest: Value | None) -> Value | None:
    attributes = dict(node.attributes)
    groups, (bias, *zeros) = attributes.pop("groups"), (*rest, None, None) if node.op is ops.conv else (None, *rest)
    if x.rank > 4 or (groups > 1 and weights.shape[1] != 1) or (node.op is ops.conv and x.dtype != np.float32):
        return None
    if (numbers := _numbers(x, weights, zeros[0], zeros[1], (-1, *[1] * (x.rank - 1)))) is None:
        return None
    filters, fill = np.moveaxis(numbers[0], 1, -1), numbers[1]
    x, placement = _as_image(*_without_padding(x, Placement(weights.shape[2:], **attributes), fill))
    if groups > 1:
        if _would_drift(x, filters[0].size):
            return None
        total = _depthwise(x, filters.reshape(len(filters), *placement.window), placement, fill, has_dsp)
    else:
        total = _product(x, filters.reshape(len(filters), -1), placement, fill, has_dsp)
    return _from_image(total + bias if bias else total, node)


def _dense(
    node: Node, has_dsp: bool, x: Value, weights: Value, x_zero: Value | None = None, zero: Value | None = None
) -> Value | None:
    if weights.rank != 2 or (node.op is ops.matmul and x.dtype != np.float32):
        return None
    if (zero and zero.shape[-1:] not in ((), (zero.size,))) or not (
        numbers := _numbers(x, weights, x_zero, zero, (-1,))
    ):
        return None
    matrix, fill = numbers
    image = x.node.inputs[0] if x.node and x.op is ops.reshape and x.rank == 2 else x
    if image.rank == 4 > x.rank and image.shape[0] == x.shape[0] and lies_channels_last(image):
        # A flattened image is read as it lies, with the weights in that order.
        matrix = np.moveaxis(matrix.reshape(*image.shape[1:], -1), 0, 2).reshape(matrix.shape)
        x = ops.move_axis(image, 1, -1)
    rows = ops.reshape(x, shape=(1, 1, x.size // len(matrix), len(matrix)))
    return ops.reshape(_product(rows, matrix.T, POINTWISE, fill, has_dsp), shape=node.output.shape)


def _before_widening(x: Value) -> tuple[Value, int]:
    """The small integers that `x` widens, if it does, and the zero point that it takes from them."""
    inner, zero = x, 0
    if x.node and x.op is ops.subtract and x.node.inputs[1].constant is not None and x.node.inputs[1].rank == 0:
        inner, zero = x.node.inputs[0], x.node.inputs[1].constant.item()
    if (
        inner.node
        and inner.op is ops.cast
        and x.dtype == np.int32
        and (source := inner.node.inputs[0]).dtype in SMALL_INTEGERS
    ):
        limits = np.iinfo(source.dtype)
        return (source, zero) if limits.min <= zero <= limits.max else (x, 0)
    return x, 0


def _pooled(x: Value, placement: Placement, combiner: str, dtype: DType, zero: int) -> Value | None:
    shape = _result_shape(x, placement, x.shape[3])
    is_global = placement.window == x.shape[1:3] and not placement.is_padded
    if combiner == "add" and _would_drift(x, x.shape[1] if is_global else product(placement.window)):
        return None
    if is_global:
        total = row_totals(x, placement=POINTWISE, combiner=combiner, dtype=dtype)
    else:
        fill = zero if combiner == "add" else np.asarray(identity_element(combiner, x.dtype)).item()
        total = row_windows(x, shape=shape, placement=placement, fill=fill, combiner=combiner, dtype=dtype)
    return _plus(total, np.array(-zero * product(placement.window)))


def _pool(node: Node, has_dsp: bool, x: Value) -> Value | None:
    if x.rank > 4 or x.dtype not in (*SMALL_INTEGERS, np.int32, np.float32):
        return None
    source, zero = _before_widening(x) if node.op is ops.sum_pool else (x, 0)
    image, placement = _as_image(source, Placement(**pool_placement(x.shape[2:], **node.attributes)))
    total = _pooled(image, placement, "add" if node.op is ops.sum_pool else "maximum", x.dtype, zero)
    return total and _from_image(total, node)


def _reduction(node: Node, has_dsp: bool, x: Value) -> Value | None:
    """One over the pixels of images is a pool."""
    source, zero = _before_widening(x) if node.op is ops.reduce_sum else (x, 0)
    axes = node.attributes["axes"]
    if x.rank != 4 or axes not in ((1, 2), (2, 3)) or x.dtype not in (*SMALL_INTEGERS, np.int32, np.float32):
        return None
    if axes == (2, 3) and not lies_channels_last(source):
        return None
    image = source if axes == (1, 2) else ops.move_axis(source, 1, -1)
    total = _pooled(image, POINTWISE._replace(window=image.shape[1:3]), COMBINERS[node.op], x.dtype, zero)
    return total and ops.reshape(total, shape=node.output.shape)


def _unless_empty(lowering: Lowering) -> Lowering:
    return lambda has_dsp, node, *inputs: (
        lowering(node, has_dsp, *inputs) if node.output.size and inputs[0].size else None
    )


ROW_LAYERS: dict[Op, Lowering] = {
    **dict.fromkeys((ops.conv, ops.integer_conv), _unless_empty(_conv)),
    **dict.fromkeys((ops.matmul, ops.integer_matmul), _unless_empty(_dense)),
    **dict.fromkeys((ops.max_pool, ops.sum_pool), _unless_empty(_pool)),
    **dict.fromkeys((ops.reduce_sum, ops.reduce_max), _unless_empty(_reduction)),
}
