"""DequantizePacked: the block formats of GGUF files."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np
from numpy.typing import DTypeLike

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.host import run_on_host
from fusewright.frontends.onnx_import.node import Converted, OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Array, Value
from fusewright.ir.dimensions import product
from fusewright.ops.packed import unpack_bits

NONLINEAR_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
DOUBLED_FLOAT4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)
HALVED_POWERS = np.ldexp(np.float32(1), np.arange(-128, 128))


class Blocks:
    """Reads fields from the rows of a uint8 matrix. Each is a float32 matrix with one row a block."""

    def __init__(self, rows: Value) -> None:
        self.rows = rows

    def bytes(self, start: int, count: int) -> Value:
        return ops.slice_axis(self.rows, 1, start, start + count)

    def unsigned(self, start: int, count: int) -> Value:
        return ops.as_dtype(self.bytes(start, count), np.float32)

    def signed(self, start: int, count: int) -> Value:
        return ops.as_dtype(ops.bitcast(self.bytes(start, count), dtype=np.int8), np.float32)

    def real(self, start: int, dtype: DTypeLike = np.float16) -> Value:
        width = np.dtype(dtype).itemsize
        parts = (ops.as_dtype(self.bytes(start + place, 1), f"u{width}") * 256**place for place in range(width))
        return ops.as_dtype(ops.bitcast(reduce(ops.add, parts), dtype=dtype), np.float32)

    def codes(self, start: int, count: int, bits: int, run: int) -> Value:
        """The codes in `count` bytes. Each `run` of bytes gives all its lowest codes, then the next, and so on."""
        blocks = self.rows.shape[0]
        codes = ops.reshape(unpack_bits(self.bytes(start, count), bits), shape=(blocks, count // run, run, 8 // bits))
        return ops.as_dtype(ops.reshape(ops.move_axis(codes, 2, 3), shape=(blocks, count * 8 // bits)), np.float32)


def _looked_up(table: Array, codes: Value) -> Value:
    return ops.gather(table, ops.as_dtype(codes, np.int32))


def _each(scales: Value, repeats: int) -> Value:
    """Each scale, repeated for the elements of its part of the block."""
    return ops.gather(scales, ops.iota(size=scales.shape[1] * repeats) / repeats, axis=1)


def _five_bits(block: Blocks, start: int) -> Value:
    return block.codes(start, 4, 1, 1) * 16 + block.codes(start + 4, 16, 4, 16)


def _q2_k(block: Blocks) -> Value:
    fields = block.codes(0, 16, 4, 16)
    scales, floors = ops.slice_axis(fields, 1, 0, 16), ops.slice_axis(fields, 1, 16, 32)
    return _each(block.real(80) * scales, 16) * block.codes(16, 64, 2, 32) - _each(block.real(82) * floors, 16)


def _q3_k(block: Blocks) -> Value:
    scales = block.codes(96, 8, 4, 8) + block.codes(104, 4, 2, 4) * 16 - 32
    return _each(block.real(108) * scales, 16) * (block.codes(32, 64, 2, 32) + block.codes(0, 32, 1, 32) * 4 - 4)


def _with_six_bit_scales(block: Blocks, codes: Value) -> Value:
    """Four scales and four floors are the low bits of eight bytes; the rest have their top bits there."""
    early = ops.modulo(block.unsigned(4, 8), 64)
    late = block.codes(12, 4, 4, 4) + ops.floor(block.unsigned(4, 8) / 64) * 16
    scales, floors = (
        ops.concatenate(*(ops.slice_axis(part, 1, start, start + 4) for part in (early, late)), axis=1)
        for start in (0, 4)
    )
    return _each(block.real(0) * scales, 32) * codes - _each(block.real(2) * floors, 32)


def _q6_k(block: Blocks) -> Value:
    codes = block.codes(0, 128, 4, 64) + block.codes(128, 64, 2, 32) * 16 - 32
    return _each(block.real(208) * block.signed(192, 16), 16) * codes


def _iq4_xs(block: Blocks) -> Value:
    scales = block.codes(4, 4, 4, 1) + block.codes(2, 2, 2, 1) * 16 - 32
    return _each(block.real(0) * scales, 32) * _looked_up(NONLINEAR_LEVELS, block.codes(8, 128, 4, 16))


FORMATS: dict[str, tuple[int, int, Callable[[Blocks], Value]]] = {
    "gguf:q1_0": (128, 18, lambda block: block.real(0) * (block.codes(2, 16, 1, 1) * 2 - 1)),
    "gguf:q2_0": (64, 18, lambda block: block.real(0) * (block.codes(2, 16, 2, 1) - 1)),
    "gguf:q4_0": (32, 18, lambda block: block.real(0) * (block.codes(2, 16, 4, 16) - 8)),
    "gguf:q4_1": (32, 20, lambda block: block.real(0) * block.codes(4, 16, 4, 16) + block.real(2)),
    "gguf:q5_0": (32, 22, lambda block: block.real(0) * (_five_bits(block, 2) - 16)),
    "gguf:q5_1": (32, 24, lambda block: block.real(0) * _five_bits(block, 4) + block.real(2)),
    "gguf:q8_0": (32, 34, lambda block: block.real(0) * block.signed(2, 32)),
    "gguf:q8_1": (32, 36, lambda block: block.real(0) * block.signed(4, 32)),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda block: _with_six_bit_scales(block, block.codes(16, 128, 4, 32))),
    "gguf:q5_k": (
        256,
        176,
        lambda block: _with_six_bit_scales(block, block.codes(48, 128, 4, 32) + block.codes(16, 32, 1, 32) * 16),
    ),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda block: block.real(0, np.float32) * block.signed(4, 256)),
    "gguf:tq2_0": (256, 66, lambda block: block.real(64) * (block.codes(0, 64, 2, 32) - 1)),
    "gguf:iq4_nl": (32, 18, lambda block: block.real(0) * _looked_up(NONLINEAR_LEVELS, block.codes(2, 16, 4, 16))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:mxfp4": (
        32,
        17,
        lambda block: (
            _looked_up(HALVED_POWERS, block.bytes(0, 1)) * _looked_up(DOUBLED_FLOAT4, block.codes(1, 16, 4, 16))
        ),
    ),
}
"""For each format: the elements in a block, its bytes, and how to read it."""


@converts("DequantizePacked", runs="either")
def _(node: OnnxNode, x: Value) -> Converted:
    name, shape = node.text("format"), node.integers("shape")
    if name not in FORMATS:  # The rarer formats, most of which need large codebooks.
        return run_on_host(node)
    elements, size, read = FORMATS[name]
    if not shape or shape[-1] % elements:
        raise GraphError(f"the rows of {list(shape)} are no whole blocks of {elements} elements")
    values = read(Blocks(ops.reshape(x, shape=(product(shape) // elements, size))))
    return ops.as_dtype(ops.reshape(values, shape=shape), node.dtype("output_dtype", np.float32))
