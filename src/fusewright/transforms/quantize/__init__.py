"""Quantisation of a float graph, for speed and size."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping
from numbers import Real

from fusewright.errors import InputError
from fusewright.ir import Graph
from fusewright.rules import optimize
from fusewright.transforms.quantize.blockwise import quantize_blockwise
from fusewright.transforms.quantize.exclusion import excluded_names, with_named_nodes
from fusewright.transforms.quantize.samples import Feed, Samples
from fusewright.transforms.quantize.static import quantize_statically
from fusewright.transforms.quantize.successive_calls import with_state_filled

MAX_ERROR, BITS, BLOCK_SIZE = 0.05, 8, 32
BLOCK_SIZES = (16, 32, 64, 128, 256)
PER_CHANNEL_OPSET, BLOCKWISE_OPSET = 13, 21


def quantize(
    graph: Graph,
    samples: Iterable[Feed] | None = None,
    *,
    bits: int = BITS,
    block_size: int = BLOCK_SIZE,
    max_error: float | None = MAX_ERROR,
    exclude: Iterable[str] | str = (),
) -> Graph:
    """A faster and smaller graph, with a `Report` in `metadata["quantisation_report"]`.

    Without samples, weights get 8 or 4 `bits` and a scale for each `block_size` of them, and activations are scaled
    at run time. With `samples`, weights and activations are int8 with fixed scales, and layers are left in float until
    the relative error of each output is within `max_error`. With None for that, all that can work on integers does.
    `exclude` names nodes to leave in float, and may use `*` and `?`.
    """
    if not isinstance(graph, Graph):
        raise InputError(f"quantising needs a graph from fusewright.load, not {type(graph).__name__}")
    _check_options(samples, bits, block_size, max_error)
    graph = with_named_nodes(graph)
    excluded = excluded_names(graph, exclude)
    graph = with_named_nodes(optimize(graph), graph)
    if samples is None:
        result, report = quantize_blockwise(graph, excluded, int(bits), int(block_size))
    else:
        with tempfile.TemporaryFile() as file:
            stored = Samples(graph, with_state_filled(graph, samples), file)
            result, report = quantize_statically(graph, stored, excluded, max_error)
    result = result.replace(metadata={**result.metadata, "quantisation_report": report})
    return _with_opset(result, BLOCKWISE_OPSET if samples is None else PER_CHANNEL_OPSET)


def _check_options(samples: object, bits: int, block_size: int, max_error: float | None) -> None:
    if bits not in (4, 8):
        raise InputError(f"bits must be 8 or 4, not {bits!r}")
    if block_size not in BLOCK_SIZES:
        raise InputError(f"block_size must be one of {BLOCK_SIZES}, not {block_size!r}")
    if max_error is not None and not (isinstance(max_error, Real) and max_error > 0):
        raise InputError(f"max_error must be a positive number, or None for all integers, not {max_error!r}")
    if samples is None:
        if max_error not in (MAX_ERROR, None):
            raise InputError("max_error needs samples, on which the error is measured")
    elif isinstance(samples, (Mapping, str)) or not isinstance(samples, Iterable):
        raise InputError("the samples must be an iterable of input dicts")
    elif (bits, block_size) != (BITS, BLOCK_SIZE):
        raise InputError("bits and block_size are for quantising without samples; with samples the weights are int8")


def _with_opset(graph: Graph, least: int) -> Graph:
    """A graph is saved in the opset of its source, and older ones cannot say how these weights are quantised."""
    source = graph.metadata.get("onnx", {})
    if source.get("opsets", {}).get("", least) >= least:
        return graph
    return graph.replace(metadata={**graph.metadata, "onnx": {**source, "opsets": {**source["opsets"], "": least}}})
