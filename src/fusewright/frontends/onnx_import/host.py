"""Nodes that stay as ONNX has them: those that run on the host, and custom ops that cannot run at all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import onnx

from fusewright import ops
from fusewright.errors import GraphError, InputError
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.schemas import schema_of
from fusewright.frontends.onnx_import.structure import bodies, captured_names, domain_of, every_node
from fusewright.frontends.onnx_import.tensors import SizeReader, type_of, type_proto
from fusewright.ir import STRING, Dimension, OpaqueType, Polynomial, TensorType, Type, Value
from fusewright.ops.control import HostFunction

if TYPE_CHECKING:
    from onnx.reference import ReferenceEvaluator


@dataclass(frozen=True, eq=False)
class Source:
    """An opaque node's `source`. Its inputs are those of `proto`, then the values that subgraphs know as `captured`."""

    proto: onnx.NodeProto = field(repr=False)
    opset: int
    captured: tuple[str, ...] = ()


def kind_of(proto: onnx.NodeProto) -> str:
    return f"{proto.domain}.{proto.op_type}" if domain_of(proto) else proto.op_type


@dataclass(frozen=True, eq=False, repr=False)
class Reference:
    """Runs one node by ONNX's reference implementation."""

    source: Source
    opsets: dict[str, int]
    functions: tuple[onnx.FunctionProto, ...]

    @np.errstate(all="ignore")
    def __call__(self, *inputs: object) -> list[object]:
        proto = self.source.proto
        feed = dict(zip((*proto.input, *self.source.captured), inputs, strict=True))
        try:
            results = iter(self._evaluator.run(None, {name: item for name, item in feed.items() if name}))
        except Exception as problem:  # The reference reports bad data with exceptions of every kind.
            raise InputError(f"{kind_of(proto)} failed: {problem.__cause__ or problem}") from problem
        return [_with_python_strings(next(results)) if name else False for name in proto.output]

    @cached_property
    def _evaluator(self) -> ReferenceEvaluator:
        from onnx.reference import ReferenceEvaluator

        proto = self.source.proto
        inputs, outputs = (
            [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name]
            for names in ((*proto.input, *self.source.captured), proto.output)
        )
        graph = onnx.helper.make_graph([proto], "host", inputs, outputs)
        imports = [onnx.helper.make_opsetid(*item) for item in self.opsets.items()]
        return ReferenceEvaluator(onnx.helper.make_model(graph, opset_imports=imports, functions=self.functions))

    def __reduce__(self) -> tuple[object, ...]:
        return Reference, (self.source, self.opsets, self.functions)

    def __repr__(self) -> str:
        return "onnx.reference"


def _with_python_strings(result: object) -> object:
    return result.astype(STRING) if isinstance(result, np.ndarray) and result.dtype.kind == "U" else result


def run_on_host(
    node: OnnxNode, *inputs: Value | None, types: Sequence[Type] | None = None, run: HostFunction | None = None
) -> tuple[Value, ...]:
    """The node as an opaque one. By default ONNX's inference gives the `types`, and its reference does the `run`."""
    source = source_of(node)
    if run is None:
        node.ignore(*node.attributes)  # The reference gets them all.
        functions = tuple(node.scope.functions.values()) if any(bodies(node.proto)) else ()
        run = Reference(source, dict(node.scope.opsets), functions)
    # Only the rank that the file declares is believed: LightGBM's files declare one label whatever the batch.
    return _opaque(node, source, types or _result_types(node, _inferred(node), lambda size: ops.decided_size()), run)


def keep_opaque(node: OnnxNode, *inputs: Value | None) -> tuple[Value, ...]:
    """An op that we do not know, which can be shown and saved but not run."""
    node.ignore(*node.attributes)
    return _opaque(node, source_of(node), _result_types(node, {}, _stated_size), None)


def host_node(
    op_type: str, opset: int, inputs: Sequence[Value], type: Type, run: HostFunction, **attributes: int
) -> Value:
    """An opaque node of one result that stands for no node of the file."""
    names = [f"input_{position}" for position in range(len(inputs))]
    listed = [onnx.helper.make_attribute(*item) for item in attributes.items()]
    source = Source(onnx.NodeProto(op_type=op_type, input=names, output=["output"], attribute=listed), opset)
    return ops.opaque(*inputs, kind=op_type, types=[type], run=run, source=source)[0]


def source_of(node: OnnxNode) -> Source:
    """A copy of the node that needs nothing else from its file."""
    proto = onnx.NodeProto()
    proto.CopyFrom(node.proto)
    for inner in every_node([proto], {}):
        tensors = [tensor for item in inner.attribute for tensor in (item.t, *item.tensors, *item.g.initializer)]
        for tensor in tensors:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.CopyFrom(onnx.numpy_helper.from_array(node.scope.tensors.array(tensor), tensor.name))
    return Source(proto, node.opset, tuple(captured_names(proto)))


def _opaque(node: OnnxNode, source: Source, types: Sequence[Type], run: HostFunction | None) -> tuple[Value, ...]:
    captured = [node.scope.values[name] for name in source.captured]
    return ops.opaque(*node.inputs, *captured, kind=kind_of(node.proto), types=types, run=run, source=source)


def _inferred(node: OnnxNode) -> dict[str, onnx.TypeProto]:
    schema = schema_of(node.domain, node.op_type, node.opset)
    inputs = {name: value for name, value in zip(node.proto.input, node.inputs, strict=True) if value}
    types = {name: type_proto(value.type, named=True) for name, value in inputs.items()}
    if schema is None or any(bodies(node.proto)) or not all(type.ByteSize() for type in types.values()):
        return {}
    known = {name: node.known(value) for name, value in inputs.items() if isinstance(value.type, TensorType)}
    data = {
        name: onnx.numpy_helper.from_array(array)
        for name, array in known.items()
        if array is not None and array.size <= 64
    }
    try:
        return onnx.shape_inference.infer_node_outputs(schema, node.proto, types, data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as problem:
        raise GraphError(str(problem)) from None


def _stated_size(size: onnx.TensorShapeProto.Dimension) -> Dimension:
    return size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else ops.decided_size()


def _result_types(node: OnnxNode, inferred: dict[str, onnx.TypeProto], declared_size: SizeReader) -> list[Type]:
    """What inference says, or else the file. A tensor of unknown rank is opaque, and its readers stay on the host."""
    tensors = [value for value in node.inputs if value and isinstance(value.type, TensorType)]
    named = {str(size): size for value in tensors for size in value.shape if isinstance(size, Polynomial)}

    def inferred_size(size: onnx.TensorShapeProto.Dimension) -> Dimension:
        return named.get(size.dim_param) or _stated_size(size)

    def result_type(name: str) -> Type:
        if not name:
            return TensorType(np.bool_, ())
        found, stated = (table.get(name, onnx.TypeProto()) for table in (inferred, node.scope.declared))
        known = type_of(found, inferred_size) or type_of(stated, declared_size)
        return known or OpaqueType((found if found.ByteSize() else stated).SerializeToString() or None)

    return [result_type(name) for name in node.proto.output]
