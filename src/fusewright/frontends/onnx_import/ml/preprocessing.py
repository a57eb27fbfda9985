"""The ops that scale, fill in, pick and join numeric features."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.host import source_of
from fusewright.frontends.onnx_import.ml import DOMAIN
from fusewright.frontends.onnx_import.ml.composites import classical, floats, integers
from fusewright.frontends.onnx_import.node import Converted, OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import STRING, Array, Value, is_float, unify
from fusewright.ir.dimensions import minimum, product


def _for_each_feature(x: Value, array: Array) -> Value:
    """One number for all features, or one for each."""
    if array.size == 1:
        return ops.constant(array.astype(x.dtype).reshape(()))
    unify(x.shape[-1] if x.rank else 1, array.size, "the number of features")
    return ops.constant(array.astype(x.dtype))


@classical
def scaler(x: Value, *, offset: Array, scale: Array) -> Value:
    x = x if x.dtype == np.float64 else ops.as_dtype(x, np.float32)
    return ops.as_dtype((x - _for_each_feature(x, offset)) * _for_each_feature(x, scale), np.float32)


@converts("Scaler", domain=DOMAIN)
def _(node: OnnxNode, x: Value) -> Converted:
    return scaler(x, offset=floats(node, "offset", [0]), scale=floats(node, "scale", [1]), source=source_of(node))


@classical
def imputer(x: Value, *, replaced: float, imputed: Array) -> Value:
    is_missing = ops.is_nan(x) if np.isnan(replaced) else ops.equal(x, replaced)
    return ops.where(is_missing, _for_each_feature(x, imputed), x)


@converts("Imputer", domain=DOMAIN)
def _(node: OnnxNode, x: Value) -> Converted:
    node.ignore("imputed_value_floats", "imputed_value_int64s", "replaced_value_float", "replaced_value_int64")
    if is_float(x.dtype):
        replaced, imputed = node.number("replaced_value_float", 0.0), floats(node, "imputed_value_floats")
    else:
        replaced, imputed = node.integer("replaced_value_int64", 0), integers(node, "imputed_value_int64s")
    return imputer(x, replaced=replaced, imputed=imputed, source=source_of(node))


@classical
def normalizer(x: Value, *, norm: str) -> Value:
    """A row whose norm is 0 stays as it is. MAX is the greatest element, not the greatest magnitude."""
    x = ops.as_dtype(x, np.float32)
    if norm == "MAX":
        norms = ops.reduce_max(x, axes=[-1], keepdims=True)
    else:
        norms = ops.reduce_sum(ops.absolute(x) if norm == "L1" else x * x, axes=[-1], keepdims=True)
        norms = norms if norm == "L1" else ops.sqrt(norms)
    return x / ops.where(ops.equal(norms, 0), 1, norms)


@converts("Normalizer", domain=DOMAIN)
def _(node: OnnxNode, x: Value) -> Converted:
    return normalizer(x, norm=node.choice("norm", "MAX", "L1", "L2"), source=source_of(node))


@classical
def binarizer(x: Value, *, threshold: float) -> Value:
    return ops.as_dtype(ops.less(threshold, x if is_float(x.dtype) else ops.as_dtype(x, np.float64)), x.dtype)


@converts("Binarizer", domain=DOMAIN)
def _(node: OnnxNode, x: Value) -> Converted:
    return binarizer(x, threshold=node.number("threshold", 0.0), source=source_of(node))


def _picked_features(x: Value, indices: Value) -> Value:
    picked = ops.gather(x, ops.reshaped(indices, [indices.size]), axis=-1)
    return picked if x.rank > 1 else ops.unsqueeze(picked, 0)


@classical
def feature_extractor(x: Value, indices: Value) -> Value:
    return _picked_features(x, indices)


@converts("ArrayFeatureExtractor", domain=DOMAIN, runs="either")
def _(node: OnnxNode, x: Value, indices: Value) -> Converted:
    return _picked_features(x, indices) if x.dtype == STRING else feature_extractor(x, indices, source=source_of(node))


@classical
def feature_vectorizer(*inputs: Value, widths: tuple[int, ...]) -> Value:
    """Joins the inputs' rows, each cut or filled with zeros to its width."""
    parts = []
    for x, width in zip(inputs, widths, strict=True):
        rows, features = (x.shape[0], product(x.shape[1:])) if x.rank > 1 else (1, x.size)
        kept = minimum(features, width)
        part = ops.slice_axis(ops.reshaped(ops.as_dtype(x, np.float32), [rows, features]), 1, 0, kept)
        parts.append(part if kept == width else ops.pad(part, low=[0, 0], high=[0, width - kept]))
    return ops.concatenate(*parts, axis=1)


@converts("FeatureVectorizer", domain=DOMAIN)
def _(node: OnnxNode, *inputs: Value) -> Converted:
    if len(widths := node.integers("inputdimensions")) != len(inputs) or min(widths) < 0:
        raise GraphError(f"the attribute 'inputdimensions' is {list(widths)}, but needs {len(inputs)} sizes")
    return feature_vectorizer(*inputs, widths=widths, source=source_of(node))
