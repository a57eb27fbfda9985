"""Convolutions of bytes with constant weights. Every algorithm here is exact."""

from __future__ import annotations

import math
from typing import cast

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Node, Shape, Value
from fusewright.ir.dimensions import product, round_up
from fusewright.kernels.conv.depthwise import depthwise
from fusewright.kernels.conv.direct import direct_conv
from fusewright.kernels.conv.im2col import IM2COL, im2col_conv
from fusewright.kernels.conv.input_bands import Placement
from fusewright.kernels.gemm.inner_product import column_corrections
from fusewright.kernels.gemm.microkernel import Microkernel
from fusewright.kernels.gemm.tiles import choose_tile, pack, pairing
from fusewright.kernels.scalar.rounding import ROUNDER_REACH, exact_int32
from fusewright.lower.products import centred
from fusewright.lower.quantised import operands
from fusewright.lower.quantised.operands import pad_last_axis
from fusewright.lower.quantised.products import byte_product, packed_for_int16_sums
from fusewright.lower.quantised.winograd import IntegerWinograd
from fusewright.lower.winograd import stored_by_planes
from fusewright.machine import Machine
from fusewright.machine.costs import MOST_OVERLAP, size_hint
from fusewright.machine.variants import variant
from fusewright.ops.movement import pad_axis

BYTES_AS_FLOATS = variant("depthwise_bytes_as_floats", "Sums a depthwise convolution of bytes in float32, exactly.")


def lower_integer_conv(
    machine: Machine, node: Node, x: Value, weights: Value, x_zero: Value | None, weights_zero: Value | None
) -> Value | None:
    filters = operands.centred_weights(weights, weights_zero, 0)
    attributes, (batch, count, *space) = dict(node.attributes), node.output.shape
    groups = attributes.pop("groups")
    if filters is None or not operands.is_bytes(x, x_zero) or x.shape[1] != filters.shape[1] * groups:
        return None
    zero = x_zero and ops.reshaped(x_zero, ())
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
        result = layer.in_int16_sums() or layer.winograd() or layer.direct()
    return result and ops.move_axis(result, -1, 1)


class Layer:
    """The ways to convolve an NHWC image. Each gives None where it does not apply."""

    def __init__(
        self, machine: Machine, x: Value, zero: Value | None, filters: Array, shape: Shape, placement: Placement
    ) -> None:
        self.machine, self.x, self.zero = machine, x, zero
        self.filters, self.shape, self.placement = filters, shape, placement
        converts = x.node is not None and x.node.inputs[0].op is ops.quantize
        self.image = stored_by_planes(x) if converts and size_hint(x.shape[-1], 0) < machine.lanes else x
        self.fill = 0 if zero is None else None if zero.constant is None else int(zero.constant.item())
        """The zero point, if it is known. With it as padding, the image needs no centring."""
        flat = filters.reshape(len(filters), -1)
        self.sums, self.reach = flat.sum(1, np.int32), int(np.abs(flat, dtype=np.int16).sum(1).max())
        self.quads = operands.has_quads(machine) and self.fill is not None and operands.as_int8(filters) is not None

    def by_channel(self) -> Value | None:
        """In float32, which holds these sums exactly and multiplies and adds in one instruction."""
        if 255 * self.reach >= ROUNDER_REACH or not BYTES_AS_FLOATS.chosen():
            return None
        x, weights = ops.cast(self.image, dtype=np.int32), np.moveaxis(self.filters[:, 0], 0, -1).astype(np.float32)
        x = ops.cast(x if self.zero is None else x - ops.cast(self.zero, dtype=np.int32), dtype=np.float32)
        return exact_int32(depthwise(x, weights, shape=self.shape, placement=self.placement))

    def in_int16_sums(self) -> Value | None:
        """Windows that overlap much are left to Winograd, which saves more."""
        placement, filters = self.placement, operands.as_int8(self.filters)
        if self.quads or filters is None:
            return None
        matrix = np.moveaxis(filters, 1, -1).reshape(len(filters), -1).T
        if placement.is_pointwise:
            return byte_product(self.machine, self.image, self.zero, matrix)
        if not IM2COL.wanted(math.prod(filters.shape[2:]) <= MOST_OVERLAP * math.prod(placement.strides)):
            return None
        x, zero = operands.unsigned(self.image, self.zero)
        rows = product(self.shape[:-1])
        if zero.constant is None or (packed := packed_for_int16_sums(self.machine, matrix, zero, rows)) is None:
            return None
        (arrays, microkernel), fill = packed, zero.constant.item()
        depth = round_up(len(matrix), microkernel.runs.depth)
        return im2col_conv(
            x, *arrays, zero, shape=self.shape, placement=placement, microkernel=microkernel, depth=depth, fill=fill
        )

    def winograd(self) -> Value | None:
        if self.fill is None:
            return None
        sums = IntegerWinograd(self.machine, self.x, self.filters, self.reach, self.shape, self.placement).sums(
            self.fill
        )
        return sums and self._centred(sums, self.fill)

    def direct(self) -> Value:
        x, fill = operands.for_quads(self.machine, self.image) if self.quads else (centred(self.image, self.zero), 0)
        fill += (self.fill or 0) * self.quads
        placement = self.placement
        if math.prod(self.filters.shape[2:]) == 1 and not placement.is_padded and not placement.is_pointwise:
            # Only the pixels in use are converted.
            x = ops.slice(
                x, starts=(0,) * x.rank, sizes=(*self.shape[:-1], x.shape[-1]), steps=(1, *placement.strides, 1)
            )
            placement = placement._replace(strides=(1,) * len(placement.strides))
        weights = ops.constant(np.moveaxis(self.filters, 1, -1), np.int8 if self.quads else np.int16)
        x, weights, placement = _in_full_words(x, weights, placement)
        matrix = ops.move_axis(ops.reshape(weights, shape=(1, weights.shape[0], product(weights.shape[1:]))), 1, 2)
        rows, count = product(self.shape[:-1]), len(self.filters)
        if placement.is_pointwise and not self.quads:
            tile = operands.tile_for_pairs(self.machine, self.filters.shape[1], count, rows)
        else:
            tile = choose_tile(self.machine, x.dtype, count, rows)
        panels = operands.folded(pack(matrix, tile.width))
        result = direct_conv(x, panels, shape=self.shape, placement=placement, microkernel=Microkernel(tile), fill=fill)
        return self._centred(
            result + column_corrections(panels).ravel()[:count] if tile.inner_product else result, fill
        )

    def _centred(self, result: Value, zero: int) -> Value:
        return result - self.sums * np.int32(zero) if zero else result


def _in_full_words(x: Value, weights: Value, placement: Placement) -> tuple[Value, Value, Placement]:
    """Adds taps or channels of zero weight, until each run of neighbouring elements fills whole 32-bit words."""
    group, (*_, taps, channels) = pairing(x.dtype), cast(tuple[int, ...], weights.shape)
    if channels % group == 0:
        return x, weights, placement
    pixels = group // math.gcd(group, channels)
    more, padded = -taps % pixels, round_up(channels, group)
    if placement.dilations[-1] > 1 or (taps + more) * channels > 1.25 * taps * padded:
        return pad_last_axis(x, padded), pad_last_axis(weights, padded), placement
    # The rows of the image must lie whole words apart too.
    high = placement.high[-1] + more
    high += (pixels - 1) * (placement.low[-1] + x.shape[-2] + high) % pixels
    return (
        x,
        pad_axis(weights, -2, 0, more),
        placement._replace(window=(*placement.window[:-1], taps + more), high=(*placement.high[:-1], high)),
    )
