"""The public functions: load, optimize, compile and save."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fusewright.errors import Error
from fusewright.ir import Graph
from fusewright.targets.model import Model, Options

TARGETS = ("cpu", "interpreter", "cuda")
Shapes = Mapping[str, Sequence[int | str | None]]


def load(source: Any, *, shapes: Shapes | None = None, outputs: Sequence[str] | None = None) -> Graph:
    """Read a model from a path or an `onnx.ModelProto`. `shapes` fixes inputs' sizes; `outputs` picks values by name."""
    from fusewright.frontends import read

    return read(source, shapes=shapes, outputs=outputs)


def optimize(graph: Graph, **options: Any) -> Graph:
    """The graph after the portable rules. The argument is not changed."""
    try:
        from fusewright.rules import optimize
    except ImportError:
        return graph
    return optimize(graph, **options)


def save(graph: Graph, path: Any, *, opset: int | None = None) -> None:
    """Write the graph as standard ONNX."""
    from fusewright.frontends.onnx_export import save

    save(graph, path, opset=opset)


def compile(
    source: Any,
    *,
    target: str = "cpu",
    threads: int | None = None,
    shapes: Shapes | None = None,
    strict: bool = False,
    optimize: bool = True,
    rules: Iterable[Any] = (),
    skip: Iterable[str] = (),
    precision: str = "float32",
    **extra: Any,
) -> Model:
    """Compile a graph, or whatever `load` takes."""
    if target not in TARGETS:
        raise Error(f"there is no target {target!r}; choose from {', '.join(TARGETS)}")
    graph = load(source, shapes=shapes)
    if optimize:
        graph = globals()["optimize"](graph, rules=rules, skip=skip)
    options = Options(threads, strict, optimize, frozenset(skip), precision, extra)
    return importlib.import_module(f"fusewright.targets.{target}").build(graph, options)
