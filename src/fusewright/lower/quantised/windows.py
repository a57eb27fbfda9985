"""Convolutions of bytes with constant weights. Every algorithm here is exact."""

from __future__ import annotations

import itertools
import math
from typing import Any, cast

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Node, Shape, Value
from fusewright.ir.dimensions import product
from fusewright.kernels.convolution import direct_conv
from fusewright.kernels.depthwise import depthwise
from fusewright.kernels.dot import choose_tile, pack, pairing
from fusewright.kernels.machine import MEMORY_BYTES_PER_CYCLE, Machine
from fusewright.kernels.quantised.stored import stored
from fusewright.kernels.quantised.winograd import IntegerTransform
from fusewright.kernels.staging import Placement
from fusewright.kernels.winograd import transform_filters, winograd_conv
from fusewright.kernels.work import typical
from fusewright.lower.products import centred
from fusewright.lower.quantised import operands
from fusewright.lower.quantised.operands import pad_last_axis, rounded_up
from fusewright.lower.quantised.products import byte_product

Transforms = tuple[IntegerTransform, ...]

ROUNDER = np.float32(1.5 * 2**23)
"""An integer below 2**22 in size, added to this, shows in the low bits of the sum."""


def lower_integer_conv(machine: Machine, node: Node, x: Value, weights: Value, x_zero: Any, weights_zero: Any) -> Any:
    filters = operands.centred_weights(weights, weights_zero, 0)
    attributes, (batch, count, *space) = dict(node.attributes), node.output.shape
    groups = attributes.pop("groups")
    if filters is None or not operands.is_bytes(x, x_zero) or x.shape[1] != filters.shape[1] * groups:
        return None
    if (
        x.op is ops.quantize and groups * filters.shape[1] < machine.lanes
    ):  # Its few channels would leave most lanes idle.
        x = stored(x)
    zero = ops.reshape(x_zero, shape=()) if x_zero and x_zero.rank else x_zero
    layer = Layer(
        machine,
        ops.move_axis(x, 1, -1),
        zero,
        filters,
        (batch, *space, count),
        Placement(filters.shape[2:], **attributes),
    )
    if groups > 1:
        result = layer.by_channel() if groups == count == x.shape[1] else None
    else:
        result = layer.pointwise() or layer.winograd() or layer.direct()
    return result and ops.move_axis(result, -1, 1)


