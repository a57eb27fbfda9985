"""A TFLite file as plain data."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from fusewright.errors import Error, UnsupportedError
from fusewright.frontends.tensorflow_common.failures import MALFORMED, optional_module
from fusewright.ir import Array, DType, Value

DTYPES: dict[str, Any] = {"INT4": np.int8, "BFLOAT16": ml_dtypes.bfloat16, "BOOL": np.bool_} | {
    name.upper(): name
    for name in "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()  # noqa: SIM905
}


@dataclass(eq=False)
class Tensor:
    """`scales` and `zero_points` are empty, single, or one for each position along `axis`."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    scales: Array
    zero_points: Array
    axis: int
    array: Array | None
    is_state: bool
    value: Value = field(init=False)
    """Set once the conversion gets here."""

    @property
    def quantised(self) -> bool:
        return self.scales.size > 0 and self.dtype.kind in "iu"

    @property
    def scale(self) -> np.float32:
        """Arithmetic on it stays in float32. TFLite Micro's last bits depend on where it widens."""
        (scale,) = self.scales
        return scale

    @property
    def zero_point(self) -> int:
        return int(self.zero_points[0]) if self.quantised else 0


@dataclass
class Operator:
    """`options` has the fields of the operator's options table, by their names in the schema's accessors."""

    kind: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: dict[str, Any]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]


@dataclass
class Model:
    tensors: list[Tensor]
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]


def parse(path: Path, signature: str | None) -> Model:
    """The main subgraph of the file. Its constants are views of the file's bytes."""
    schema = optional_module("tflite", "tflite")
    try:
        data = path.read_bytes()
        if data[4:8] != b"TFL3":
            raise Error(f"{path} is not a TFLite model")
        return _Parser(schema, data).model(signature)
    except OSError as problem:
        raise Error(f"cannot read {path}: {problem.strerror}") from None
    except (*MALFORMED, struct.error) as problem:
        raise Error(f"{path} is damaged: {problem}") from None


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name[0] != "_"}


def _vector(array: Any) -> Array:
    """The accessors give 0 for an absent vector."""
    return array if isinstance(array, np.ndarray) else np.zeros(0, np.int32)


class _Parser:
    def __init__(self, schema: Any, data: bytes) -> None:
        self.schema, self.data, self.root = schema, data, schema.Model.GetRootAs(data, 0)
        self.types, self.kinds = _names(schema.TensorType), _names(schema.BuiltinOperator)
        self.tables = _names(schema.BuiltinOptions)

    def model(self, signature: str | None) -> Model:
        listed = map(self.root.SignatureDefs, range(self.root.SignatureDefsLength()))
        signatures = {item.SignatureKey().decode(): item for item in listed}
        if signature is not None and signature not in signatures:
            raise Error(f"there is no signature {signature!r}; the file has {list(signatures)}")
        chosen = None if signature is None else signatures[signature]
        graph = self._entry(self.root, "Subgraphs", chosen.SubgraphIndex() if chosen else 0)
        tensors = {index: self._tensor(graph.Tensors(index)) for index in range(graph.TensorsLength())}
        for role in ("Inputs", "Outputs") if chosen else ():
            for item in map(getattr(chosen, role), range(getattr(chosen, f"{role}Length")())):
                tensors[item.TensorIndex()].name = item.Name().decode()
        taken: set[str] = set()
        inputs, outputs = (
            [tensors[index] for index in _vector(item)] for item in (graph.InputsAsNumpy(), graph.OutputsAsNumpy())
        )
        # Names may be stripped or repeated. Inputs and outputs have the first claim to theirs.
        for position, tensor in enumerate(dict.fromkeys([*inputs, *outputs, *tensors.values()])):
            while not tensor.name or tensor.name in taken:
                tensor.name = f"{tensor.name or 'tensor'}_{position}"
            taken.add(tensor.name)
        operators = [self._operator(graph.Operators(index), tensors) for index in range(graph.OperatorsLength())]
        return Model(list(tensors.values()), inputs, outputs, operators)

    def _entry(self, table: Any, vector: str, index: int) -> Any:
        """The accessors do not check their index."""
        if not 0 <= index < getattr(table, f"{vector}Length")():
            raise ValueError(f"{vector} has no entry {index}")
        return getattr(table, vector)(index)

    def _tensor(self, table: Any) -> Tensor:
        name, type_name = (table.Name() or b"").decode(errors="replace"), self.types.get(table.Type(), "unknown")
        if type_name not in DTYPES or table.Sparsity():
            kind = "sparse" if table.Sparsity() else f"of the type {type_name}"
            raise UnsupportedError(f"the tensor {name!r} is {kind}, which is not supported")
        dtype, shape = np.dtype(DTYPES[type_name]), tuple(_vector(table.ShapeAsNumpy()).tolist())
        scales, zero_points, axis = np.zeros(0, np.float32), np.zeros(0, np.int64), 0
        if (quantisation := table.Quantization()) and quantisation.ScaleLength() and dtype.kind in "iu":
            scales, axis = quantisation.ScaleAsNumpy(), quantisation.QuantizedDimension()
            stated = _vector(quantisation.ZeroPointAsNumpy())
            zero_points = np.broadcast_to(stated if stated.size else 0, scales.shape)
            if not np.all((scales >= 0) & np.isfinite(scales)) or np.any(zero_points.astype(dtype) != zero_points):
                raise ValueError(f"the tensor {name!r} has a scale or zero point out of range")
        raw = self._buffer(table.Buffer())
        if type_name == "INT4":
            raw = (np.stack([raw << 4, raw], -1).view(np.int8).ravel() >> 4)[: math.prod(shape)]
        array = np.require(raw.view(dtype).reshape(shape), requirements="A") if raw.size or 0 in shape else None
        return Tensor(name, dtype, shape, scales, zero_points, axis, array, table.IsVariable())

    def _buffer(self, index: int) -> Array:
        buffer = self._entry(self.root, "Buffers", index)
        if buffer.Offset() > 1:  # Large models keep their data after the flatbuffer.
            return np.frombuffer(self.data, np.uint8, buffer.Size(), buffer.Offset())
        return _vector(buffer.DataAsNumpy()).view(np.uint8)

    def _operator(self, table: Any, tensors: dict[int, Tensor]) -> Operator:
        code = self._entry(self.root, "OperatorCodes", table.OpcodeIndex())
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        kind = (code.CustomCode() or b"").decode(errors="replace") if self.kinds.get(number) == "CUSTOM" else None
        inputs = [None if index == -1 else tensors[index] for index in _vector(table.InputsAsNumpy())]
        outputs = [tensors[index] for index in _vector(table.OutputsAsNumpy())]
        name = self.kinds.get(number, f"number {number}") if kind is None else f"CUSTOM {kind}"
        return Operator(name, inputs, outputs, self._options(table))

    def _options(self, table: Any) -> dict[str, Any]:
        stored = table.BuiltinOptions()
        if not stored or self.tables.get(table.BuiltinOptionsType(), "NONE") == "NONE":
            return {}
        options = getattr(self.schema, self.tables[table.BuiltinOptionsType()])()
        options.Init(stored.Bytes, stored.Pos)
        getters = {name: item for name, item in vars(type(options)).items() if hasattr(item, "__code__")}
        found = {name: getter(options) for name, getter in getters.items() if getter.__code__.co_argcount == 1}
        return {
            name.removesuffix("AsNumpy"): _vector(item).tolist() if name.endswith("AsNumpy") else item
            for name, item in found.items()
        }
