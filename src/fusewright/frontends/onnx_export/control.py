"""Spellings of branches, loops and failures."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_export.movement import zeros
from fusewright.frontends.onnx_export.schemas import result_dtypes
from fusewright.frontends.onnx_export.steps import Body, Wire
from fusewright.frontends.onnx_export.writer import Spelled, Writer, dtype_of, expect, spells
from fusewright.ir import Graph, Node, OptionalType, SequenceType, TensorType, Type

FLAG = TensorType(np.bool_, ())


def _output_types(graph: Graph) -> list[Type]:
    """What `fail` gives is never made, so no sizes are declared for it."""
    return [
        TensorType(value.dtype, [None] * value.rank) if value.op is ops.fail and dtype_of(value.type) else value.type
        for value in graph.outputs.values()
    ]


def _finish(inner: Writer, wires: Sequence[Wire], types: Sequence[Type], wanted: Sequence[Type]) -> Body:
    """The body, in which a plain result is wrapped where the node gives an optional."""
    wires, types = list(wires), list(types)
    for place, type in enumerate(wanted):
        if isinstance(type, OptionalType) and not isinstance(types[place], OptionalType):
            wires[place], types[place] = inner.emit("Optional", wires[place]), OptionalType(types[place])
    return inner.finish(wires, types)


def _emit(writer: Writer, op_type: str, inputs: Sequence[Wire], types: Sequence[Type], **bodies: Body) -> list[Wire]:
    for type in types:
        since = 16 if isinstance(type, OptionalType) else 13 if isinstance(type, SequenceType) else 0
        expect(writer.opset >= since, f"{op_type} that gives a sequence or an optional")
        result_dtypes(op_type, writer.opset, (None,) * len(inputs), 1, dtype_of(type))
    return [*filter(None, writer.step(op_type, inputs, bodies, list(map(dtype_of, types))).outputs)]


@spells(ops.branch)
def _(writer: Writer, node: Node) -> Spelled:
    condition, *captured = map(writer.wire, node.inputs)
    graphs = {"then_branch": node.attributes["then"], "else_branch": node.attributes["otherwise"]}
    first, second = ([value.type for value in graph.outputs.values()] for graph in graphs.values())
    expect(writer.opset >= 11 or first == second or not any(map(_conflict, first, second)), "If whose shapes differ")
    bodies = {}
    for name, graph in graphs.items():
        inner = Writer(writer.opset, writer)
        bodies[name] = _finish(inner, inner.write(graph, captured), _output_types(graph), node.attributes["types"])
    return _emit(writer, "If", [condition], node.attributes["types"], **bodies)


def _conflict(first: TensorType, second: TensorType) -> bool:
    pairs = zip(first.shape, second.shape, strict=True)
    return any(isinstance(one, int) and isinstance(other, int) and one != other for one, other in pairs)


@spells(ops.loop)
def _(writer: Writer, node: Node) -> Spelled:
    graph, carried = node.attributes["body"], node.attributes["carried"]
    operands = list(map(writer.wire, node.inputs))
    inner = Writer(writer.opset, writer)
    iteration = inner.parameter(graph.inputs[0].type, "iteration")
    inner.parameter(FLAG, "condition")
    states = [inner.parameter(value.type, "state") for value in graph.inputs[1 : 1 + carried]]
    results, types = inner.write(graph, [iteration, *states, *operands[2 + carried :]]), _output_types(graph)
    spare: list[Type] = [FLAG] * (not carried and writer.opset < 11)  # Older opsets want at least one state.
    if spare:
        results.insert(1, inner.parameter(FLAG, "state"))
    body = _finish(inner, results, [types[0], *spare, *types[1:]], [FLAG, *spare, *node.attributes["types"]])
    inputs = operands[: 2 + carried] + operands[1:2] * len(spare)
    return _emit(writer, "Loop", inputs, [*spare, *node.attributes["types"]], body=body)[len(spare) :]


@spells(ops.fail)
def _(writer: Writer, node: Node) -> Spelled:
    """ONNX has no op that fails, but an index out of range is an error. The node's name carries the message."""

    def failure(type: Type) -> Wire:
        if isinstance(type, OptionalType):
            return writer.emit("Optional", failure(type.element))
        if isinstance(type, SequenceType):
            return writer.emit("SequenceConstruct", failure(type.element or TensorType(type.dtype or np.float32, ())))
        assert isinstance(type, TensorType)
        wire = writer.emit("Gather", zeros((1,) * (len(type.shape) + 1), type.dtype), np.array(1, np.int64))
        assert wire.step is not None
        wire.step.name = node.attributes["message"]
        return wire

    return [failure(type) for type in node.attributes["types"]]
