"""Nodes that keep their source's op pass through, and users' ops become functions or custom ops."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.evaluate import definition_of
from fusewright.frontends.onnx_export.schemas import element_type, schema_of
from fusewright.frontends.onnx_export.steps import Step, Wire
from fusewright.frontends.onnx_export.writer import Spelled, Writer, dtype_of, expect, spells
from fusewright.frontends.onnx_import.composites import COMPOSITES
from fusewright.frontends.onnx_import.ops.randomness import random_tensor
from fusewright.frontends.onnx_import.structure import every_node
from fusewright.ir import Node, TensorType, Value
from fusewright.ir.attributes import attribute_key, symbols_in
from fusewright.ir.dimensions import as_symbol
from fusewright.ops.randomness import next_draw

USER_DOMAIN = "fusewright.user"


def _declared(step: Step, node: Node) -> list[Wire]:
    for wire, value in zip(wires := [*filter(None, step.outputs)], node.outputs, strict=True):
        wire.declared = value.type
    return wires


def _wires(writer: Writer, values: Sequence[Value | None]) -> list[Wire | None]:
    return [None if value is None else writer.wire(value) for value in values]


@spells(random_tensor)
def _(writer: Writer, node: Node) -> Spelled:
    source = node.attributes["source"]
    return ops.opaque(*node.operands[1:], kind=source.proto.op_type, types=[node.output.type], source=source)


@spells(next_draw)
def _(writer: Writer, node: Node) -> Spelled:
    """Nothing reads this, since ONNX's random ops keep their own state."""
    return ops.constant(0, np.uint64)


@spells(ops.opaque)
def _(writer: Writer, node: Node) -> Spelled:
    source = node.attributes["source"]
    if not isinstance(proto := getattr(source, "proto", None), onnx.NodeProto):
        raise UnsupportedError(f"{node.label} cannot be saved: ONNX has no op for {node.attributes['kind']}")
    if node.attributes["kind"] == "Identity":  # It only tells the importer's types apart.
        return node.inputs[0]
    if source.opset != writer.opset and not proto.domain:
        for inner in every_node([proto], {}):
            _expect_same_meaning(inner, source.opset, writer.opset)
    count = len(node.inputs) - len(source.captured)
    wires = _wires(writer, node.inputs)
    step = writer.step(
        proto.op_type,
        wires[:count],
        {attribute.name: attribute for attribute in proto.attribute},
        [dtype_of(value.type) for value in node.outputs],
    )
    step.domain, step.overload = proto.domain, proto.overload
    step.captured = dict(zip(source.captured, filter(None, wires[count:]), strict=True))
    results = _declared(step, node)
    # Asking for an optional output can change what an op does.
    step.outputs = [wire if name else None for wire, name in zip(results, proto.output, strict=False)]
    return results


@spells(*COMPOSITES.values())
def _(writer: Writer, node: Node) -> Spelled:
    source = node.attributes["source"]
    _expect_same_meaning(source.proto, source.opset, writer.opset)
    # An older version may lack the values that the attributes have, and Hardmax changed the meaning of its axis.
    old, new = (schema_of(source.proto.op_type, opset).since_version for opset in (source.opset, writer.opset))
    expect(new == old or (new > old and source.proto.op_type != "Hardmax"), f"{source.proto.op_type} of opset {old}")
    attributes = {item.name: item for item in source.proto.attribute}
    return writer.emit_several(source.proto.op_type, len(node.outputs), *node.inputs, **attributes)


def _expect_same_meaning(proto: onnx.NodeProto, old: int, new: int) -> None:
    """A node moves between opsets as it is if its op kept its inputs, attributes and defaults."""
    if proto.domain or not onnx.defs.has(proto.op_type, old):
        return
    before, after = (onnx.defs.get_schema(proto.op_type, old), schema_of(proto.op_type, new))
    names = [[formal.name for formal in schema.inputs[: len(proto.input)]] for schema in (before, after)]
    same = names[0] == names[1] and all(item.name in after.attributes for item in proto.attribute)
    for name in {*before.attributes} & {*after.attributes} - {item.name for item in proto.attribute}:
        same = same and before.attributes[name].default_value == after.attributes[name].default_value
    # This attribute came with a default that is not the rule before it.
    same = same and "coordinate_transformation_mode" not in {*before.attributes} ^ {*after.attributes}
    expect(same, f"{proto.op_type} as opset {old} has it")


@spells(None)
def as_function(writer: Writer, node: Node) -> Spelled:
    """A definition sees its operands' types and its attributes, so each combination has a function of its own."""
    if node.op.definition is None or writer.opset < 9:  # Functions hold no integer constants before then.
        return None
    types = tuple(value and value.type for value in node.inputs)
    readable = {as_symbol(size) for type in types if isinstance(type, TensorType) for size in type.shape}
    passed = [symbol for symbol in symbols_in((*types, *node.attributes.values())) if symbol not in readable]
    key = (node.op, types, attribute_key(node.attributes))
    if key not in writer.functions:
        inner = Writer(writer.opset)
        inner.functions, inner.body.name = writer.functions, node.op.name
        definition = definition_of(node)
        arguments = [inner.parameter(value.type, "input") for value in definition.inputs]
        for symbol in passed:
            inner.sizes.sources[symbol] = inner.value(inner.parameter(TensorType(np.int64, ()), "size"), ())
        writer.functions[key] = inner.finish(inner.write(definition, arguments), [item.type for item in node.outputs])
    inputs = _wires(writer, [*node.operands, *(writer.sizes.value(symbol.dimension) for symbol in passed)])
    dtypes = [dtype_of(value.type) for value in node.outputs]
    step = writer.step(node.op.name, inputs, {}, dtypes)
    step.domain, step.function = USER_DOMAIN, writer.functions[key]
    return [*filter(None, step.outputs)]


@spells(None)
def as_custom_op(writer: Writer, node: Node) -> Spelled:
    if node.op.definition is not None:
        return None
    attributes = {name: _attribute(node, name) for name, item in node.attributes.items() if item is not None}
    dtypes = [dtype_of(value.type) for value in node.outputs]
    step = writer.step(node.op.name, _wires(writer, node.inputs), attributes, dtypes)
    step.domain = USER_DOMAIN
    return _declared(step, node)


def _attribute(node: Node, name: str) -> onnx.AttributeProto:
    item = node.attributes[name]
    if isinstance(item, np.ndarray):
        item = onnx.numpy_helper.from_array(item)
    elif isinstance(item, np.dtype):
        item = element_type(item)
    try:
        return onnx.helper.make_attribute(name, item, attr_type=onnx.AttributeProto.INTS if item == () else None)
    except (TypeError, ValueError):
        raise UnsupportedError(f"{node.label} cannot be saved: an ONNX attribute cannot hold {name}={item!r}") from None
