"""The one description of a quantised tensor: codes, a scale and a zero point, by tensor, by axis or by block."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fusewright.ir import Array, DType, Node, Value, is_integer
from fusewright.ops.activations import clip
from fusewright.ops.elementwise import as_dtype
from fusewright.ops.fixed_point import Rounding, rescale
from fusewright.ops.quantised import dequantize, dequantize_blocks, quantize, spread_blocks
from fusewright.ops.sources import constant


def compact(array: ArrayLike) -> Array:
    """The array, less the repetition along any axis, and a scalar if all its elements are equal."""
    result = np.asarray(array)
    for axis in range(result.ndim):
        first = result[(*[np.s_[:]] * axis, np.s_[:1])]
        result = first if np.all(result == first) else result
    return result.reshape(()) if result.size == 1 else result


def round_away(x: ArrayLike) -> Array:
    """To the nearest integer, with halves away from zero, like C's `round`."""
    return np.copysign(np.floor(np.abs(np.asarray(x, np.float64)) + 0.5), x)


class Blocks(NamedTuple):
    """Runs of `size` neighbours along `axis`. The last may be shorter."""

    axis: int
    size: int


@dataclass(frozen=True, eq=False)
class Quantisation:
    """A code stands for the real number `(code - zero_point) * scale`. The zero point has the dtype of the codes.

    Both arrays broadcast against the tensor: they are scalars if one pair serves it all, and shaped for their axis
    if each channel has its own. With `blocks` they have the tensor's rank, and one entry for each block.
    """

    scale: Array
    zero_point: Array
    blocks: Blocks | None = field(default=None, kw_only=True)

    @staticmethod
    def by_axis(scale: ArrayLike, zero_point: ArrayLike, axis: int, rank: int) -> Quantisation:
        """From vectors with an entry for each position along `axis`, or with a single one."""
        shape = (-1, *[1] * (rank - 1 - axis))
        scale, zero_point = (np.reshape(item, shape if np.size(item) > 1 else ()) for item in (scale, zero_point))
        return Quantisation(scale, zero_point)

    @staticmethod
    def covering(low: ArrayLike, high: ArrayLike, dtype: DTypeLike) -> Quantisation:
        """The finest that has a code for zero and covers the range, which must hold zero, to half a step."""
        limits, width = ml_dtypes.iinfo(dtype), np.subtract(high, low, dtype=np.float64)
        scale = np.where(width > 1e-30, width / (limits.max - limits.min), 1).astype(np.float32)
        return Quantisation(
            scale, np.asarray(limits.min - np.rint(np.divide(low, scale, dtype=np.float64))).astype(dtype)
        )

    @staticmethod
    def of(node: Node | None) -> Quantisation | None:
        """That of a `quantize`, `dequantize` or `dequantize_blocks`, if it is constant and the codes are integers."""
        if node is None or node.op not in (quantize, dequantize, dequantize_blocks):
            return None
        x, scale, zero_point = node.inputs
        dtype = node.output.dtype if node.op is quantize else x.dtype
        zero = np.zeros((), dtype) if zero_point is None else zero_point.constant
        if scale.constant is None or zero is None or not is_integer(dtype) or x.shape != node.output.shape:
            return None
        if node.op is dequantize_blocks:
            blocks = Blocks(node.attributes["axis"], node.attributes["block_size"])
            return Quantisation(np.asarray(scale.constant), np.asarray(zero), blocks=blocks)
        return Quantisation(compact(scale.constant), compact(zero))

    @property
    def dtype(self) -> DType:
        return self.zero_point.dtype

    @property
    def per_tensor(self) -> bool:
        return not self.scale.ndim and not self.zero_point.ndim

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest code."""
        limits = ml_dtypes.iinfo(self.dtype)
        return int(limits.min), int(limits.max)

    def code_of(self, real: float, *, half_away: bool = False) -> int:
        """The nearest code, under one scale for the whole tensor. Halves go to the even step, or away from zero."""
        with np.errstate(over="ignore"):
            steps = real if math.isinf(real) else np.float32(real) / self.scale
        return int(np.clip(float((round_away if half_away else np.rint)(steps)) + int(self.zero_point), *self.limits))

    def encode(self, reals: Array) -> Array:
        """The nearest codes of an array."""
        scale, zero_point = self._for_each_element(reals)
        return np.clip(np.rint(reals / scale) + zero_point, *self.limits).astype(np.int32).astype(self.dtype)

    def decode(self, codes: Array) -> Array:
        scale, zero_point = self._for_each_element(codes)
        return (codes.astype(np.int32) - zero_point).astype(scale.dtype) * scale

    def _for_each_element(self, array: Array) -> list[Array]:
        parameters = [self.scale, self.zero_point.astype(np.int32)]
        if self.blocks is None:
            return parameters
        axis, size = self.blocks
        return [item.take(np.arange(array.shape[axis]) // size, axis) if item.ndim else item for item in parameters]

    def quantize(self, x: Value) -> Value:
        parameters = constant(self.scale), constant(self.zero_point)
        if self.blocks is None:
            return quantize(x, *parameters)
        return quantize(x, *(spread_blocks(item, x, *self.blocks) for item in parameters))

    def dequantize(self, codes: Value | Array) -> Value:
        if self.blocks is None:
            return dequantize(codes, self.scale, self.zero_point)
        zero_point = self.zero_point if self.zero_point.any() else None
        return dequantize_blocks(codes, self.scale, zero_point, axis=self.blocks.axis, block_size=self.blocks.size)

    def centre(self, codes: Value) -> Value:
        """`codes - zero_point` in int32: the number of steps from zero."""
        assert self.blocks is None
        steps = as_dtype(codes, np.int32)
        return steps - self.zero_point.astype(np.int32) if self.zero_point.any() else steps

    def saturate(self, steps: Value, low: int | None = None, high: int | None = None) -> Value:
        """The codes that lie so many steps from zero, limited to the codes `low` and `high` or else to their dtype."""
        (least, greatest), zero_point = self.limits, int(self.zero_point)
        codes = steps + zero_point if zero_point else steps
        return as_dtype(clip(codes, least if low is None else low, greatest if high is None else high), self.dtype)

    def requantize(
        self, sums: Value, factor: ArrayLike, rounding: Rounding, low: int | None = None, high: int | None = None
    ) -> Value:
        """The codes of integer `sums`, each unit of which is `factor` steps."""
        return self.saturate(rescale(sums, factor, rounding), low, high)
