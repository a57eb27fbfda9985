"""Names the wires that are still needed, and writes their steps as protobuf messages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import onnx

from fusewright.frontends.onnx_export.custom_ops import USER_DOMAIN
from fusewright.frontends.onnx_export.steps import Body, Step, Wire, live
from fusewright.frontends.onnx_import.structure import bodies, every_node
from fusewright.frontends.onnx_import.tensors import type_proto
from fusewright.ir import Array

Store = Callable[[onnx.TensorProto, Array], None]


def store_inline(tensor: onnx.TensorProto, array: Array) -> None:
    tensor.MergeFrom(onnx.numpy_helper.from_array(array))


class Names:
    """Hands out names that differ from each other, as near to those wished for as it can."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken, self._tries = set(taken), Counter[str]()

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._tries[wish] += 1
            name = f"{wish}_{self._tries[wish] + 1}"
        self._taken.add(name)
        return name


class Functions:
    """The functions of one model. Those that come out alike are kept once."""

    def __init__(self, opset: int) -> None:
        self.opset, self.protos = opset, list[onnx.FunctionProto]()
        self._names = Names()
        self._known: dict[Body | bytes, str] = {}

    def name_of(self, body: Body) -> str:
        if body not in self._known:
            proto = Layout(body, {}, self).function()
            content = proto.SerializeToString()
            if content not in self._known:
                proto.name = self._known[content] = self._names.fresh(body.name)
                self.protos.append(proto)
            self._known[body] = self._known[content]
        return self._known[body]


class Layout:
    """A body and the bodies inside it. `fixed` holds the names that are not ours to choose."""

    def __init__(self, body: Body, fixed: dict[Wire, str], functions: Functions) -> None:
        self.body, self._functions = body, functions
        steps, self.constants = live(wire for wire, _ in body.outputs)
        self._steps: dict[Body, list[Step]] = {}
        for step in steps:
            self._steps.setdefault(step.body, []).append(step)
        self._named, self._values, self._nodes = dict(fixed), Names(fixed.values()), Names()

    def name(self, wire: Wire | None) -> str:
        if wire is None:
            return ""
        if wire not in self._named:
            self._named[wire] = self._values.fresh(
                wire.name or (wire.step.op_type.lower() if wire.step else "constant")
            )
        return self._named[wire]

    def fill(self, proto: onnx.GraphProto, body: Body) -> None:
        """Write a body's inputs, nodes and outputs."""
        proto.name = body.name
        for ports, typed in ((proto.input, body.inputs), (proto.output, body.outputs)):
            for wire, type in typed:
                ports.add(name=self.name(wire), type=type_proto(type))
        results = {wire for wire, _ in body.outputs}
        for step in self._steps.get(body, ()):
            self._fill_node(proto.node.add(), step)
            for wire in filter(None, step.outputs):
                if wire.declared is not None and wire not in results and (type := type_proto(wire.declared)).ByteSize():
                    proto.value_info.add(name=self.name(wire), type=type)

    def function(self) -> onnx.FunctionProto:
        proto = onnx.FunctionProto(name=self.body.name, domain=USER_DOMAIN)
        proto.input.extend(self.name(wire) for wire, _ in self.body.inputs)
        proto.output.extend(self.name(wire) for wire, _ in self.body.outputs)
        for wire in self.constants:
            node = proto.node.add(op_type="Constant", output=[self.name(wire)])
            store_inline(node.attribute.add(name="value", type=onnx.AttributeProto.TENSOR).t, wire.array)  # type: ignore[arg-type]
        for step in self._steps.get(self.body, ()):
            self._fill_node(proto.node.add(), step)
        proto.opset_import.add(domain="", version=self._functions.opset)
        for domain in sorted({node.domain for node in every_node(proto.node, {})} - {""}):
            proto.opset_import.add(domain=domain, version=1)
        return proto

    def _fill_node(self, proto: onnx.NodeProto, step: Step) -> None:
        proto.op_type = self._functions.name_of(step.function) if step.function else step.op_type
        for field, text in {"domain": step.domain, "overload": step.overload}.items():
            if text:
                setattr(proto, field, text)
        if step.name:
            proto.name = self._nodes.fresh(step.name)
        proto.input.extend(map(self.name, step.inputs))
        proto.output.extend(map(self.name, step.outputs))
        for name, item in step.attributes.items():
            if isinstance(item, Body):
                self.fill(proto.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g, item)
            else:
                given = isinstance(item, onnx.AttributeProto)
                proto.attribute.append(item if given else onnx.helper.make_attribute(name, item))
        if any(isinstance(item, onnx.AttributeProto) for item in step.attributes.values()):
            self._rename_inside(proto, {name: self.name(wire) for name, wire in step.captured.items()})

    def _rename_inside(self, proto: onnx.NodeProto, renamed: dict[str, str]) -> None:
        """The subgraphs of an opaque node follow the names that they capture, and give way to all others."""

        def rename(name: str) -> str:
            if name and name not in renamed:
                renamed[name] = self._values.fresh(name)
            return renamed.get(name, "")

        for node in every_node([proto], {}):
            if node is not proto:
                node.input[:], node.output[:] = list(map(rename, node.input)), list(map(rename, node.output))
            for graph in bodies(node):
                named: Sequence[onnx.ValueInfoProto | onnx.TensorProto] = (
                    *graph.input,
                    *graph.output,
                    *graph.value_info,
                    *graph.initializer,
                )
                for item in (*named, *(sparse.values for sparse in graph.sparse_initializer)):
                    item.name = rename(item.name)
