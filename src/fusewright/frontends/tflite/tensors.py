"""Decoding a tensor of the file: its dtype, its quantisation, and elements that are packed or sparse."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from dataclasses import replace

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from fusewright.errors import Error, UnsupportedError
from fusewright.frontends.tflite import tables
from fusewright.frontends.tflite.model import Tensor
from fusewright.frontends.tflite.tables import Table, entries, member, vector
from fusewright.ir import Array, TensorType
from fusewright.ops.quantisation import Blocks, Quantisation

TYPES: dict[int, tuple[DTypeLike, int]] = {
    **{code: (name, 0) for code, name in enumerate(("float32", "float16", "int32", "uint8", "int64"))},
    **{6: (np.bool_, 0), 7: (np.int16, 0), 8: (np.complex64, 0), 9: (np.int8, 0), 10: (np.float64, 0)},
    **{11: (np.complex128, 0), 12: (np.uint64, 0), 15: (np.uint32, 0), 16: (np.uint16, 0), 17: (np.int8, 4)},
    **{18: (ml_dtypes.bfloat16, 0), 19: (np.int8, 2), 20: (np.uint8, 4)},
}
"""For each TensorType: its dtype, and the bits of each element if the file packs several into a byte."""
RESOURCE, BLOCKWISE, SPARSE_AXIS = 13, 2, 1
LARGEST_DENSIFIED = 2**28


def decode(table: Table, raw: Array, other_array: Callable[[int], Array]) -> Tensor:
    """`raw` are the bytes of its buffer. `other_array` gives the elements of another tensor of the subgraph."""
    tensor = Tensor(tables.text(table.Name()), np.dtype(np.uint8), tuple(vector(table, "Shape").tolist()))
    if table.Type() == RESOURCE:
        return replace(tensor, is_handle=True)
    try:
        if table.Type() not in TYPES:
            raise UnsupportedError(f"has the type {tables.names_in('TensorType').get(table.Type(), table.Type())}")
        if tables.newer_fields(table):
            raise UnsupportedError("has its elements in another file, or a field of a newer schema")
        tensor.dtype, tensor.bits = np.dtype(TYPES[table.Type()][0]), TYPES[table.Type()][1]
        if (parameters := table.Quantization()) and tensor.dtype.kind in "iu":
            tensor.quantisation = _quantisation(parameters, tensor, other_array)
    except UnsupportedError as problem:
        return replace(tensor, refusal=f"the tensor {tensor.name!r} {problem}, which is not supported")
    tensor.open_axes = tuple(np.flatnonzero(vector(table, "ShapeSignature") < 0).tolist())
    tensor.array = elements(table, raw)
    if tensor.dtype.kind == "c":
        array, dtype = tensor.array, np.dtype(f"f{tensor.dtype.itemsize // 2}")
        real, imaginary = (None, None) if array is None else (array.real, array.imag)
        return replace(tensor, dtype=dtype, array=real, imaginary=replace(tensor, dtype=dtype, array=imaginary))
    return tensor


def elements(table: Table, raw: Array) -> Array | None:
    """Those of a constant. Unless they are packed or sparse, they are a view of the file's bytes."""
    (dtype, bits), shape = TYPES[table.Type()], tuple(vector(table, "Shape").tolist())
    if not raw.size and 0 not in shape and not table.Sparsity():
        return None
    if bits:  # The lowest bits come first. Moving each code to the top of a byte and back extends its sign.
        raw = np.stack([raw << shift for shift in range(8 - bits, -1, -bits)], -1).view(dtype).ravel() >> 8 - bits
    if sparsity := table.Sparsity():
        return _densified(raw.view(dtype), shape, sparsity)
    return np.require((raw[: math.prod(shape)] if bits else raw).view(dtype).reshape(shape), requirements="A")


