"""Static quantisation: int8 weights with a scale for each channel, and int8 activations."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from fusewright.errors import InputError
from fusewright.evaluate import prepare_inputs
from fusewright.ir import Array, Graph, Node, Value
from fusewright.rules import optimize
from fusewright.transforms.quantize.calibration import Range, gather_statistics, least_error_ranges
from fusewright.transforms.quantize.drift import FEWEST_SAMPLES, measure_drifts
from fusewright.transforms.quantize.insertion import Candidate, insert_quantisation
from fusewright.transforms.quantize.plan import Plan
from fusewright.transforms.quantize.report import Layer, describe_layers, measure_errors

Samples = Iterable[Mapping[str, Any]]

PER_CHANNEL_OPSET = 13


def quantize(graph: Graph, samples: Samples) -> Graph:
    """An int8 graph, calibrated on `samples`, with a list of `Layer` in `metadata["quantisation_report"]`."""
    return quantize_with_report(graph, samples)[0]


def quantize_with_report(graph: Graph, samples: Samples) -> tuple[Graph, list[Layer]]:
    """The quantised graph, and each layer's error against the float one on the samples."""
    if not isinstance(graph, Graph):
        raise InputError(f"quantising needs a graph from fusewright.load, not {type(graph).__name__}")
    if isinstance(samples, Mapping) or not isinstance(samples, Iterable):
        raise InputError("the samples must be an iterable of input dicts")
    # A generator may fill the same buffers again, and the samples are read more than once.
    feeds = [_copied(graph, sample) for sample in samples]
    if not feeds:
        raise InputError("quantising needs at least one sample")
    graph = optimize(graph)
    statistics = gather_statistics(graph, feeds)
    plan = Plan(graph, statistics)
    whole = {value: (statistics[value].low, statistics[value].high) for value in plan.range_sources.values()}
    # Clipping rare values helps most models, but some depend on exactly those. The outputs decide.
    choices = whole, least_error_ranges(graph, feeds, whole)
    candidates = [insert_quantisation(plan, statistics, ranges, {}) for ranges in choices]

    def output_error(trial: tuple[Any, Candidate, Mapping[Value, float]]) -> float:
        return sum(trial[2].get(value, 0) for value in graph.outputs.values())

    best = min(zip(choices, candidates, measure_errors(graph, candidates, feeds), strict=True), key=output_error)
    if len(feeds) >= FEWEST_SAMPLES and (drifts := measure_drifts(graph, best[1], feeds)):
        steadied = insert_quantisation(plan, statistics, best[0], drifts)
        best = min(best, (best[0], steadied, measure_errors(graph, [steadied], feeds)[0]), key=output_error)
    _, (result, *_), errors = best
    layers = describe_layers(plan, errors)
    return result.replace(metadata={**_with_per_channel_opset(result.metadata), "quantisation_report": layers}), layers


def _with_per_channel_opset(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """A graph is saved in the opset of its source, and older ones cannot say that weights are quantised by channel."""
    opsets = metadata.get("onnx", {}).get("opsets", {})
    if opsets.get("", PER_CHANNEL_OPSET) >= PER_CHANNEL_OPSET:
        return metadata
    return {**metadata, "onnx": {**metadata["onnx"], "opsets": {**opsets, "": PER_CHANNEL_OPSET}}}


def _copied(graph: Graph, sample: Mapping[str, Any]) -> dict[str, Any]:
    arguments, _ = prepare_inputs(graph, sample)
    return {
        value.name: copy.copy(item) for value, item in zip(graph.inputs, arguments, strict=True) if value.name in sample
    }
