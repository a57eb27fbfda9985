"""The flatbuffer's tables, through the accessors of the `tflite` package."""

from __future__ import annotations

import functools
import re
import struct
from typing import Any

import numpy as np

from fusewright.frontends.tensorflow_common.operators import optional_module
from fusewright.ir import Array

schema = optional_module("tflite", "tflite")
flatbuffers = optional_module("flatbuffers", "tflite")
flexbuffers = optional_module("flatbuffers.flexbuffers", "tflite")

Table = Any
"""An instance of one of the schema's generated classes."""

POOL_FIELDS = ("padding", "stride_w", "stride_h", "filter_width", "filter_height", "fused_activation_function")
C_STRUCTS = {
    "Convolution2DTransposeBias": POOL_FIELDS[:3],
    "MaxPoolingWithArgmax2D": POOL_FIELDS,
    "MaxUnpooling2D": POOL_FIELDS,
}
"""The custom operators whose options are a C struct of int32. Those of the others are a FlexBuffer."""


@functools.cache
def names_in(enumeration: str) -> dict[int, str]:
    return {code: name for name, code in vars(getattr(schema, enumeration)).items() if name[0] != "_"}


def vector(table: Table, name: str) -> Array:
    array = getattr(table, f"{name}AsNumpy")()
    return array if isinstance(array, np.ndarray) else np.zeros(0, np.int32)  # An absent one comes as 0.


def entry(table: Table, name: str, index: int) -> Table:
    if not 0 <= index < getattr(table, f"{name}Length")():  # The accessors do not check.
        raise ValueError(f"{name} has no entry {index}")
    return getattr(table, name)(index)


def entries(table: Table, name: str) -> list[Table]:
    return [getattr(table, name)(index) for index in range(getattr(table, f"{name}Length")())]


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def member(table: Table, name: str, enumeration: str) -> Table | None:
    """The table that a union holds, or None if it holds none or one that the schema lacks."""
    stored, code = getattr(table, name)(), getattr(table, f"{name}Type")()
    if not stored or not code or code not in names_in(enumeration):
        return None
    result = getattr(schema, names_in(enumeration)[code])()
    result.Init(stored.Bytes, stored.Pos)
    return result


def field_offset(raw: Table, number: int) -> int:
    """Where a field of a table without accessors lies in the table, or 0 if it is absent."""
    return raw.Offset(4 + 2 * number)


def newer_fields(table: Table) -> list[int]:
    """The numbers of the fields that a table sets, and that the installed schema does not have."""
    raw = table._tab
    (back,) = struct.unpack_from("<i", raw.Bytes, raw.Pos)
    (length,) = struct.unpack_from("<H", raw.Bytes, raw.Pos - back)
    return [
        number for number in range(_field_count(type(table).__name__), length // 2 - 2) if field_offset(raw, number)
    ]


@functools.cache
def _field_count(table: str) -> int:
    builder = flatbuffers.Builder(0)
    getattr(schema, f"{table}Start")(builder)
    return len(builder.current_vtable)


@functools.cache
def _accessors(table: str) -> dict[str, str]:
    """The name of the method that reads each field, by the field's name in the schema."""
    methods = {name: item for name, item in vars(getattr(schema, table)).items() if hasattr(item, "__code__")}
    return {
        re.sub("(?<=.)(?=[A-Z])", "_", name.removesuffix("AsNumpy")).lower(): name
        for name, method in methods.items()
        if method.__code__.co_argcount == 1 and not name.endswith(("Length", "IsNone"))
    }


def _field(table: Table, accessor: str) -> object:
    name = accessor.removesuffix("AsNumpy")
    return getattr(table, name)() if name == accessor else vector(table, name).tolist()


def builtin_options(operator: Table) -> dict[str, object]:
    options: dict[str, object] = {}
    for union in ("BuiltinOptions", "BuiltinOptions2"):
        if table := member(operator, union, union):
            options |= {name: _field(table, accessor) for name, accessor in _accessors(type(table).__name__).items()}
            options |= {f"number {number}": "set" for number in newer_fields(table)}
        elif (code := getattr(operator, f"{union}Type")()) and getattr(operator, union)():
            options["table"] = f"number {code}"
    return options


def custom_options(kind: str, raw: bytes) -> dict[str, object]:
    if kind in C_STRUCTS:
        numbers = dict(zip(C_STRUCTS[kind], struct.unpack_from(f"<{len(C_STRUCTS[kind])}i", raw), strict=True))
        return {**numbers, "padding": numbers["padding"] - 1}  # C's enumeration starts with "unknown".
    try:
        return dict(flexbuffers.Loads(raw)) if raw else {}
    except (AssertionError, LookupError, RecursionError, TypeError, ValueError, struct.error):
        return {"bytes": len(raw)}