def _densified(stored: Array, shape: tuple[int, ...], sparsity: Table) -> Array:
    """The axes, and after them the axes within a block, are stored in the traversal order, each dense or as in CSR."""
    if math.prod(shape) > LARGEST_DENSIFIED:
        raise Error(f"a sparse tensor may have at most {LARGEST_DENSIFIED} elements, not {list(shape)}")
    order, blocked = vector(sparsity, "TraversalOrder").tolist(), vector(sparsity, "BlockMap").tolist()
    levels = entries(sparsity, "DimMetadata")
    block = [levels[order.index(len(shape) + place)].DenseSize() for place in range(len(blocked))]
    lengths = [*shape, *block]
    for axis, size in zip(blocked, block, strict=True):
        lengths[axis] //= size
    if sorted(order) != list(range(len(lengths))):
        raise ValueError("a sparse tensor's traversal order does not list each axis once")
    positions = np.zeros(1, np.int64)  # Of the stored elements, in row-major order of the axes so far.
    for axis, level in zip(order, levels, strict=True):
        if level.Format() == SPARSE_AXIS:
            segments, indices = (
                vector(member(level, name, "SparseIndexVector"), "Values").astype(np.int64)
                for name in ("ArraySegments", "ArrayIndices")
            )
            if segments[-1] != len(indices) or np.any((indices < 0) | (indices >= lengths[axis])):
                raise ValueError("a sparse tensor has an index out of range")
            positions = np.repeat(positions, np.diff(segments)) * lengths[axis] + indices
        else:
            positions = np.add.outer(positions * lengths[axis], np.arange(lengths[axis])).ravel()
    dense = np.zeros([lengths[axis] for axis in order], stored.dtype)
    dense.reshape(-1)[positions] = stored[: len(positions)]
    inner = {axis: [len(shape) + place] for place, axis in enumerate(blocked)}
    woven = [order.index(part) for axis in range(len(shape)) for part in (axis, *inner.get(axis, ()))]
    return dense.transpose(woven).reshape(shape)


def _quantisation(parameters: Table, tensor: Tensor, other_array: Callable[[int], Array]) -> Quantisation | None:
    blocks = None
    if parameters.DetailsType() == BLOCKWISE:
        scales, zero_points, blocks = _by_block(parameters.Details(), tensor.shape, other_array)
    elif parameters.DetailsType():
        raise UnsupportedError("has a custom kind of quantisation")
    elif not (scales := vector(parameters, "Scale")).size:
        return None
    else:
        zero_points = vector(parameters, "ZeroPoint")
    zero_points = np.broadcast_to(zero_points if zero_points.size else 0, scales.shape)
    codes = zero_points.astype(tensor.dtype)
    if not np.all(np.isfinite(scales) & ((scales >= 0) | bool(blocks))) or np.any(codes != zero_points):
        raise ValueError(f"the tensor {tensor.name!r} has a scale or zero point out of range")
    if blocks:
        return Quantisation(scales, codes, blocks=blocks)
    return Quantisation.by_axis(scales, codes, parameters.QuantizedDimension(), len(tensor.shape))


def _by_block(raw: Table, shape: tuple[int, ...], other_array: Callable[[int], Array]) -> tuple[Array, Array, Blocks]:
    """The table has the tensors of the scales and of the zero points (or -1), a block's size, and its shape.

    The size is along the last axis. A shape, if there is one, takes its place.
    """
    *offsets, listed = (tables.field_offset(raw, number) for number in range(4))
    scales, zeros, size = (offset and struct.unpack_from("<i", raw.Bytes, raw.Pos + offset)[0] for offset in offsets)
    block = [*[1] * (len(shape) - 1), size]
    if listed and raw.VectorLen(listed):
        block = np.frombuffer(raw.Bytes, "<i4", raw.VectorLen(listed), raw.Vector(listed)).tolist()
    TensorType(np.int8, shape)  # Refuses negative and enormous sizes.
    counts = [-(-length // size) for length, size in zip(shape, block, strict=True)]

    def by_last_axis(array: Array) -> Array:
        array = np.broadcast_to(array.reshape(()), counts) if array.size == 1 else array.reshape(counts)
        for axis, size in enumerate(block[:-1]):
            array = array.take(np.arange(shape[axis]) // size, axis) if size > 1 else array
        return array

    zero_points = np.zeros(1, np.int32) if zeros < 0 else other_array(zeros)
    scale = by_last_axis(other_array(scales)).astype(np.float32)
    return scale, by_last_axis(zero_points), Blocks(len(shape) - 1, block[-1])
