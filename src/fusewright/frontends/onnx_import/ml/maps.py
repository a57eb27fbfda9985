"""The ops of ai.onnx.ml that ONNX's reference lacks. They run on the host, where a map is a dict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fusewright import ops
from fusewright.errors import InputError
from fusewright.frontends.onnx_import.host import run_on_host
from fusewright.frontends.onnx_import.ml import DOMAIN
from fusewright.frontends.onnx_import.node import Converted, OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import STRING, Array, DType, TensorType, Value

Label = int | str
MAP_DTYPES: dict[str, DType] = {"TO_FLOAT": np.dtype(np.float32), "TO_INT64": np.dtype(np.int64), "TO_STRING": STRING}


@dataclass(frozen=True)
class ZipMap:
    labels: Sequence[Label]

    def __call__(self, scores: Array) -> list[list[dict[Label, float]]]:
        if scores.ndim > 2 or scores.shape[-1:] != (len(self.labels),):
            raise InputError(f"scores of the shape {list(scores.shape)} do not suit {len(self.labels)} labels")
        return [[dict(zip(self.labels, row, strict=True)) for row in np.atleast_2d(scores).tolist()]]


@converts("ZipMap", domain=DOMAIN, runs="host")
def zip_map(node: OnnxNode, scores: Value) -> Converted:
    numbers, names = node.integers("classlabels_int64s", ()), node.texts("classlabels_strings", ())
    return run_on_host(node, run=ZipMap(names or numbers))


@converts("CategoryMapper", domain=DOMAIN, runs="host")
def category_mapper(node: OnnxNode, x: Value) -> Converted:
    numbers, names = node.integers("cats_int64s"), node.texts("cats_strings")
    to_number = partial(_looked_up, dict(zip(names, numbers, strict=True)), node.integer("default_int64", -1))
    to_name = partial(_looked_up, dict(zip(numbers, names, strict=True)), node.text("default_string", "_Unused"))
    dtype, run = (np.dtype(np.int64), to_number) if x.dtype == STRING else (STRING, to_name)
    return run_on_host(node, types=[TensorType(dtype, x.shape)], run=run)


def _looked_up(table: Mapping[Label, Label], default: Label, x: Array) -> list[Array]:
    return [np.array([table.get(key, default) for key in x.ravel().tolist()], object).reshape(x.shape)]


@converts("CastMap", domain=DOMAIN, runs="host")
def cast_map(node: OnnxNode, table: Value) -> Converted:
    dtype = MAP_DTYPES[node.choice("cast_to", *MAP_DTYPES)]
    length = {"DENSE": None, "SPARSE": node.integer("max_map", 1)}[node.choice("map_form", "DENSE", "SPARSE")]
    type = TensorType(dtype, [1, ops.decided_size() if length is None else length])
    return run_on_host(node, types=[type], run=partial(_listed, length, dtype))


def _listed(length: int | None, dtype: DType, table: Mapping[int, float | str]) -> list[Array]:
    try:
        items = [table.get(key, 0) for key in (sorted(table) if length is None else range(length))]
        return [np.array([[str(item) if dtype == STRING else float(item) for item in items]]).astype(dtype)]
    except (AttributeError, TypeError, ValueError) as problem:
        raise InputError(f"expected a dict from integers to numbers: {problem}") from None
