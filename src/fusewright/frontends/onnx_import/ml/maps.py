"""The ops that read or give maps. They run on the host, where a map is a dict."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError, InputError
from fusewright.frontends.onnx_import.host import run_on_host
from fusewright.frontends.onnx_import.ml import DOMAIN
from fusewright.frontends.onnx_import.node import Converted, OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import STRING, Array, DType, TensorType, Value

Label = int | str
MOST_DISPLAYED = 16
"""Python builds a longer dict display an item at a time."""
MAP_DTYPES: dict[str, DType] = {"TO_FLOAT": np.dtype(np.float32), "TO_INT64": np.dtype(np.int64), "TO_STRING": STRING}


@dataclass(frozen=True)
class ZipMap:
    labels: Sequence[Label]

    def __call__(self, scores: Array) -> list[list[dict[Label, float]]]:
        if scores.ndim > 2 or scores.shape[-1:] != (len(self.labels),):
            raise InputError(f"scores of the shape {list(scores.shape)} do not suit {len(self.labels)} labels")
        return [self._dicts(iter(scores.ravel().tolist()))]

    @cached_property
    def _dicts(self) -> Callable[[Iterator[float]], list[dict[Label, float]]]:
        """Deals scores out to rows. A dict display takes a third of the time of `dict(zip(...))`."""
        if (count := len(self.labels)) > MOST_DISPLAYED:
            return lambda scores: [
                dict(zip(self.labels, row, strict=True)) for row in zip(*[scores] * count, strict=True)
            ]
        labels = {f"label_{number}": label for number, label in enumerate(self.labels)}
        items, row = (", ".join(form.format(name) for name in labels) for form in ("{0}: of_{0}", "of_{0}"))
        return eval(f"lambda scores: [{{{items}}} for {row}, in zip({'scores, ' * count})]", labels)

    def __reduce__(self) -> tuple[object, ...]:
        return ZipMap, (self.labels,)


@converts("ZipMap", domain=DOMAIN, runs="host")
def zip_map(node: OnnxNode, scores: Value) -> Converted:
    numbers, names = node.integers("classlabels_int64s", ()), node.texts("classlabels_strings", ())
    if not (names or numbers):
        raise GraphError("it has no labels")
    return run_on_host(node, run=ZipMap(names or numbers))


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
