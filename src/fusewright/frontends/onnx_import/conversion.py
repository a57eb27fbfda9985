"""Converting the nodes of a graph in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence

from onnx import GraphProto, NodeProto
from onnx.shape_inference import InferenceError

from fusewright.errors import Error, GraphError
from fusewright.frontends.onnx_import.branches import convert_branch, known_condition
from fusewright.frontends.onnx_import.node import Branch, Converter, FunctionCall, OnnxNode
from fusewright.frontends.onnx_import.schemas import check_attributes_read, check_inputs_taken, check_signature
from fusewright.frontends.onnx_import.scope import Scope
from fusewright.frontends.onnx_import.structure import needed_nodes
from fusewright.frontends.onnx_import.support import converter_for
from fusewright.ir import Value, is_float, originating_from
from fusewright.ir.node import describe, serials

MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError, InferenceError)
"""What Python raises when a converter meets operands or attributes that the op does not allow."""


def call_subgraph(scope: Scope, graph: GraphProto, arguments: Sequence[Value] = ()) -> list[Value]:
    """The outputs of a subgraph on these arguments."""
    inner = scope.child()
    inner.enter(graph)
    missing = [item.name for item in graph.input[len(arguments) :] if item.name not in inner.values.maps[0]]
    if missing or len(arguments) > len(graph.input):
        raise GraphError(f"its subgraph has {len(graph.input)} inputs, but is given {len(arguments)}")
    inner.values.update(zip((item.name for item in graph.input), arguments, strict=False))
    return _evaluate(inner, graph.node, [item.name for item in graph.output])


def _evaluate(scope: Scope, nodes: Sequence[NodeProto], wanted: Sequence[str]) -> list[Value]:
    convert_nodes(scope, needed_nodes(nodes, wanted, scope.values), wanted)
    return [scope.values[name] for name in wanted]


def convert_nodes(
    scope: Scope, nodes: Iterable[NodeProto], wanted: Sequence[str], first: Converter | None = None
) -> None:
    """Define the results of sorted nodes, or at least the `wanted` ones. `first` converts the first node."""
    pending = deque(nodes)
    while pending:
        scope.count_node()
        proto = pending.popleft()
        node = OnnxNode(proto, [scope.values[name] if name else None for name in proto.input], scope)
        label, start = scope.label(proto), next(serials)
        with originating_from([label]):
            try:
                results = _convert_node(node, first, pending, wanted)
            except (Error, *MALFORMED) as problem:
                raise _naming(problem, node, label) from None if isinstance(problem, Error) else problem
            for name, result in results.items():
                scope.values[name] = value = scope.shapes.folded(result)
                if value.serial > start and scope.origin is None and not _is_literal(value):
                    value.name = scope.prefix + name
        first = None


def _convert_node(
    node: OnnxNode, side: Converter | None, pending: deque[NodeProto], wanted: Sequence[str]
) -> dict[str, Value]:
    """`side` is one side of a `Branch` that the node's own converter has answered with."""
    inputs = list(node.inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    if side:
        made = side(node, *inputs)
    else:
        check_signature(node)
        check_inputs_taken(converter := converter_for(node), len(inputs))
        made = converter(node, *inputs)
        check_attributes_read(node)
    while isinstance(made, Branch):
        if (taken := known_condition(node.scope, made.condition)) is None:
            return convert_branch(node, made, pending, wanted, convert_nodes)
        made = (made.then if taken else made.otherwise)(node, *inputs)
    by_position: dict[int, Value | None]
    if isinstance(made, FunctionCall):
        by_position = dict(zip(made.outputs, _evaluate(made.scope, made.nodes, [*made.outputs.values()]), strict=True))
    else:
        by_position = dict(enumerate([made] if isinstance(made, Value) else made))
    results = {}
    for position, name in enumerate(node.proto.output):
        if name:
            if (value := by_position.get(position)) is None:
                raise GraphError(f"it has no output number {position + 1}")
            results[name] = value
    return results


def _is_literal(value: Value) -> bool:
    """Constants go unnamed, unless they may be weights."""
    return value.constant is not None and not (value.rank and is_float(value.dtype))


def _naming(problem: Exception, node: OnnxNode, label: str) -> Error:
    """The problem as an error that starts with the file's name for the node, in place of our name for its op."""
    if not isinstance(problem, Error):
        types = ", ".join(str(value and value.type) for value in node.inputs)
        problem = GraphError(f"its inputs ({types}) or attributes are malformed: {problem}")
    head, found, rest = str(problem).partition(f" (node {label!r}): ")
    return type(problem)(f"{describe(node.op_type, [label])}: {rest if found and head.isidentifier() else problem}")