class Layer:
    """The ways to convolve a channels-last image. Each gives None where it does not apply."""

    def __init__(
        self, machine: Machine, x: Value, zero: Value | None, filters: Array, shape: Shape, placement: Placement
    ) -> None:
        self.machine, self.x, self.zero, self.filters, self.shape, self.placement = (
            machine,
            x,
            zero,
            filters,
            shape,
            placement,
        )
        self.fill = 0 if zero is None else None if zero.constant is None else int(zero.constant.item())
        """The zero point, if it is known. With it as padding, the image needs no centring."""
        flat = filters.reshape(len(filters), -1)
        self.sums, self.reach = flat.sum(1, np.int32), int(np.abs(flat, dtype=np.int16).sum(1).max())
        self.quads = operands.has_quads(machine) and self.fill is not None and operands.as_int8(filters) is not None

    def by_channel(self) -> Value | None:
        """In float32, which holds these sums exactly and multiplies and adds in one instruction."""
        if 255 * self.reach >= 2**22:
            return None
        x, weights = ops.cast(self.x, dtype=np.int32), np.moveaxis(self.filters[:, 0], 0, -1).astype(np.float32)
        x = ops.cast(x if self.zero is None else x - ops.cast(self.zero, dtype=np.int32), dtype=np.float32)
        sums = depthwise(x, weights, shape=self.shape, placement=self.placement)
        return ops.bitcast(sums + np.asarray(ROUNDER), dtype=np.int32) - int(ROUNDER.view(np.int32))

    def pointwise(self) -> Value | None:
        if not self.placement.is_pointwise or self.quads:
            return None
        return byte_product(self.machine, self.x, self.zero, self.filters.reshape(len(self.filters), -1).T)

    def winograd(self) -> Value | None:
        if (transforms := self._fastest_transforms()) is None:
            return None
        tile = choose_tile(self.machine, np.dtype(np.int16), len(self.filters))
        matrices = transform_filters(ops.constant(self.filters, np.int16), transforms=transforms)
        settings = {"shape": self.shape, "placement": self.placement, "tile": tile, "fill": self.fill}
        result = winograd_conv(
            self.x, ops.move_axis(pack(matrices, tile.width), 0, 1), transforms=transforms, **settings
        )
        odd, twos = _gain(transforms)
        if odd > 1:  # An odd number has an inverse among the wrapping integers.
            result = result * np.array(pow(odd, -1, 2**32), np.uint32).view(np.int32)
        return self._centred(ops.shift_right(result, twos), self.fill)

    def direct(self) -> Value:
        x, fill = (self.x, self.fill or 0) if self.quads else (centred(self.x, self.zero), 0)
        if x.dtype == np.int8:
            x, fill = operands.unsigned(x, None)[0], fill + 128
        weights = ops.constant(np.moveaxis(self.filters, 1, -1), np.int8 if self.quads else np.int16)
        x, weights, placement = _in_whole_words(x, weights, self.placement)
        matrix = ops.move_axis(ops.reshape(weights, shape=(1, weights.shape[0], product(weights.shape[1:]))), 1, 2)
        tile = choose_tile(self.machine, x.dtype, len(self.filters), product(self.shape[:-1]))
        result = direct_conv(x, pack(matrix, tile.width), shape=self.shape, placement=placement, tile=tile, fill=fill)
        return self._centred(result, fill)

    def _centred(self, result: Value, zero: Any) -> Value:
        return result - self.sums * np.int32(zero) if zero else result

    def _fastest_transforms(self) -> Transforms | None:
        placement, lanes, (count, channels, *window) = self.placement, self.machine.lanes, self.filters.shape
        if window not in ([3], [3, 3]) or max(*placement.strides, *placement.dilations) > 1:
            return None
        if self.fill is None or channels % 2 or channels < 2 * lanes:
            return None
        space = [typical(size, 48 if len(window) > 1 else 512) for size in self.shape[1:-1]]
        batch, inward, outward = typical(self.shape[0], 1), -(-channels // (2 * lanes)), -(-count // lanes)

        def cycles(rows: int, places: int, size: int) -> float:
            arithmetic = rows * places * (channels * size / 8 + 1) * outward
            streaming = places * channels * count * size / MEMORY_BYTES_PER_CYCLE
            return max(arithmetic, streaming) + 0.25 * min(arithmetic, streaming)

        def cost(transforms: Transforms | None) -> float:
            if transforms is None:
                return 0.9 * cycles(batch * math.prod(space), math.prod(window), 1 if self.quads else 2)
            patches = batch * math.prod(-(-size // item.outputs) for size, item in zip(space, transforms, strict=True))
            places = math.prod(item.span for item in transforms)
            return cycles(patches, places, 2) + patches * places * len(window) * (2 * inward + 1.5 * outward)

        choices = itertools.product((IntegerTransform(2), IntegerTransform(4)), repeat=len(window))
        return min((None, *filter(self._is_exact, choices)), key=cost)

    def _is_exact(self, transforms: Transforms) -> bool:
        """Whether the transformed filters fit 16 bits, and the results 32."""
        growth = math.prod(int(np.abs(item.filter_matrix()).sum(1).max()) for item in transforms)
        weight = max(-int(self.filters.min()), int(self.filters.max()))
        element = 128 if self.x.dtype == np.int8 else 255
        return growth * weight < 2**15 and element * self.reach << _gain(transforms)[1] < 2**31


def _gain(transforms: Transforms) -> tuple[int, int]:
    """How much too large the results are, as an odd factor and a power of two."""
    gain = math.prod(item.gain for item in transforms)
    twos = (gain & -gain).bit_length() - 1
    return gain >> twos, twos


def _in_whole_words(x: Value, weights: Value, placement: Placement) -> tuple[Value, Value, Placement]:
    """Adds taps or channels of zero weight, until each run of neighbouring elements fills whole 32-bit words."""
    group, (*_, taps, channels) = pairing(x.dtype), cast(tuple[int, ...], weights.shape)
    if channels % group == 0:
        return x, weights, placement
    pixels = group // math.gcd(group, channels)
    more, padded = -taps % pixels, rounded_up(channels, group)
    if placement.dilations[-1] > 1 or (taps + more) * channels > 1.25 * taps * padded:
        return pad_last_axis(x, padded), pad_last_axis(weights, padded), placement
    # The rows of the image must lie whole words apart too.
    high = placement.high[-1] + more
    high += (pixels - 1) * (placement.low[-1] + x.shape[-2] + high) % pixels
    none = (0,) * weights.rank
    return (
        x,
        ops.pad(weights, low=none, high=(*none[2:], more, 0)),
        placement._replace(window=(*placement.window[:-1], taps + more), high=(*placement.high[:-1], high)),
    )
