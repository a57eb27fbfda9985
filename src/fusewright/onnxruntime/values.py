"""`OrtValue` and I/O binding. There is only the CPU's memory, so both are thin covers on NumPy arrays."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from fusewright.ir import Array, DType, SequenceType, TensorType
from fusewright.onnxruntime.options import ignore
from fusewright.onnxruntime.ports import NodeArg, type_name

Content = Array | list[Array] | list[dict[object, object]] | None
ElementType = DTypeLike | int
"""A NumPy dtype, or ONNX's number for one."""


def _dtype(element_type: ElementType) -> DType:
    if not isinstance(element_type, int):
        return np.dtype(element_type)
    import onnx

    return onnx.helper.tensor_dtype_to_np_dtype(element_type)


def _check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise RuntimeError(f"there is no device {device_type!r}; Fusewright's stand-in has only the CPU")


def _at_address(device_type: str, element_type: ElementType, shape: Sequence[int], address: int) -> OrtValue:
    _check_device(device_type)
    dtype = _dtype(element_type)
    memory = (ctypes.c_uint8 * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return OrtValue(np.ndarray(tuple(shape), dtype, memoryview(memory) if address else None))


class OrtValue:
    """A tensor that shares its array's memory. As a result of a run it may also be a list, or None."""

    def __init__(self, content: Content) -> None:
        self._content = content

    @classmethod
    def ortvalue_from_numpy(cls, array: Array, /, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        _check_device(device_type)
        return cls(np.asarray(array, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, array: Array, /, onnx_element_type: int) -> OrtValue:
        return cls.ortvalue_from_numpy(array.view(_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: ElementType, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, tensor: Array, /) -> OrtValue:
        return cls(np.from_dlpack(tensor))

    def numpy(self) -> Array:
        if not isinstance(self._content, np.ndarray):
            raise RuntimeError("only an OrtValue that holds a tensor has an array")
        return self._content

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> object:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def update_inplace(self, source: Array | OrtValue) -> None:
        source, own = np.asarray(source), self.numpy()
        if (source.size, source.dtype) != (own.size, own.dtype):
            raise RuntimeError(f"{source.dtype}{list(source.shape)} cannot replace {own.dtype}{self.shape()}")
        own[...] = source.reshape(own.shape)

    def data_type(self) -> str:
        if isinstance(self._content, list):
            return type_name(SequenceType(None, np.asarray(self._content[0]).dtype if self._content else None))
        return type_name(TensorType(self.numpy().dtype, ()))

    def element_type(self) -> int:
        import onnx

        return onnx.helper.np_dtype_to_tensor_dtype(self.numpy().dtype)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list) and all(isinstance(item, np.ndarray) for item in self._content)

    def is_sparse_tensor(self) -> bool:
        return False


class Ports(Protocol):
    def get_inputs(self) -> list[NodeArg]: ...
    def get_overridable_initializers(self) -> list[NodeArg]: ...
    def get_outputs(self) -> list[NodeArg]: ...


class IOBinding:
    """The inputs of the next runs, and the outputs that they should give, each with its buffer or None."""

    def __init__(self, session: Ports) -> None:
        self._input_names = {port.name for port in (*session.get_inputs(), *session.get_overridable_initializers())}
        self._output_names = {port.name for port in session.get_outputs()}
        self._inputs: dict[str, OrtValue] = {}
        self._buffers: dict[str, OrtValue | None] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[_known(name, self._input_names)] = ortvalue

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self.bind_ortvalue_input(name, _at_address(device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue | None) -> None:
        self._buffers[_known(name, self._output_names)] = ortvalue
        self._results[name] = ortvalue or OrtValue(None)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(device_type)
        if buffer_ptr is None:
            return self.bind_ortvalue_output(name, None)
        if element_type is None or shape is None:
            raise ValueError("an output's buffer needs its element_type and shape")
        self.bind_ortvalue_output(name, _at_address(device_type, element_type, shape, buffer_ptr))

    def _store(self, results: Sequence[OrtValue]) -> None:
        for (name, buffer), result in zip(self._buffers.items(), results, strict=True):
            if buffer is None:
                self._results[name] = result
            elif buffer.shape() != result.shape():
                raise RuntimeError(f"{name!r} has the shape {result.shape()}, but its buffer has {buffer.shape()}")
            else:
                buffer.update_inplace(result)

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results.values())

    def copy_outputs_to_cpu(self) -> list[Content]:
        return [value.numpy().copy() if value.is_tensor() else value._content for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._results.clear()

    synchronize_inputs = synchronize_outputs = ignore


def _known(name: str, names: Collection[str]) -> str:
    if name not in names:
        raise RuntimeError(f"{name!r} cannot be bound; choose from {sorted(names)}")
    return name
