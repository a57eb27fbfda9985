"""How each op is imported: by a converter, by its definition as a function, or as a node that runs on the host."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx

from fusewright.errors import UnsupportedError
from fusewright.frontends.onnx_import.functions import call_local_function, expand_schema_function
from fusewright.frontends.onnx_import.host import keep_opaque, kind_of, run_on_host
from fusewright.frontends.onnx_import.node import OnnxNode, domain_of, label_of
from fusewright.frontends.onnx_import.registry import Converter, converters
from fusewright.frontends.onnx_import.schemas import has_function, schema_of
from fusewright.frontends.onnx_import.structure import Functions, bodies, every_node, function_key
from fusewright.frontends.onnx_import.tensors import type_of
from fusewright.frontends.onnx_import.whole import WHOLE, keep_whole
from fusewright.ir import OpaqueType

TAKE_ANY_TYPE = {"CastMap", "Identity", "Optional", "ZipMap"}
WITHOUT_REFERENCE = {"Gradient"}
PLACES = {"host": "host", "maps": "host", "randomness": "host", "gguf": "either", "containers": "either"}
"""Where the ops of these modules run."""
NEWEST = 2**31 - 1


def _standard_converter(domain: str, op_type: str, opset: int) -> Converter | None:
    if converter := converters().get((domain, op_type)):
        return converter
    if (schema := schema_of(domain, op_type, opset)) and op_type not in WITHOUT_REFERENCE:
        return expand_schema_function if has_function(schema) else run_on_host
    return None


def converter_for(node: OnnxNode) -> Converter:
    if node.scope.functions and function_key(node.proto) in node.scope.functions:
        return call_local_function
    converter = _standard_converter(node.domain, node.op_type, node.opset)
    if converter is None:
        return keep_opaque
    if node.op_type not in TAKE_ANY_TYPE and any(value and isinstance(value.type, OpaqueType) for value in node.inputs):
        return run_on_host if schema_of(node.domain, node.op_type, node.opset) else keep_opaque
    return keep_whole if not node.domain and node.op_type in WHOLE else converter


def check_supported(
    graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto], opsets: Mapping[str, int], functions: Functions
) -> None:
    """Refuse unknown ops, all in one error, unless they are custom ops whose results the file declares."""
    unknown, graphs = [], [graph]
    for node in every_node(nodes, functions):
        graphs.extend(bodies(node))
        domain = domain_of(node)
        if function_key(node) not in functions and not _standard_converter(
            domain, node.op_type, opsets.get(domain, NEWEST)
        ):
            unknown.append(node)
    if not unknown:
        return
    declared = (item for body in graphs for item in (*body.value_info, *body.output))
    typed = {"", *(item.name for item in declared if type_of(item.type, lambda _: 0))}
    if all(domain_of(node) and typed.issuperset(node.output) for node in unknown):
        return
    labels: dict[str, list[str]] = {}
    for node in unknown:
        labels.setdefault(kind_of(node), []).append(repr(label_of(node)))
    lines = "".join(f"\n  {kind}: node {', '.join(names)}" for kind, names in labels.items())
    raise UnsupportedError(f"the model uses ops that Fusewright does not support:{lines}")


def supported_ops() -> dict[tuple[str, str], str]:
    """For each domain and op type, where it runs: "native", "host", or "either", which depends on the model."""
    known = {*converters(), *((schema.domain, schema.name) for schema in onnx.defs.get_all_schemas())}
    chosen = {key: converter for key in sorted(known) if (converter := _standard_converter(*key, NEWEST))}
    return {key: PLACES.get(converter.__module__.rpartition(".")[2], "native") for key, converter in chosen.items()}
