"""Fusewright: a neural-network graph compiler."""

import importlib
from typing import TYPE_CHECKING, Any

from fusewright.api import compile, emit_c, export, load, optimize, save
from fusewright.errors import Error
from fusewright.ir import Graph
from fusewright.targets.model import Model
from fusewright.version import __version__

if TYPE_CHECKING:
    from fusewright import ops, rewrite, tools
    from fusewright.rewrite import find
    from fusewright.rewrite.rule import need, rule
    from fusewright.rules import explain
    from fusewright.transforms.extract import extract
    from fusewright.transforms.gradients import weights, weights_as_inputs
    from fusewright.transforms.gradients.grad import grad
    from fusewright.transforms.quantize import quantize
    from fusewright.transforms.streaming import streaming

# Running a cached model needs none of these, so each is imported on its first use.
_HOMES = {
    **dict.fromkeys(["find", "need", "rule"], "rewrite"),
    **dict.fromkeys(["grad", "weights", "weights_as_inputs"], "transforms.gradients"),
    "explain": "rules",
    "extract": "transforms.extract",
    "quantize": "transforms.quantize",
    "streaming": "transforms.streaming",
}
_MODULES = ("extend", "onnxruntime", "ops", "rewrite", "tools")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_MODULES})


def _notebook_html(graph: Graph) -> str | None:
    from fusewright.tools.report import notebook_html

    return notebook_html(graph)


# Set from here, because the graph's own layer may not import the tools.
Graph._repr_html_ = _notebook_html  # type: ignore[attr-defined]
