"""Winograd convolutions of bytes, where the weights prove that nothing overflows."""

from __future__ import annotations

import math
from typing import cast

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Shape, Value
from fusewright.kernels.conv.input_bands import Placement
from fusewright.kernels.conv.winograd.integer_transforms import POINTS, IntegerTransform
from fusewright.kernels.conv.winograd.kernel import winograd_conv
from fusewright.kernels.conv.winograd.patches import INTEGER_WINOGRAD
from fusewright.kernels.gemm.inner_product import column_corrections
from fusewright.lower.quantised import operands
from fusewright.lower.winograd import Arithmetic, Axis, fastest_axes, filter_panels, transforms_of, without_strides
from fusewright.machine import Machine
from fusewright.machine.costs import FUSED_PAIR_PACE, PAIR_PACE, PORTABLE_PAIR_PACE, QUAD_PACE

Axes = tuple[Axis, ...]


def _transforms(axes: Axes) -> tuple[IntegerTransform, ...]:
    return cast(tuple[IntegerTransform, ...], transforms_of(axes))


def _gain(axes: Axes) -> tuple[int, int]:
    """How much too large the results are, as an odd factor and a power of two."""
    gain = math.prod(item.gain for item in _transforms(axes))
    twos = (gain & -gain).bit_length() - 1
    return gain >> twos, twos


class IntegerWinograd:
    """For an NHWC image. `reach` is the most that the sizes of a filter's weights add up to."""

    def __init__(
        self, machine: Machine, x: Value, filters: Array, reach: int, shape: Shape, placement: Placement
    ) -> None:
        self.machine, self.x, self.filters, self.reach = machine, x, filters, reach
        self.shape, self.placement = shape, placement
        self.element, self.weight = 128 if x.dtype == np.int8 else 255, max(-int(filters.min()), int(filters.max()))
        self.channels = filters.shape[1] * math.prod(placement.strides)

    def _largest(self, axes: Axes) -> tuple[int, int]:
        """Of transformed data, and of transformed filters."""
        matrices = zip(*((item.data_matrix, item.filter_matrix()) for item in _transforms(axes)), strict=True)
        data, weights = (math.prod(int(np.abs(matrix).sum(1).max()) for matrix in each) for each in matrices)
        return data * self.element, weights * self.weight

    def _is_exact(self, axes: Axes, depth: int) -> bool:
        """Whether transformed data and filters fit 16 bits, and the results 32."""
        return max(self._largest(axes)) < 2**15 and self.element * self.reach << _gain(axes)[1] < 2**31

    def _fastest(self) -> Axes | None:
        quads = operands.has_quads(self.machine)
        pace = PORTABLE_PAIR_PACE if not self.machine.has("sse2") else FUSED_PAIR_PACE if quads else PAIR_PACE
        direct = (1, QUAD_PACE) if quads and operands.as_int8(self.filters) is not None else (2, pace)
        arithmetic = Arithmetic(INTEGER_WINOGRAD, IntegerTransform, POINTS, self._is_exact, 2, pace, *direct)
        return fastest_axes(self.machine, self.shape, self.filters.shape[1], self.placement, arithmetic)

    def sums(self, fill: int) -> Value | None:
        """Of the image padded with `fill`, and not centred. None if the direct form is better."""
        if self.channels % 2 or (axes := self._fastest()) is None:
            return None
        fits = axes[-1].segments == 1 and sum(self._largest(axes)) < 2**15
        tile = operands.tile_for_pairs(self.machine, self.channels, len(self.filters), fits=fits)
        panels = operands.folded(filter_panels(ops.constant(self.filters, np.int16), axes, tile))
        x, placement = without_strides(self.x, axes, self.shape, self.placement, ops.constant(fill, self.x.dtype))
        result = winograd_conv(
            x,
            panels,
            column_corrections(panels) if tile.inner_product else None,
            shape=self.shape,
            placement=placement,
            tile=tile,
            transforms=transforms_of(axes),
            segments=axes[-1].segments,
            fill=fill,
        )
        odd, twos = _gain(axes)
        if odd > 1:  # An odd number has an inverse among the wrapping integers.
            result = result * np.array(pow(odd, -1, 2**32), np.uint32).view(np.int32)
        return ops.shift_right(result, twos)
