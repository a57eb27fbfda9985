"""Saving graphs as standard ONNX. Every module here is imported, so that it can register spellings."""

from __future__ import annotations

import importlib
import os
import pkgutil
from pathlib import Path

import onnx

from fusewright.errors import Error
from fusewright.frontends.onnx_export import files
from fusewright.frontends.onnx_export.model import Draft
from fusewright.frontends.onnx_export.protos import store_inline
from fusewright.ir import Graph

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")


def to_proto(graph: Graph, *, opset: int | None = None) -> onnx.ModelProto:
    """The graph as an ONNX model, in `opset` or else in that of its source."""
    draft = Draft(graph, opset)
    if not files.fits_one_message(draft):
        raise Error("the model is past the 2 GB that one ONNX message holds; `save` writes it with external data")
    return draft.completed(store_inline)


def save(graph: Graph, path: str | os.PathLike[str], *, opset: int | None = None) -> None:
    """Write the graph as an ONNX file, with its weights in a second file beside it if they pass 2 GB."""
    if not isinstance(path, (str, os.PathLike)):
        raise Error(f"a model is saved to a path, not to {type(path).__name__}")
    files.write(Draft(graph, opset), Path(path))
