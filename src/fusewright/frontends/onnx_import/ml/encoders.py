"""The ops that replace categories. Those that read or give strings run on the host."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError, InputError
from fusewright.frontends.onnx_import.host import run_on_host, source_of
from fusewright.frontends.onnx_import.ml import DOMAIN
from fusewright.frontends.onnx_import.ml.composites import classical, floats, integers, shaped, strings
from fusewright.frontends.onnx_import.node import Converted, OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import STRING, Array, TensorType, Value
from fusewright.ops.classical.lookup import look_up

LISTS = {"strings": strings, "int64s": integers, "floats": floats}


@dataclass(frozen=True, eq=False, repr=False)
class Categories:
    """Finds the position of each element's first key, or else the number of keys."""

    keys: Array

    @cached_property
    def _positions(self) -> dict[Hashable, int]:
        return {key if key == key else None: position for position, key in reversed([*enumerate(self.keys.tolist())])}

    def find(self, x: Array) -> list[int]:
        items = (np.where(np.isnan(x), np.array(None), x) if x.dtype.kind == "f" else x).ravel().tolist()
        return [*map(self._positions.get, items, repeat(len(self.keys)))]


@dataclass(frozen=True, eq=False, repr=False)
class Replace(Categories):
    values: Array
    """One for each key, and then the default."""

    def __call__(self, x: Array) -> list[Array]:
        return [self.values.take(self.find(x)).reshape(x.shape)]


@dataclass(frozen=True, eq=False, repr=False)
class OneHot(Categories):
    allows_unknown: bool

    def __call__(self, x: Array) -> list[Array]:
        count = len(self.keys)
        result = np.zeros(x.size * count, np.float32)
        for element, position in enumerate(self.find(x)):
            if position < count:
                result[element * count + position] = 1
            elif not self.allows_unknown:
                raise InputError(f"{x.flat[element]!r} is none of its categories")
        return [result.reshape((*x.shape, count))]


@classical
def label_encoder(x: Value, *, keys: Array, values: Array, default: Array) -> Value:
    return look_up(x, keys, values, default)


def _replaced(node: OnnxNode, x: Value, keys: Array, values: Array, default: object) -> Converted:
    if keys.dtype != x.dtype:
        raise GraphError(f"its keys are {keys.dtype.name}, but its input is {x.type}")
    if len(keys) != len(values):
        raise GraphError(f"it has {len(keys)} keys, but {len(values)} values")
    fallback = np.array([default], values.dtype)
    if STRING in (keys.dtype, values.dtype):
        run = Replace(keys, np.append(values, fallback))
        return run_on_host(node, types=[TensorType(values.dtype, x.shape)], run=run)
    return label_encoder(x, keys=keys, values=values, default=fallback, source=source_of(node))


def _between_names_and_numbers(node: OnnxNode, x: Value, names: Array, numbers: Array) -> Converted:
    number, name = node.integer("default_int64", -1), node.text("default_string", "_Unused")
    return _replaced(node, x, names, numbers, number) if x.dtype == STRING else _replaced(node, x, numbers, names, name)


@converts("CategoryMapper", domain=DOMAIN, runs="host")
def _(node: OnnxNode, x: Value) -> Converted:
    return _between_names_and_numbers(node, x, strings(node, "cats_strings"), integers(node, "cats_int64s"))


def _listed(node: OnnxNode, *names: str) -> Array:
    """The first of these attributes that the node has. Each name ends in its type."""
    for name in filter(node.has, names):
        kind = name.rpartition("_")[2]
        return node.array(name).ravel() if kind == "tensor" else LISTS[kind](node, name)
    raise GraphError(f"it has no {names[0].partition('_')[0]}")


@converts("LabelEncoder", domain=DOMAIN, runs="either")
def _(node: OnnxNode, x: Value) -> Converted:
    if node.opset < 2:
        names = strings(node, "classes_strings")
        return _between_names_and_numbers(node, x, names, np.arange(len(names)))
    values = _listed(node, "values_tensor", "values_strings", "values_int64s", "values_floats")
    keys = _listed(node, "keys_tensor", "keys_strings", "keys_int64s", "keys_floats")
    by_kind = {
        "O": node.text("default_string", "_Unused"),
        "i": node.integer("default_int64", -1),
        "f": node.number("default_float", -0.0),
    }
    if node.has("default_tensor"):
        by_kind[values.dtype.kind] = shaped(node.array("default_tensor"), "default_tensor", 1)[0]
    return _replaced(node, x, keys, values, by_kind[values.dtype.kind])


@classical
def one_hot_encoder(x: Value, *, categories: Array, allows_unknown: bool) -> Value:
    count = len(categories)
    positions = look_up(ops.as_dtype(x, np.int64), categories, np.arange(count), np.array(count))
    positions = positions if allows_unknown else ops.checked_index(positions, size=count)
    return ops.as_dtype(ops.equal(ops.unsqueeze(positions, x.rank), ops.iota(size=count)), np.float32)


@converts("OneHotEncoder", domain=DOMAIN, runs="either")
def _(node: OnnxNode, x: Value) -> Converted:
    allows_unknown, names, numbers = (
        node.flag("zeros", True),
        strings(node, "cats_strings"),
        integers(node, "cats_int64s", ()),
    )
    if not len(names if x.dtype == STRING else numbers):
        raise GraphError(f"it has no categories for an input of {x.type}")
    if x.dtype == STRING:
        types = [TensorType(np.float32, (*x.shape, len(names)))]
        return run_on_host(node, types=types, run=OneHot(names, allows_unknown))
    return one_hot_encoder(x, categories=numbers, allows_unknown=allows_unknown, source=source_of(node))
