"""Ops that pick some elements of a tensor, and that ONNX has whole."""

from __future__ import annotations

from typing import Any

from fusewright.frontends.onnx_export.writer import Writer, spells
from fusewright.ir import Node
from fusewright.ops.sampling import grid_sample
from fusewright.ops.selection import top_k


@spells(top_k)
def _(writer: Writer, node: Node) -> Any:
    axis, count = node.attributes["axis"], node.attributes["count"]
    largest = None if node.attributes["largest"] else 0
    return writer.emit_several("TopK", 2, node.inputs[0], writer.vector([count]), axis=axis, largest=largest)


@spells(grid_sample)
def _(writer: Writer, node: Node) -> Any:
    options = {**node.attributes, "align_corners": int(node.attributes["align_corners"])}
    if writer.opset < 20:
        if node.output.rank != 4:
            return None
        options["mode"] = {"linear": "bilinear", "cubic": "bicubic"}.get(options["mode"], options["mode"])
    return writer.emit("GridSample", *node.inputs, **options)
