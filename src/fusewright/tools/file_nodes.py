"""A model's nodes as its file has them, so that the tools count and name what a user can find there."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fusewright import ops
from fusewright.frontends import READERS
from fusewright.ir import Node

if TYPE_CHECKING:
    import onnx


class FileNode(NamedTuple):
    """`name` is how graphs remember it in their `origins`. An `inlined` node belongs to a function that is called."""

    name: str
    op: str
    attributes: Mapping[str, object]
    inlined: bool = False


def file_nodes(source: object, signature: str | None = None) -> list[FileNode]:
    """Those in branches and loops too. A graph in memory has no file, and so none."""
    if isinstance(source, (str, os.PathLike)):
        source = Path(source)
        if frontend := READERS.get(source.suffix.lower()):
            reader = importlib.import_module(f"fusewright.frontends.{frontend}")
            return [FileNode(*node) for node in reader.list_nodes(source, *filter(None, [signature]))]
    import onnx

    from fusewright.frontends.onnx_import.files import parse

    if not isinstance(source, (Path, bytes, onnx.ModelProto)):
        return []
    model = parse(source)[0]
    return list(_onnx_nodes(model.graph.node, {(item.domain, item.name): item for item in model.functions}))


def _onnx_nodes(
    nodes: Iterable[onnx.NodeProto], functions: Mapping[tuple[str, str], onnx.FunctionProto], prefix: str = ""
) -> Iterator[FileNode]:
    from onnx.helper import get_attribute_value

    from fusewright.frontends.onnx_import.structure import bodies, label_of

    for node in nodes:
        name = prefix + label_of(node)
        attributes = {
            item.name: item.s.decode(errors="replace") if item.type == item.STRING else get_attribute_value(item)
            for item in node.attribute
            if item.type in (item.INT, item.INTS, item.FLOAT, item.FLOATS, item.STRING) and not item.ref_attr_name
        }
        yield FileNode(name, node.op_type, attributes, bool(prefix))
        for body in bodies(node):
            yield from _onnx_nodes(body.node, functions, prefix)
        if function := functions.get((node.domain, node.op_type)):
            yield from _onnx_nodes(function.node, functions, f"{name}/")


def op_name(node: Node) -> str:
    return node.attributes["kind"] if node.op is ops.opaque else node.op.name


def op_names(nodes: Iterable[Node], in_file: Mapping[str, FileNode]) -> list[str]:
    """The op of each file node that these stand for. A node that is in no file has its own op's name."""
    names: dict[str | Node, str] = {}
    for node in nodes:
        known = {origin: in_file[origin].op for origin in node.origins if origin in in_file}
        names.update(known.items() if known else [(node, op_name(node))])
    return list(names.values())
