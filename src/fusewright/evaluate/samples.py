"""Seeded random inputs that a graph accepts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from fusewright import ops
from fusewright.errors import InputError
from fusewright.evaluate.sizes import Sizes
from fusewright.ir import (
    STRING,
    Array,
    Graph,
    Node,
    OptionalType,
    Requirement,
    Symbol,
    TensorType,
    Value,
    is_float,
    subgraphs,
)
from fusewright.ir.dimensions import Call, as_atom, as_symbol, substitute
from fusewright.ir.rebuild import all_requirements

USUAL_LENGTH, USUAL_IMAGE_SIDE = 16, 64
OTHER_SIZES = (32, 64, 128, 224, 256, 512, *range(1, 1025), 2048, 4096, 16000)
KEEPS_ELEMENTS = (
    ops.assume_shape,
    ops.broadcast_to,
    ops.cast,
    ops.concatenate,
    ops.gather,
    ops.reshape,
    ops.slice,
    ops.transpose,
)


def sample_inputs(graph: Graph, seed: int = 0) -> dict[str, Array]:
    """Random arrays for the inputs that have no default. Indices stay inside their tables, and masks hide nothing."""
    sizes, generator = sample_sizes(graph), np.random.default_rng(seed)
    feed = {}
    for value in graph.inputs:
        if value.name in graph.defaults or isinstance(value.type, OptionalType):
            continue
        if not isinstance(value.type, TensorType):
            raise InputError(f"the input {value.name!r} is no tensor, so there is no random sample of it")
        shape = TensorType(value.dtype, [substitute(size, sizes) for size in value.shape]).shape
        feed[value.name] = np.asarray(_draw(graph, value, shape, sizes, generator)).astype(value.dtype)
    return feed


def sample_sizes(graph: Graph) -> Sizes:
    """A small size for each symbol of the inputs, meeting the graph's requirements where a short search can."""
    sizes = _usual_sizes(graph)
    requirements = [item for item in all_requirements(graph) if item.symbols <= sizes.keys()]
    for item in requirements:  # An unknown that broadcasts against a batch is a batch too.
        both = as_atom(item.right)
        if isinstance(both, Call) and both.function == "broadcast" and substitute(item.left, sizes) == 1:
            sizes.update(dict.fromkeys(filter(None, map(as_symbol, both.arguments)), 1))

    def unmet(trial: Sizes) -> list[Requirement]:
        return [item for item in requirements if item.given(trial).verdict() is False]

    failures = unmet(sizes)
    for requirement in list(failures):
        if requirement not in failures:
            continue
        repairs = (trial for trial in _changes(sizes, requirement) if requirement.given(trial).verdict())
        for trial in itertools.islice(repairs, 32):
            if len(remaining := unmet(trial)) < len(failures):
                sizes, failures = trial, remaining
                break
    return sizes


def _usual_sizes(graph: Graph) -> Sizes:
    sizes: Sizes = {}
    named_batch = any("batch" in symbol.name.lower() for symbol in graph.input_symbols)
    for value in graph.inputs:
        shape = value.shape if isinstance(value.type, TensorType) else ()
        stored = graph.metadata.get("stored_shapes", {}).get(value.name) or ()
        for axis, symbol in enumerate(map(as_symbol, shape)):
            # TFLite stores a size for each open axis, but a side of 1 says nothing.
            if symbol and len(stored) == len(shape) and (axis == 0 or stored[axis] > 1):
                sizes.setdefault(symbol, stored[axis])
            elif symbol:
                is_batch = "batch" in symbol.name.lower() if named_batch else axis == 0 and len(shape) > 1
                is_image = len(shape) == 4 and value.dtype.kind in "fu"
                sizes.setdefault(symbol, 1 if is_batch else USUAL_IMAGE_SIDE if is_image else USUAL_LENGTH)
    return {**dict.fromkeys(graph.input_symbols, USUAL_LENGTH), **sizes}


def _changes(sizes: Sizes, requirement: Requirement) -> Iterator[Sizes]:
    """Other sizes to try. Lengths move together first, so that images stay square and the batch stays 1."""
    symbols = sorted(requirement.symbols, key=lambda symbol: -symbol.serial)
    lengths = tuple(symbol for symbol in symbols if sizes[symbol] != 1)
    groups: list[tuple[Symbol, ...]] = [lengths, *((symbol,) for symbol in symbols)]
    sides = [substitute(side, sizes) for side in (requirement.right, requirement.left)]
    for group in filter(None, dict.fromkeys(groups)):
        for size in (*(side for side in sides if side > 0 and requirement.relation != "be at most"), *OTHER_SIZES):
            yield {**sizes, **dict.fromkeys(group, size)}


def _uses(graph: Graph, source: Value) -> Iterator[tuple[Node, int]]:
    """The nodes that read the elements of `source`, however they were moved, each with the operand's position."""
    holders = {source}
    for node in graph.nodes:
        for position, value in enumerate(node.inputs):
            if value not in holders:
                continue
            if node.op in KEEPS_ELEMENTS and (position == 0 or node.op is ops.concatenate):
                holders.add(node.output)
            yield node, position
            for body in subgraphs(node).values():  # A body's last inputs are its node's last operands.
                if position and (place := position - len(node.inputs)) >= -len(body.inputs):
                    yield from _uses(body, body.inputs[place])


def _draw(graph: Graph, value: Value, shape: Any, sizes: Sizes, generator: np.random.Generator) -> Any:
    if value.dtype == STRING:
        return generator.choice(["one", "two", "three"], shape)
    if "mask" in value.name.lower():
        return np.ones(shape)
    if value.dtype == np.bool_:
        return generator.integers(0, 2, shape)
    uses = list(_uses(graph, value))
    if tables := [length for node, position in uses if (length := _table_length(node, position, sizes))]:
        largest = min(tables) - 1 if is_float(value.dtype) else min(min(tables) - 1, ml_dtypes.iinfo(value.dtype).max)
        return generator.integers(0, largest, shape, endpoint=True)
    if is_float(value.dtype):
        positive = any(node.op in (ops.sqrt, ops.log, ops.power) and position == 0 for node, position in uses)
        return generator.uniform(0.5, 2, shape) if positive else generator.standard_normal(shape, np.float32)
    for node, position in uses:
        # Tested against constants, a lone integer is a setting, and a tensor is on its way to being one-hot.
        choices = node.inputs[1 - position].constant if node.op is ops.equal else None
        if choices is not None and choices.size >= (1 if value.size == 1 else 3):
            return generator.choice(choices.ravel(), shape)
    if value.dtype.itemsize == 1:
        limits = ml_dtypes.iinfo(value.dtype)
        return generator.integers(limits.min, limits.max, shape, endpoint=True)
    return generator.integers(1, 4, shape)  # Safe as counts, lengths and divisors.


def _table_length(node: Node, position: int, sizes: Sizes) -> int | None:
    """The length of the axis that the node's operand at `position` indexes, if it does and that is known."""
    if node.op is ops.checked_index:
        length = node.attributes["size"]
    elif node.op in (ops.gather, ops.gather_elements, ops.scatter) and position == 1:
        length = node.inputs[0].shape[node.attributes.get("axis", 0)]
    else:
        return None
    length = substitute(length, sizes)
    return length if isinstance(length, int) else None
