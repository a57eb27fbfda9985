"""ONNX's tensors and types as arrays and types of the IR."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from fusewright.errors import Error, GraphError, UnsupportedError
from fusewright.ir import Array, Dimension, DType, OpaqueType, OptionalType, SequenceType, TensorType, Type

NUMPY_TYPES = {
    code: np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code)) for code in onnx.helper.get_all_tensor_dtypes()
}
ONNX_TYPES = {dtype: code for code, dtype in NUMPY_TYPES.items()}
PACKED = {dtype for dtype in ONNX_TYPES if re.fullmatch(r"u?int[24]|float[46]_.*", dtype.name)}
"""The dtypes that a file stores in less than a byte."""
LARGEST_SPARSE_BYTES = 2**31

SizeReader = Callable[[onnx.TensorShapeProto.Dimension], Dimension]


def dtype_of(code: int) -> DType:
    if code not in NUMPY_TYPES:
        raise UnsupportedError(f"there is no element type {code}")
    return NUMPY_TYPES[code]


def type_of(proto: onnx.TypeProto, size_of: SizeReader) -> Type | None:
    """The type, or None if it lacks a dtype or a rank. `size_of` decides what each dimension of the file means."""
    match proto.WhichOneof("value"):
        case None:
            return None
        case "tensor_type":
            if not proto.tensor_type.elem_type or not proto.tensor_type.HasField("shape"):
                return None
            return TensorType(dtype_of(proto.tensor_type.elem_type), map(size_of, proto.tensor_type.shape.dim))
        case "sequence_type":
            element = proto.sequence_type.elem_type
            return SequenceType(type_of(element, size_of), NUMPY_TYPES.get(element.tensor_type.elem_type))
        case "optional_type":
            inner = proto.optional_type.elem_type
            return OptionalType(type_of(inner, size_of) or OpaqueType(inner.SerializeToString()))
    return OpaqueType(proto.SerializeToString())


def type_proto(type: Type, named: bool = False) -> onnx.TypeProto:
    """The inverse of `type_of`. A tensor's symbolic sizes are left blank unless they are to be `named`."""
    if isinstance(type, TensorType):
        shape = [size if isinstance(size, int) else str(size) if named else None for size in type.shape]
        return onnx.helper.make_tensor_type_proto(ONNX_TYPES[type.dtype], shape)
    if isinstance(type, SequenceType):
        shapeless = onnx.helper.make_tensor_type_proto(0 if type.dtype is None else ONNX_TYPES[type.dtype], None)
        return onnx.helper.make_sequence_type_proto(type_proto(type.element) if type.element else shapeless)
    if isinstance(type, OptionalType):
        return onnx.helper.make_optional_type_proto(type_proto(type.element))
    return onnx.TypeProto.FromString(type.description or b"")


def type_name(proto: onnx.TypeProto) -> str:
    """The type as ONNX's schemas spell it, such as `seq(map(int64,tensor(float)))`."""
    element = onnx.TensorProto.DataType.Name
    match proto.WhichOneof("value"):
        case "sequence_type":
            return f"seq({type_name(proto.sequence_type.elem_type)})"
        case "map_type":
            return f"map({element(proto.map_type.key_type).lower()},{type_name(proto.map_type.value_type)})"
    return f"tensor({element(proto.tensor_type.elem_type).lower()})"


def rankless(dtype: DType) -> OpaqueType:
    """The type of a tensor whose rank is known only at run time, so that only host nodes can read it."""
    return OpaqueType(onnx.helper.make_tensor_type_proto(ONNX_TYPES[dtype], None).SerializeToString())


