"""The NumPy interpreter: the reference for every target."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fusewright import ops
from fusewright.errors import InputError
from fusewright.evaluate.inputs import prepare_inputs, type_fits
from fusewright.evaluate.precision import widen_half_floats
from fusewright.evaluate.sizes import Sizes, bind_arguments, bind_decided, check_requirements
from fusewright.ir import STRING, Array, Deferred, Graph, Node, TensorType, Type, Value, subgraphs, trace
from fusewright.ir.attributes import substitute_in
from fusewright.ir.dimensions import substitute
from fusewright.ir.types import LARGEST_TENSOR_BYTES

Observer = Callable[[Value, object], None]
_definitions: WeakKeyDictionary[Node, Graph] = WeakKeyDictionary()


def interpret(graph: Graph, feed: Mapping[str, object], observe: Observer | None = None) -> dict[str, Any]:
    """Check the named inputs, run the graph, and return new arrays by name."""
    arguments, sizes = prepare_inputs(graph, feed)
    results = run_graph(widen_half_floats(graph), arguments, sizes, observe)
    return {name: owned(result) for name, result in zip(graph.outputs, results, strict=True)}


def owned(result: object) -> object:
    """A result that shares no memory with an input, a constant or another result."""
    if isinstance(result, list):
        return [owned(item) for item in result]
    if not isinstance(result, np.ndarray):
        return result
    try:
        return result.copy()
    except MemoryError:
        raise InputError(f"there is not enough memory for an output of shape {list(result.shape)}") from None


def run_graph(
    graph: Graph, arguments: Sequence[Any], sizes: Sizes | None = None, observe: Observer | None = None
) -> list[Any]:
    """Run a graph on trusted arguments. `observe` sees each value as it is made. Results may be views."""
    sizes = dict(sizes or {})
    bind_arguments(graph, arguments, sizes)
    check_requirements(graph, graph.requirements, sizes)
    arrays: dict[Value | None, Any] = {None: None}
    unread = Counter({value: len(users) for value, users in graph.users.items()})

    def record(values: Sequence[Value], results: Sequence[object]) -> None:
        for value, array in zip(values, results, strict=True):
            arrays[value] = array
            bind_decided(graph, value, array, sizes)
            if observe:
                observe(value, array)

    record(graph.inputs, arguments)
    for node in graph.nodes:
        check_requirements(graph, node.requirements, sizes)
        record(node.outputs, run_node(node, [arrays[value] for value in node.inputs], sizes))
        for value in node.operands:
            unread[value] -= 1
            if not unread[value] and value not in graph.roots:
                del arrays[value]
    return [arrays[value] for value in graph.outputs.values()]


def run_node(node: Node, arguments: Sequence[object], sizes: Sizes | None = None) -> list[Any]:
    """The node's outputs for these input arrays, by its op's meaning or else by its definition."""
    sizes = sizes or {}
    arguments = [np.asarray(array) if isinstance(array, Deferred) else array for array in arguments]
    if node.op.meaning is None:
        return run_graph(_runnable_definition(node), [array for array in arguments if array is not None], sizes)
    attributes = node.attributes
    if node.symbols:
        attributes = {name: substitute_in(item, sizes) for name, item in attributes.items()}
    bodies = {name: partial(_run_body, body, sizes) for name, body in subgraphs(node).items()}
    if node.symbols and any(_is_too_large(value.type, sizes) for value in node.outputs):
        raise InputError(f"{node.label}: its result would be past the limit of {LARGEST_TENSOR_BYTES >> 30} GiB")
    try:
        with np.errstate(all="ignore"):
            result = node.op.meaning(*arguments, **{**attributes, **bodies})
    except InputError as problem:
        raise InputError(f"{node.label}: {problem}") from None
    except MemoryError:
        raise InputError(f"{node.label}: there is not enough memory for its result") from None
    except (TypeError, ValueError) as problem:
        # Type rules keep numbers from coming here, but whether strings suit an op depends on their text.
        if not any(isinstance(array, np.ndarray) and array.dtype == STRING for array in arguments):
            raise
        raise InputError(f"{node.label} cannot take these strings: {problem}") from None
    results = result if node.op.always_tuple or len(node.outputs) > 1 else [result]
    pairs = zip(node.outputs, results, strict=True)
    typed = [np.asarray(array, value.dtype) if isinstance(value.type, TensorType) else array for value, array in pairs]
    if node.op is ops.opaque:
        _check_shapes(node, attributes["types"], typed)
    return typed


def run_node_later(node: Node, arguments: Sequence[object]) -> list[Any]:
    """Like `run_node` on constants, for a node that cannot fail. A large result is `Deferred`."""
    meaning, type = node.op.meaning, node.output.type
    if meaning and isinstance(type, TensorType) and len(node.outputs) == 1 and not node.op.always_tuple:
        result = Deferred(type, partial(meaning, **node.attributes), arguments)
        if result.is_worth_deferring:
            return [result]
    return run_node(node, arguments)


def _is_too_large(type: Type, sizes: Sizes) -> bool:
    shape = [substitute(size, sizes) for size in type.shape] if isinstance(type, TensorType) else []
    return math.prod(size or 1 for size in shape if isinstance(size, int)) > LARGEST_TENSOR_BYTES


def _check_shapes(node: Node, types: Sequence[Type], results: Sequence[Array]) -> None:
    """Generated code trusts the types, but a host node may give anything."""
    for type, array in zip(types, results, strict=True):
        if isinstance(type, TensorType) and not type_fits(type, array):
            raise InputError(f"{node.label} gave the shape {list(array.shape)}, where {type} was expected")


def _run_body(body: Graph, sizes: Sizes, *arguments: object) -> Sequence[object]:
    return run_graph(body, arguments, sizes)


def definition_of(node: Node) -> Graph:
    """The node's definition as a graph, whose inputs stand for the node's operands."""

    def expand(*parameters: Value) -> Sequence[Value]:
        present = iter(parameters)
        return node.op.expand(node, [value and next(present) for value in node.inputs])

    return trace([expand], [value.type for value in node.operands])[0][0]


def _runnable_definition(node: Node) -> Graph:
    if node.op.definition is None:
        raise InputError(f"{node.label} has neither a meaning nor a definition, so it cannot run")
    if node not in _definitions:
        _definitions[node] = widen_half_floats(definition_of(node))
    return _definitions[node]
