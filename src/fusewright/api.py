"""The public functions: load, optimize, compile, save and emit_c."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

from fusewright.errors import Error
from fusewright.ir import Graph
from fusewright.ir.state import StateOption
from fusewright.targets.model import Model, Options
from fusewright.targets.state.model import with_sessions

if TYPE_CHECKING:
    from fusewright.targets.mcu import EmittedModel

TARGETS = ("cpu", "interpreter", "cuda")
Shapes = Mapping[str, Sequence[int | str | None]]


def load(
    source: Any,
    *,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    state: StateOption = None,
) -> Graph:
    """Read a model from a path (.onnx, .tflite, .pb), an `onnx.ModelProto` or its bytes, or a `torch.export` program.

    `shapes` fixes or names the sizes of inputs, and `outputs` picks the values to return, by name. `signature` picks
    one of the functions of a TFLite file. `state` maps each input that is state to the output that feeds it; "auto"
    pairs them by name, and False ignores a file's own pairs.
    """
    from fusewright.frontends import read
    from fusewright.frontends.state_option import apply_state_option

    if state is None:
        return read(source, shapes=shapes, outputs=outputs, signature=signature)
    return read(apply_state_option(read(source, shapes=shapes, signature=signature), state), outputs=outputs)


def optimize(graph: Graph, *, rules: Any = (), skip: Iterable[str] = (), verify: Any = False, **options: Any) -> Graph:
    """The graph after the portable rules and the given `rules`, but for those named in `skip`.

    The argument is not changed. `verify` runs the graph before and after, on sample inputs or on the given
    ones, and names the first rule that changed a result.
    """
    from fusewright.rules import optimize

    return optimize(graph, rules=rules, skip=skip, verify=verify, **options)


def save(graph: Graph, path: str | os.PathLike[str], *, opset: int | None = None) -> None:
    """Write the graph as standard ONNX, in its source's opset unless `opset` asks for another."""
    from fusewright.frontends.onnx_export import save

    save(graph, path, opset=opset)


def compile(
    source: Any,
    *,
    target: str = "cpu",
    threads: int | None = None,
    shapes: Shapes | None = None,
    signature: str | None = None,
    state: StateOption = None,
    strict: bool = False,
    optimize: bool = True,
    rules: Any = (),
    skip: Iterable[str] = (),
    precision: str = "float32",
) -> Model:
    """Optimise and compile a graph, or whatever `load` takes.

    One compile serves all the shapes that the model allows; `shapes` specialises it. `threads` defaults to the
    cores that the process may use. `strict` refuses a model of which any node would run outside generated code.
    `precision` concerns only the cuda target.
    """
    if target not in TARGETS:
        raise Error(f"there is no target {target!r}; choose from {', '.join(TARGETS)}")
    if threads is not None and (not isinstance(threads, Integral) or threads < 1):
        raise Error(f"threads must be a positive integer, not {threads!r}")
    if rules and not optimize:
        raise Error("rules cannot run with optimize=False")
    skipped = frozenset([skip] if isinstance(skip, str) else skip)
    options = Options(threads and int(threads), strict, optimize, skipped, precision)

    def build() -> Model:
        from fusewright.targets.state.planning import plan_state

        graph = load(source, shapes=shapes, signature=signature, state=state)
        graph = _optimize(graph, rules=rules, skip=skipped) if optimize else graph
        graph = plan_state(graph, in_place=target == "cpu")
        return importlib.import_module(f"fusewright.targets.{target}").build(graph, options)

    # A user's rule can depend on anything, so no key could tell when its result is stale.
    if target != "cpu" or rules:
        return with_sessions(build())
    from fusewright.machine import host, thread_count
    from fusewright.targets.cpu.cache import cached

    count = thread_count(options.threads)
    settings = host(count), count, shapes, signature, state, strict, optimize, sorted(map(str, skipped)), precision
    return with_sessions(cached(source, settings, build, count))


def emit_c(
    source: Any,
    folder: str | os.PathLike[str] | None = None,
    *,
    name: str = "model",
    cpu: str = "generic",
    shapes: Shapes | None = None,
    signature: str | None = None,
    state: StateOption = None,
    max_ram: int | None = None,
    float_io: bool = False,
    optimize: bool = True,
    rules: Any = (),
    skip: Iterable[str] = (),
) -> EmittedModel:
    """A graph, or whatever `load` takes, as C. With a `folder`, NAME.c and NAME.h are written there.

    `cpu` is "generic" or "cortex-m4". An arena past `max_ram` bytes is an error. A quantised ONNX model takes and
    gives its integers, unless `float_io` keeps the conversions at its ends.
    """
    from fusewright.frontends.selection import with_stored_sizes
    from fusewright.targets.mcu import RAM_HEAVY_RULES, emit

    if rules and not optimize:
        raise Error("rules cannot run with optimize=False")
    graph = with_stored_sizes(load(source, shapes=shapes, signature=signature, state=state))
    skipped = {*([skip] if isinstance(skip, str) else skip), *RAM_HEAVY_RULES}
    graph = _optimize(graph, rules=rules, skip=skipped) if optimize else graph
    emitted = emit(graph, name=name, cpu=cpu, max_ram=max_ram, float_io=float_io)
    if folder is not None:
        emitted.write(folder)
    return emitted


_optimize = optimize