class Tensors:
    """Decodes the tensors of one model, whose file is `path` if it has one.

    `set_aside` holds the raw data that was kept out of the parsed model, by the name of its initializer.
    """

    def __init__(self, path: Path | None = None, set_aside: dict[str, Array] | None = None) -> None:
        self.path, self.set_aside = path, set_aside or {}
        self._external: dict[tuple[Path, int, int], Array] = {}

    def array(self, proto: onnx.TensorProto | onnx.SparseTensorProto, raw: Array | None = None) -> Array:
        """A read-only array. `raw` stands for the tensor's raw data."""
        if isinstance(proto, onnx.SparseTensorProto):
            return self._dense(proto)
        try:
            type = TensorType(dtype_of(proto.data_type), proto.dims)
            if proto.data_location == onnx.TensorProto.EXTERNAL:
                raw = self._read_external(proto, math.prod(proto.dims) * type.dtype.itemsize)
            elif raw is None and proto.HasField("raw_data"):
                raw = np.frombuffer(proto.raw_data, np.uint8)
            array = _decoded(proto, type, raw)
        except Error as problem:
            raise problem.__class__(f"the tensor {proto.name!r}: {problem}") from None
        array.flags.writeable = False
        return array

    def _dense(self, proto: onnx.SparseTensorProto) -> Array:
        values, indices = self.array(proto.values), self.array(proto.indices)
        if math.prod(proto.dims) * values.itemsize > LARGEST_SPARSE_BYTES:
            raise GraphError(f"the sparse tensor {proto.values.name!r} is past the limit of 2 GiB when made dense")
        try:
            dense = np.zeros(tuple(proto.dims), values.dtype)
            dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
        except (IndexError, TypeError, ValueError) as problem:
            raise GraphError(f"the sparse tensor {proto.values.name!r} is malformed: {problem}") from None
        return dense

    def _read_external(self, proto: onnx.TensorProto, most: int) -> Array:
        """At most `most` bytes, in memory of their own: a mapping would tie the graph to whatever the file becomes."""
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        path = self._locate(location)
        try:
            size, offset = path.stat().st_size, int(entries.get("offset", 0))
            length = int(entries.get("length", size - offset))
            if not 0 <= offset <= offset + length <= size:
                raise Error(f"its external data is {length} bytes at {offset} of {location!r}, which has {size} bytes")
            key = (path, offset, count := min(length, most))
            if key not in self._external:  # Tied weights name the same bytes.
                self._external[key] = np.fromfile(path, np.uint8, count, offset=offset)
        except (OSError, ValueError) as problem:
            raise Error(f"its external data {location!r} cannot be read: {problem}") from None
        return self._external[key]

    def _locate(self, location: str) -> Path:
        if self.path is None:
            raise Error(f"its data is in the external file {location!r}, so the model must be loaded by its path")
        try:
            path = self.path.parent / location
            inside, exists = _lies_beside(path, self.path), path.is_file()
        except (OSError, RuntimeError, TypeError, ValueError) as problem:
            raise Error(f"its external data {location!r} cannot be read: {problem}") from None
        if not inside:
            raise Error(f"its external data {location!r} lies outside the model's folder")
        if not exists:
            raise Error(f"its external data {location!r} is missing from {self.path.parent}")
        return path

    @property
    def external_files(self) -> list[Path]:
        return list(dict.fromkeys(path for path, _, _ in self._external))


def _lies_beside(data: Path, model: Path) -> bool:
    """In a cache such as Hugging Face's, the model and its data are links into one other folder, and may go on."""
    if data.resolve().is_relative_to(model.parent.resolve()):
        return True
    if not (data.is_symlink() and model.is_symlink()):
        return False
    return len({(link.parent / link.readlink()).parent.resolve() for link in (data, model)}) == 1


def _decoded(proto: onnx.TensorProto, type: TensorType, raw: Array | None) -> Array:
    packed, needed = type.dtype in PACKED, math.prod(proto.dims) * type.dtype.itemsize
    if raw is not None and not packed and not type.dtype.hasobject:
        if len(raw) != needed:
            raise GraphError(f"{type} needs {needed} bytes of data, but it has {len(raw)}")
        if type.dtype == np.bool_:
            return (raw != 0).reshape(proto.dims)
        return np.require(raw.view(type.dtype).reshape(proto.dims), requirements="A")
    if raw is not None:
        proto = onnx.TensorProto(data_type=proto.data_type, dims=proto.dims, raw_data=raw.tobytes())
    try:
        if packed and 4 * max(len(proto.raw_data), len(proto.int32_data)) < math.prod(proto.dims):
            raise ValueError("it is too short")
        return onnx.numpy_helper.to_array(proto)
    except (ValueError, TypeError) as problem:
        raise GraphError(f"its data does not make {type}: {problem}") from None
