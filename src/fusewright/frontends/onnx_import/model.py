"""An ONNX model as a graph."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from fusewright import ops
from fusewright.errors import Error, GraphError
from fusewright.frontends.onnx_blocks import with_activations_rounded
from fusewright.frontends.onnx_import.conversion import convert_nodes
from fusewright.frontends.onnx_import.files import parse
from fusewright.frontends.onnx_import.scope import Scope
from fusewright.frontends.onnx_import.structure import check_limits, conditional_inputs, domain_of, needed_nodes
from fusewright.frontends.onnx_import.support import check_supported
from fusewright.frontends.onnx_import.tensors import dtype_of, rankless, type_of
from fusewright.frontends.onnx_state import listed_state
from fusewright.frontends.ranks import UnknownRankError
from fusewright.frontends.selection import Shapes, check_outputs, select, sizes_fixed_by, without_unused_inputs
from fusewright.ir import Array, Dimension, Graph, OpaqueType, TensorType, Type, Value, symbol, unknown
from fusewright.ir.attributes import substitute_in
from fusewright.ir.state import state_pairs, with_state

COPIED_FIELDS = ("ir_version", "producer_name", "producer_version", "domain", "model_version", "doc_string")
MEANINGLESS_NAMES = ("", "?", "-1", "*", "None")


def read_model(
    source: object,
    *,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    keep_unknown: bool = False,
    name_sizes: bool = True,
) -> Graph:
    """Without `name_sizes`, the inputs' axes are unrelated even where the file gives them one name."""
    model, tensors = parse(source)
    graph = model.graph
    opsets = {domain_of(item): item.version for item in model.opset_import}
    if not opsets and model.ir_version >= 3:
        raise Error("the model names no opset, so the file is truncated or incomplete")
    functions = {(domain_of(item), item.name, item.overload): item for item in model.functions}
    check_limits(graph, functions)
    scope = Scope(opsets, functions, tensors)
    scope.enter(graph)
    inputs, defaults = _inputs(model, scope, shapes or {}, name_sizes)
    scope.values.update((value.name, value) for value in inputs)
    if outputs is not None:
        check_outputs(outputs, {*scope.values, *(name for node in graph.node for name in node.output)} - {""})
    if not (wanted := list(outputs or (item.name for item in graph.output))):
        raise GraphError("the model has no outputs")
    listed = listed_state({entry.key: entry.value for entry in model.metadata_props})
    pairs = listed.get("state", {})
    wanted += [item.name for item in graph.output if item.name in pairs.values() and item.name not in wanted]
    nodes = needed_nodes(graph.node, wanted, scope.values)
    if not keep_unknown:
        check_supported(graph, nodes, opsets, functions)
    metadata = {**_metadata(model), "opsets": opsets}
    _check_ranks(graph, inputs, defaults, {**metadata, "external_files": tuple(tensors.external_files)})
    convert_nodes(scope, nodes, wanted)
    results = {name: scope.values[name] for name in wanted}
    metadata["external_files"] = tuple(tensors.external_files)
    metadata["conditional_inputs"] = conditional_inputs(nodes, dict.fromkeys(value.name for value in inputs), wanted)
    built = Graph(
        inputs,
        results,
        name=graph.name or "graph",
        defaults=defaults,
        metadata={"onnx": metadata, **listed},
        requirements=scope.requirements,
    )
    built = with_activations_rounded(built, {entry.key: entry.value for entry in model.metadata_props})
    if pairs:
        return select(with_state(built, state_pairs(built)), None, outputs)
    return built if outputs is None else without_unused_inputs(built)


