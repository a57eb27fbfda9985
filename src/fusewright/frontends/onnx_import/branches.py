"""Branching at run time, also where the two sides differ in rank.

Every value has one rank, so such a branch takes in the nodes that follow it, until the ranks agree again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from onnx import NodeProto

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.host import host_node
from fusewright.frontends.onnx_import.node import Branch, Converter, OnnxNode
from fusewright.frontends.onnx_import.scope import Scope
from fusewright.frontends.onnx_import.structure import names_read
from fusewright.frontends.onnx_import.tensors import rankless
from fusewright.frontends.shape_arithmetic import tensor_of_sizes
from fusewright.ir import Array, Dimension, TensorType, Value
from fusewright.ops.control import placeholder_type

Side = Callable[[], list[Value]]
ConvertNodes = Callable[[Scope, Sequence[NodeProto], Sequence[str], Converter | None], None]


class _RanksDiffer(Exception):
    def __init__(self, positions: list[int]) -> None:
        self.positions = positions


def _key(scope: Scope, condition: Value) -> Dimension | Value:
    """A key that is equal for conditions that are sure to agree."""
    sizes = scope.shapes.dimensions(condition)
    return sizes[0] if sizes and len(sizes) == 1 else condition


def known_condition(scope: Scope, condition: Value) -> bool | None:
    """The condition, if it is known already."""
    key = _key(scope, condition)
    return bool(key) if isinstance(key, int) else scope.assumed.get(key)


def convert_branch(
    node: OnnxNode, branch: Branch, pending: deque[NodeProto], wanted: Sequence[str], convert: ConvertNodes
) -> dict[str, Value]:
    """The values that the branch gives. The nodes that it takes in are removed from `pending`."""
    scope, condition = node.scope, ops.reshaped(branch.condition, ())

    def side(taken: bool, inside: list[NodeProto], names: list[str]) -> list[Value]:
        inner = scope.child(assumed={**scope.assumed, _key(scope, branch.condition): taken})
        inner.depth = scope.depth + bool(inside)  # The subgraph of an If is a level already.
        convert(inner, [node.proto, *inside], names, branch.then if taken else branch.otherwise)
        return [inner.values[name] for name in names]

    for inside, names in _extents(node, pending, wanted, convert):
        sides = [partial(side, taken, inside, names) for taken in (True, False)]
        try:
            results = _if_else(condition, sides)
            break
        except _RanksDiffer as problem:
            positions = problem.positions
    else:
        results = _with_shapes(
            _if_else(condition, [partial(_split_off_shapes, each, positions) for each in sides]), positions
        )
    for _ in inside:
        pending.popleft()
    return dict(zip(names, results, strict=True))


def _extents(
    node: OnnxNode, pending: deque[NodeProto], wanted: Sequence[str], convert: ConvertNodes
) -> Iterator[tuple[list[NodeProto], list[str]]]:
    """Ever longer runs of the nodes that depend on `node`, each with the names that must come out of it."""
    yield [], [name for name in node.proto.output if name]
    dependent, independent, affected = [], [], set(node.proto.output)
    for proto in pending:
        if affected.isdisjoint(names_read(proto)):
            independent.append(proto)
        else:
            dependent.append(proto)
            affected.update(proto.output)
    pending.clear()
    pending.extend(dependent)
    convert(node.scope, independent, [*wanted, *(name for proto in dependent for name in names_read(proto))], None)
    count = 0
    while count < len(dependent):
        count += 1 + count // 2
        needed = {*wanted, *(name for proto in dependent[count:] for name in names_read(proto))}
        inside = dependent[:count]
        yield inside, [name for proto in (node.proto, *inside) for name in proto.output if name in needed]


def _if_else(condition: Value, sides: Sequence[Side]) -> Sequence[Value]:
    """A side that is ill-typed becomes a failure, unless both are."""
    first: list[Value] = []

    def failure(problem: GraphError, like: list[Value]) -> list[Value]:
        return list(ops.fail(message=str(problem), types=[placeholder_type(value.type) for value in like]))

    def then() -> list[Value]:
        try:
            first.extend(sides[0]())
        except GraphError as problem:
            first.extend(failure(problem, sides[1]()))
        return first

    def otherwise() -> list[Value]:
        try:
            second = sides[1]()
        except GraphError as problem:
            return failure(problem, first)
        pairs = enumerate(zip(first, second, strict=True))
        if differing := [position for position, pair in pairs if _ranks_differ(*pair)]:
            raise _RanksDiffer(differing)
        return second

    return ops.if_else(condition, then, otherwise)


def _ranks_differ(a: Value, b: Value) -> bool:
    if _is_rankless(a) or _is_rankless(b):
        return all(_is_rankless(value) or isinstance(value.type, TensorType) for value in (a, b))
    return isinstance(a.type, TensorType) and isinstance(b.type, TensorType) and a.rank != b.rank


def _is_rankless(value: Value) -> bool:
    return value.node is not None and value.node.attributes.get("run") is _reshape


def _split_off_shapes(side: Side, positions: list[int]) -> list[Value]:
    """A result whose rank never settles leaves the branch as its elements and, after all results, its shape."""
    results = side()
    for position in positions:
        value = results[position]
        if value.node and _is_rankless(value):
            results[position], shape = value.node.inputs
        else:
            results[position], shape = ops.flattened(value), tensor_of_sizes(value.shape)
        results.append(shape)
    return results


def _with_shapes(parts: Sequence[Value], positions: list[int]) -> list[Value]:
    results = list(parts[: -len(positions)])
    for position, shape in zip(positions, parts[-len(positions) :], strict=True):
        elements = results[position]
        results[position] = host_node("Reshape", 14, [elements, shape], rankless(elements.dtype), _reshape, allowzero=1)
    return results


def _reshape(elements: Array, shape: Array) -> list[Array]:
    return [elements.reshape(shape)]
