"""Quantisation of a float graph, for speed and size."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping
from numbers import Real

from fusewright.errors import InputError
from fusewright.ir import Graph
from fusewright.rules import optimize
from fusewright.transforms.quantize.exclusion import excluded_names, with_named_nodes
from fusewright.transforms.quantize.samples import Feed, Samples
from fusewright.transforms.quantize.static import quantize_statically
from fusewright.transforms.quantize.successive_calls import with_state_filled

MAX_ERROR = 0.05
PER_CHANNEL_OPSET = 13


def quantize(
    graph: Graph, samples: Iterable[Feed], *, max_error: float | None = MAX_ERROR, exclude: Iterable[str] | str = ()
) -> Graph:
    """An int8 graph, calibrated on `samples`, with a `Report` in `metadata["quantisation_report"]`.

    Layers are left in float until the relative error of each output is within `max_error`. With None, all that can
    work on integers does. `exclude` names nodes to leave in float, and may use `*` and `?`.
    """
    if not isinstance(graph, Graph):
        raise InputError(f"quantising needs a graph from fusewright.load, not {type(graph).__name__}")
    if max_error is not None and not (isinstance(max_error, Real) and max_error > 0):
        raise InputError(
            f"max_error must be a positive number, or None for a model that is all integers, not {max_error!r}"
        )
    if isinstance(samples, (Mapping, str)) or not isinstance(samples, Iterable):
        raise InputError("the samples must be an iterable of input dicts")
    graph = with_named_nodes(graph)
    excluded = excluded_names(graph, exclude)
    graph = with_named_nodes(optimize(graph), graph)
    with tempfile.TemporaryFile() as file:
        stored = Samples(graph, with_state_filled(graph, samples), file)
        result, report = quantize_statically(graph, stored, excluded, max_error)
    return _with_opset(result.replace(metadata={**result.metadata, "quantisation_report": report}), PER_CHANNEL_OPSET)


def _with_opset(graph: Graph, least: int) -> Graph:
    """A graph is saved in the opset of its source, and older ones cannot say how these weights are quantised."""
    source = graph.metadata.get("onnx", {})
    if source.get("opsets", {}).get("", least) >= least:
        return graph
    return graph.replace(metadata={**graph.metadata, "onnx": {**source, "opsets": {**source["opsets"], "": least}}})
