"""How each op is imported: by a converter, by its definition as a function, or as a node that runs on the host."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx

from fusewright.errors import UnsupportedError
from fusewright.frontends.onnx_import.composites import convert_to_composite, is_composite
from fusewright.frontends.onnx_import.functions import call_local_function, expand_schema_function
from fusewright.frontends.onnx_import.host import keep_opaque, kind_of, run_on_host
from fusewright.frontends.onnx_import.node import Converter, OnnxNode
from fusewright.frontends.onnx_import.registry import Placement, Registration, converters
from fusewright.frontends.onnx_import.schemas import has_function, schema_of
from fusewright.frontends.onnx_import.structure import Functions, bodies, domain_of, every_node, function_key, label_of
from fusewright.frontends.onnx_import.tensors import type_of
from fusewright.ir import OpaqueType

TAKE_ANY_TYPE = {"CastMap", "Identity", "Optional", "ZipMap"}
WITHOUT_REFERENCE = {"Gradient"}
DEVICE_DOMAINS = {"com.microsoft.nchwc", "com.ms.internal.nhwc"}
NEWEST = 2**31 - 1


def _registration(domain: str, op_type: str, opset: int) -> Registration | None:
    if registered := converters().get((domain, op_type)):
        return registered
    if (schema := schema_of(domain, op_type, opset)) and op_type not in WITHOUT_REFERENCE:
        return (
            Registration(expand_schema_function, "native")
            if has_function(schema)
            else Registration(run_on_host, "host")
        )
    return None


def converter_for(node: OnnxNode) -> Converter:
    if node.scope.functions and function_key(node.proto) in node.scope.functions:
        return call_local_function
    if (registered := _registration(node.domain, node.op_type, node.opset)) is None:
        return keep_opaque
    if node.op_type not in TAKE_ANY_TYPE and any(value and isinstance(value.type, OpaqueType) for value in node.inputs):
        return run_on_host if schema_of(node.domain, node.op_type, node.opset) else keep_opaque
    return convert_to_composite if is_composite(node) else registered.convert


def check_supported(
    graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto], opsets: Mapping[str, int], functions: Functions
) -> None:
    """Refuse unknown ops, all in one error, unless they are custom ops whose results the file declares."""
    unknown, graphs = [], [graph]
    for node in every_node(nodes, functions):
        graphs.extend(bodies(node))
        domain = domain_of(node)
        if function_key(node) not in functions and not _registration(domain, node.op_type, opsets.get(domain, NEWEST)):
            unknown.append(node)
    if not unknown:
        return
    if any(node.domain in DEVICE_DOMAINS for node in unknown):
        raise UnsupportedError(
            "ONNX Runtime has optimised this model for one processor, with ops of "
            f"{' and '.join(sorted({node.domain for node in unknown} & DEVICE_DOMAINS))}; use the original model"
        )
    declared = (item for body in graphs for item in (*body.value_info, *body.output))
    typed = {"", *(item.name for item in declared if type_of(item.type, lambda _: 0))}
    if all(domain_of(node) and typed.issuperset(node.output) for node in unknown):
        return
    labels: dict[str, list[str]] = {}
    for node in unknown:
        labels.setdefault(kind_of(node), []).append(repr(label_of(node)))
    lines = "".join(f"\n  {kind}: node {', '.join(names)}" for kind, names in labels.items())
    raise UnsupportedError(f"the model uses ops that Fusewright does not support:{lines}")


def supported_ops() -> dict[tuple[str, str], Placement]:
    """For each domain and op type, where it runs: "native", "host", or "either", which depends on the model."""
    known = {*converters(), *((schema.domain, schema.name) for schema in onnx.defs.get_all_schemas())}
    return {key: registered.runs for key in sorted(known) if (registered := _registration(*key, NEWEST))}
