"""The ops of ai.onnx.ml that ONNX's reference lacks. They run on the host, where a map is a dict."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import InputError
from fusewright.frontends.onnx_import.host import run_on_host
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import STRING, Array, DType, TensorType, Value

DOMAIN = "ai.onnx.ml"
MAP_DTYPES: dict[str, DType] = {"TO_FLOAT": np.dtype(np.float32), "TO_INT64": np.dtype(np.int64), "TO_STRING": STRING}


@converts("ZipMap", domain=DOMAIN)
def zip_map(node: OnnxNode, scores: Value) -> Any:
    labels = node.attribute("classlabels_strings", ()) or node.attribute("classlabels_int64s")
    return run_on_host(node, run=partial(_zipped, labels))


def _zipped(labels: tuple[Any, ...], scores: Array) -> list[Any]:
    if scores.ndim > 2 or scores.shape[-1:] != (len(labels),):
        raise InputError(f"scores of the shape {list(scores.shape)} do not suit {len(labels)} labels")
    return [[dict(zip(labels, row, strict=True)) for row in np.atleast_2d(scores).tolist()]]


@converts("CategoryMapper", domain=DOMAIN)
def category_mapper(node: OnnxNode, x: Value) -> Any:
    keys, values = node.attribute("cats_int64s"), node.attribute("cats_strings")
    default, dtype = node.attribute("default_string", "_Unused"), STRING
    if x.dtype == STRING:
        keys, values, default, dtype = values, keys, node.attribute("default_int64", -1), np.dtype(np.int64)
    table = dict(zip(keys, values, strict=True))
    return run_on_host(node, types=[TensorType(dtype, x.shape)], run=partial(_looked_up, table, default, dtype))


def _looked_up(table: Mapping[Any, Any], default: Any, dtype: DType, x: Array) -> list[Array]:
    return [np.array([table.get(key, default) for key in x.ravel().tolist()], dtype).reshape(x.shape)]


@converts("CastMap", domain=DOMAIN)
def cast_map(node: OnnxNode, table: Value) -> Any:
    dtype = MAP_DTYPES[node.choice("cast_to", *MAP_DTYPES)]
    length = node.attribute("max_map", 1) if node.choice("map_form", "DENSE", "SPARSE") == "SPARSE" else None
    type = TensorType(dtype, [1, ops.decided_size() if length is None else length])
    return run_on_host(node, types=[type], run=partial(_listed, length, dtype))


def _listed(length: int | None, dtype: DType, table: Mapping[int, Any]) -> list[Array]:
    try:
        items = [table.get(key, 0) for key in (sorted(table) if length is None else range(length))]
        return [np.array([[str(item) if dtype == STRING else float(item) for item in items]]).astype(dtype)]
    except (AttributeError, TypeError, ValueError) as problem:
        raise InputError(f"expected a dict from integers to numbers: {problem}") from None