def _check_ranks(
    graph: onnx.GraphProto, inputs: Sequence[Value], defaults: dict[str, Array], metadata: dict[str, object]
) -> None:
    tensors = {port.name for port in graph.input if port.type.HasField("tensor_type")}
    if not (names := tuple(x.name for x in inputs if x.name in tensors and isinstance(x.type, OpaqueType))):
        return
    types = [
        type_of(port.type, lambda _: unknown()) or OpaqueType(port.type.SerializeToString()) for port in graph.output
    ]
    outputs = dict(zip((port.name for port in graph.output), ops.opaque(kind="Unconverted", types=types), strict=True))
    problem = UnknownRankError(f"the input {names[0]!r} has no rank; give it one with shapes=, using None for any size")
    problem.names, problem.interface = names, Graph(inputs, outputs, defaults=defaults, metadata={"onnx": metadata})
    raise problem


def _inputs(
    model: onnx.ModelProto, scope: Scope, shapes: Shapes, name_sizes: bool
) -> tuple[list[Value], dict[str, Array]]:
    """The required inputs, then those that an initializer gives a default, and these defaults."""
    # Before IR version 4, every initializer had to be listed as an input.
    ports = [port for port in model.graph.input if model.ir_version >= 4 or port.name not in scope.values]
    stored = {port.name: scope.values[port.name].constant for port in ports if port.name in scope.values}
    defaults = {name: array for name, array in stored.items() if array is not None}
    ports.sort(key=lambda port: port.name in defaults)
    types = {port.name: _input_type(port, defaults.get(port.name), shapes, name_sizes) for port in ports}
    if len(types) < len(ports):
        raise GraphError("the graph's inputs need distinct names")
    sizes = sizes_fixed_by(shapes, {name: type.shape for name, type in types.items() if isinstance(type, TensorType)})
    return [Value(substitute_in(type, sizes), name) for name, type in types.items()], defaults


def _input_type(port: onnx.ValueInfoProto, default: Array | None, shapes: Shapes, name_sizes: bool) -> Type:
    def size_of(size: onnx.TensorShapeProto.Dimension) -> Dimension:
        declared = _declared(size)
        return declared if isinstance(declared, int) else symbol(declared) if declared and name_sizes else unknown()

    type = type_of(port.type, size_of)
    if default is not None:
        stored = TensorType(default.dtype, default.shape)
        if type is not None and not _covers(type, stored):
            raise GraphError(f"the input {port.name!r} is {type}, but its initializer is {stored}")
        return type or stored
    if type is not None:
        return type
    if not port.type.tensor_type.elem_type:
        raise GraphError(f"the input {port.name!r} has no type")
    if port.name not in shapes:
        return rankless(dtype_of(port.type.tensor_type.elem_type))
    return TensorType(dtype_of(port.type.tensor_type.elem_type), [None for _ in shapes[port.name]])


def _covers(declared: Type, stored: TensorType) -> bool:
    if not isinstance(declared, TensorType) or (declared.dtype, len(declared.shape)) != (
        stored.dtype,
        len(stored.shape),
    ):
        return False
    return all(a == b or not isinstance(a, int) for a, b in zip(declared.shape, stored.shape, strict=True))


def _declared(size: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if size.HasField("dim_value"):
        return size.dim_value if size.dim_value >= 0 else None
    return None if size.dim_param in MEANINGLESS_NAMES else str(size.dim_param)


def _metadata(model: onnx.ModelProto) -> dict[str, object]:
    return {
        **{field: getattr(model, field) for field in COPIED_FIELDS},
        "graph_name": model.graph.name,
        "graph_doc_string": model.graph.doc_string,
        "input_order": tuple(port.name for port in model.graph.input),
        "metadata_props": {entry.key: entry.value for entry in model.metadata_props},
        "declared_shapes": {
            port.name: tuple(
                _declared(size) if size.HasField("dim_value") else size.dim_param or None for size in sizes.dim
            )
            for port in (*model.graph.output, *model.graph.input)
            if port.type.tensor_type.HasField("shape") and (sizes := port.type.tensor_type.shape)
        },
        # Copies, since a part of a message keeps the whole of it in memory.
        "functions": tuple(onnx.FunctionProto.FromString(item.SerializeToString()) for item in model.functions),
    }
