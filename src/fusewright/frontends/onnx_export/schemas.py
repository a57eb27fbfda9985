"""What each opset allows, read from ONNX's own schemas."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import onnx

from fusewright.errors import UnsupportedError
from fusewright.frontends.onnx_export.steps import Unspellable
from fusewright.frontends.onnx_import.tensors import NUMPY_TYPES, ONNX_TYPES
from fusewright.ir import DType

OLDEST_OPSET = 6
NEWEST_OPSET = onnx.defs.onnx_opset_version()

_SHORT = ("int16", "uint16")
_UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
RUNTIME_GAPS = {
    "Where": ("bool", *_SHORT),
    "Max": _SHORT,
    "Min": _SHORT,
    "Clip": _SHORT,
    "Pad": _SHORT,
    "Relu": ("int16", "int64"),
    "PRelu": ("int32", "int64", "float64", *_UNSIGNED),
    "Gemm": ("int32", "int64", *_UNSIGNED),
    "ArgMax": (*_SHORT, "uint32"),
    "ArgMin": (*_SHORT, "uint32"),
    "TopK": ("uint16", "uint32"),
    "CumSum": ("uint32",),
    "ReduceSum": ("uint32",),
    "ReduceProd": ("uint32",),
    "ReduceMax": ("uint32",),
    "ReduceMin": ("uint32",),
    "GlobalAveragePool": ("float64",),
}
"""Dtypes that the standard allows but ONNX Runtime has no kernel for, and for which an exact detour exists."""


def element_type(dtype: DType) -> int:
    if dtype not in ONNX_TYPES:
        raise UnsupportedError(f"ONNX has no dtype {dtype.name}")
    return ONNX_TYPES[dtype]


@cache
def _type_name(dtype: DType) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(element_type(dtype)).lower()})"


@cache
def schema_of(op_type: str, opset: int) -> onnx.defs.OpSchema:
    if not onnx.defs.has(op_type, opset) or (schema := onnx.defs.get_schema(op_type, opset)).deprecated:
        raise Unspellable(f"there is no {op_type}")
    return schema


@cache
def parameters_of(op_type: str, opset: int) -> tuple[frozenset[str], list[str]]:
    """The names of the op's attributes and inputs."""
    schema = schema_of(op_type, opset)
    return frozenset(schema.attributes), [formal.name.lower() for formal in schema.inputs]


@cache
def result_dtypes(
    op_type: str, opset: int, dtypes: Sequence[DType | None], count: int, given: DType | None
) -> list[DType | None]:
    """The dtypes of `count` outputs, if the op takes inputs of these. `given` is the first's, if they leave it open."""
    schema = schema_of(op_type, opset)
    if not schema.min_input <= len(dtypes) <= schema.max_input or count > schema.max_output:
        raise Unspellable(f"{op_type} cannot have {len(dtypes)} inputs and {count} outputs")
    bound: dict[str, DType] = {}
    pairs = [(schema.inputs[min(place, len(schema.inputs) - 1)], dtype) for place, dtype in enumerate(dtypes)]
    for formal, dtype in (*pairs, (schema.outputs[0], given)):
        if dtype is None:
            continue
        clashes = formal.is_homogeneous and bound.setdefault(formal.type_str, dtype) != dtype
        missing = dtype.name in RUNTIME_GAPS.get(op_type, ()) and formal.type_str == "T"
        if clashes or missing or _type_name(dtype) not in formal.types:
            raise Unspellable(f"{op_type} takes no {dtype.name} as its {formal.name}")
    formals = [schema.outputs[min(place, len(schema.outputs) - 1)] for place in range(count)]
    return [bound.get(formal.type_str, _only_dtype(formal)) for formal in formals]


def _only_dtype(formal: onnx.defs.OpSchema.FormalParameter) -> DType | None:
    name, *others = formal.types
    if others or not name.startswith("tensor("):
        return None
    return NUMPY_TYPES[onnx.TensorProto.DataType.Value(name[7:-1].upper())]
