"""Turns nodes into ONNX steps, by the first spelling that the opset allows."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, cast

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_export.definitions import expanded
from fusewright.frontends.onnx_export.schemas import parameters_of, result_dtypes
from fusewright.frontends.onnx_export.sizes import Sizes
from fusewright.frontends.onnx_export.steps import Attribute, Body, Operand, Step, Unspellable, Wire
from fusewright.frontends.onnx_export.widening import widenings
from fusewright.frontends.onnx_import.tensors import NUMPY_TYPES
from fusewright.ir import (
    Array,
    Dimension,
    DType,
    Graph,
    Node,
    Op,
    SequenceType,
    Shape,
    TensorType,
    Type,
    Value,
    topological_order,
)
from fusewright.ir.attributes import LARGEST_COMPARED_BYTES, attribute_key

Spelled = Operand | Sequence[Operand] | None
Spelling = Callable[["Writer", Node], Spelled]
SPELLINGS: dict[Op | None, list[Spelling]] = {}


def spells(*spelled: Op | None, first: bool = False) -> Callable[[Spelling], Spelling]:
    """Decorates `spelling(writer, node)`, which returns a wire or a value for each of the node's outputs.

    It returns None or raises `Unspellable` to leave the node to the op's next spelling.
    One that is `first` goes before those that the op has so far. The spellings of None serve the ops that users define.
    """

    def register(spelling: Spelling) -> Spelling:
        for op in spelled:
            known = SPELLINGS.setdefault(op, [])
            known.insert(0 if first else len(known), spelling)
        return spelling

    return register


def expect(condition: object, lack: str) -> None:
    if not condition:
        raise Unspellable(f"there is no {lack}")


def dtype_of(type: Type) -> DType | None:
    return type.dtype if isinstance(type, TensorType) else None


class Writer:
    """Writes one body. What an enclosing writer has written is shared, and equal steps are written once."""

    def __init__(self, opset: int, outer: Writer | None = None) -> None:
        self.opset, self.body = opset, Body()
        self.sizes: Sizes = Sizes(self, outer.sizes if outer else None)
        self.notes: dict[Hashable, Any] = {}
        """For spellings that would otherwise work something out anew for each node."""
        self._wires: ChainMap[Value, Wire] = outer._wires.new_child() if outer else ChainMap()
        self._steps: ChainMap[Hashable, tuple[Wire, ...]] = outer._steps.new_child() if outer else ChainMap()
        self.functions: dict[Hashable, Body] = outer.functions if outer else {}
        self._constants: dict[Hashable, Wire] = outer._constants if outer else {}
        self._readers: dict[Value, list[Node]] = {}
        self._roots: set[Value] = set()
        self._origin = ""

    def emit(self, op_type: str, *inputs: Operand | None, **attributes: Attribute) -> Wire:
        """The output of an ONNX node. See `emit_several`."""
        return self.emit_several(op_type, 1, *inputs, **attributes)[0]

    def emit_several(
        self, op_type: str, count: int, *inputs: Operand | None, **attributes: Attribute
    ) -> tuple[Wire, ...]:
        """The outputs of an ONNX node on values, wires or arrays. Raises `Unspellable` unless the opset allows it.

        Attributes that are None are left out. One that this opset takes as an input moves there, and may then hold
        symbolic sizes.
        """
        allowed, input_names = parameters_of(op_type, self.opset)
        operands, kept = list(inputs), {}
        for name, item in attributes.items():
            if item is None:
                continue
            if name in allowed:
                expect(not self.sizes.vary(item), f"{op_type} whose {name} vary")
                kept[name] = tuple(item) if isinstance(item, list) else item
            else:
                expect(name in input_names, f"{op_type} with {name}")
                operands += [None] * (len(input_names) - len(operands))
                listed = isinstance(item, (list, tuple))
                operands[input_names.index(name)] = self.vector(cast(Shape, item)) if listed else cast(Operand, item)
        while operands and operands[-1] is None:
            operands.pop()
        wires = [None if operand is None else self.wire(operand) for operand in operands]
        dtype = NUMPY_TYPES[to] if isinstance(to := attributes.get("to"), int) else None
        dtypes = result_dtypes(op_type, self.opset, tuple(wire and wire.dtype for wire in wires), count, dtype)
        key = (op_type, count, *wires, attribute_key(kept))
        if key not in self._steps:
            self._steps[key] = tuple(filter(None, self.step(op_type, wires, kept, dtypes).outputs))
        return self._steps[key]

    def step(
        self,
        op_type: str,
        inputs: Sequence[Wire | None],
        attributes: Mapping[str, Attribute],
        dtypes: Sequence[DType | None],
    ) -> Step:
        """A new step, which is checked against no schema."""
        step = Step(op_type, inputs, attributes, self.body, self._origin)
        step.outputs = [Wire(dtype, step) for dtype in dtypes]
        return step

    def vector(self, sizes: Sequence[Dimension]) -> Wire:
        """The sizes as an int64 vector."""
        return self.sizes.vector(sizes)

    def value(self, wire: Wire, shape: Sequence[Dimension]) -> Value:
        """A value that stands for the wire, to go on from with `fusewright.ops`."""
        assert wire.dtype is not None
        value = Value(TensorType(wire.dtype, shape))
        self._wires[value] = wire
        return value

    def wire(self, item: Operand) -> Wire:
        """The wire of a value, which is written first if it is new, or of an array."""
        if isinstance(item, Wire):
            return item
        if not isinstance(item, Value):
            return self._constant(np.asarray(item))
        if item not in self._wires:
            nodes = topological_order([item], self._wires.__contains__, lambda symbol: None)
            readers: dict[Value, list[Node]] = {}
            for node in nodes:
                for value in node.operands:
                    readers.setdefault(value, []).append(node)
            self._readers.update({value: readers[value] for value in readers if value not in self._readers})
            for node in nodes:
                self._bind(node.outputs, self._spell(node))
        return self._wires[item]

    def readers(self, value: Value) -> list[Node]:
        return self._readers.get(value, [])

    def absorbable(self, value: Value | None, op: Op) -> Node | None:
        """The node of `op` that gives the value, if only one node reads it, whose spelling may then do both jobs."""
        alone = value is not None and len(self.readers(value)) == 1 and value not in self._roots
        return value.node if value is not None and alone and value.op is op else None

    def write(self, graph: Graph, arguments: Sequence[Wire]) -> list[Wire]:
        """Write the graph's nodes on these inputs, and return its outputs."""
        self._readers.update(graph.users)
        self._roots |= graph.roots
        self.sizes.sources.update({symbol: source for symbol, source in graph.sizes.items() if source})
        self._bind(graph.inputs, arguments)
        for node in graph.nodes:
            self._origin = node.origins[0] if node.origins else ""
            try:
                wires = self._spell(node)
            except Unspellable as lack:
                wires = [Wire(dtype_of(value.type), problem=f"{node.label}: {lack}") for value in node.outputs]
            self._bind(node.outputs, wires)
        self._origin = ""
        return [self._wires[value] for value in graph.outputs.values()]

    def parameter(self, type: Type, name: str = "") -> Wire:
        """A further input of the body."""
        self.body.inputs.append((Wire(dtype_of(type), name=name), type))
        return self.body.inputs[-1][0]

    def copy(self, wire: Wire, type: Type) -> Wire:
        """A new wire with the same content."""
        since = {TensorType: 0, SequenceType: 14}.get(type.__class__, 16)
        expect(self.opset >= since, "Identity for a sequence or an optional")
        step = self.step("Identity", [wire], {}, result_dtypes("Identity", self.opset, (wire.dtype,), 1, None))
        return next(filter(None, step.outputs))

    def finish(self, wires: Sequence[Wire], types: Sequence[Type]) -> Body:
        """The body with these outputs. ONNX wants a wire of its own for each, from a node of this very body."""
        taken: set[Wire] = set()
        for wire, type in zip(wires, types, strict=True):
            if wire in taken or wire.step is None or wire.step.body is not self.body:
                wire = self.copy(wire, type)
            taken.add(wire)
            self.body.outputs.append((wire, type))
        return self.body

    def _bind(self, values: Sequence[Value], wires: Sequence[Wire]) -> None:
        for value, wire in zip(values, wires, strict=True):
            self._wires[value] = wire
            if value.node is not None:
                wire.name = wire.name or value.name
            if isinstance(value.type, TensorType):
                wire.dtype = value.dtype
                if not wire.problem:
                    self.sizes.notice(value)

    def _constant(self, array: Array) -> Wire:
        key = attribute_key(array)
        if array.nbytes > LARGEST_COMPARED_BYTES:
            key = (array.dtype, array.shape, array.strides, array.ctypes.data)
        return self._constants.setdefault(key, Wire(array.dtype, array=array))

    def _spell(self, node: Node) -> list[Wire]:
        lacks = []
        for spelling, variant in _attempts(node):
            try:
                if (result := spelling(self, variant)) is None:
                    continue
                wires = [self.wire(item) for item in (result if isinstance(result, Sequence) else [result])]
                if variant is node:
                    return wires
                self._bind(variant.outputs, wires)
                pairs = zip(variant.outputs, node.outputs, strict=True)
                return [self.wire(ops.as_dtype(wide, value.dtype)) for wide, value in pairs]
            except Unspellable as lack:
                lacks.append(str(lack))
        raise Unspellable(lacks[0] if lacks else f"there is no op for {node.op.name}")


def _attempts(node: Node) -> Iterator[tuple[Spelling, Node]]:
    """The op's spellings, then the same on wider dtypes, then its definition."""
    spellings = SPELLINGS.get(node.op) or ([] if _is_built_in_composite(node.op) else SPELLINGS[None])
    for variant in chain([node], widenings(node)) if spellings else ():
        for spelling in spellings:
            yield spelling, variant
    if node.op.definition is not None:
        yield (lambda writer, node: expanded(node)), node


def _is_built_in_composite(op: Op) -> bool:
    return op.definition is not None and op.definition.__module__.startswith("fusewright.")


@spells(ops.constant_op)
def _(writer: Writer, node: Node) -> Spelled:
    """A large array that repeats itself along some axes is stored once, and stretched."""
    array = node.attributes["array"]
    core = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
    if core.size < array.size and array.nbytes > LARGEST_COMPARED_BYTES:
        return ops.broadcast_to(ops.constant(core), shape=array.shape)
    return writer.wire(array)
