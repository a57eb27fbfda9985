"""The public functions: load, optimize, compile, save, export and emit_c."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from fusewright.errors import Error
from fusewright.ir import Graph
from fusewright.ir.state import StateOption
from fusewright.runtime.forking import delaying_forks
from fusewright.targets.model import Model, Options, checked_threads
from fusewright.targets.recompiling import compile_flexibly
from fusewright.targets.stateful import with_sessions

if TYPE_CHECKING:
    from fusewright.rewrite import Explanation, Rule
    from fusewright.targets.cpu.export.exporting import ExportedModel
    from fusewright.targets.mcu import EmittedModel

TARGETS = ("cpu", "interpreter", "cuda")
Rules: TypeAlias = "Iterable[Rule] | Rule"
Shapes = Mapping[str, Sequence[int | str | None]]


@delaying_forks()
def load(
    source: object,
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


@delaying_forks()
def optimize(
    graph: Graph,
    *,
    rules: Rules = (),
    skip: Iterable[str] = (),
    verify: bool | Mapping[str, object] | None = False,
    explanation: Explanation | None = None,
) -> Graph:
    """The graph after the portable rules and the given `rules`, but for those named in `skip`.

    The argument is not changed. `verify` runs the graph before and after, on sample inputs or on the given
    ones, and names the first rule that changed a result.
    """
    from fusewright.rules import optimize

    return optimize(graph, rules=rules, skip=skip, verify=False if verify is None else verify, explanation=explanation)


def save(graph: Graph, path: str | os.PathLike[str], *, opset: int | None = None) -> None:
    """Write the graph as standard ONNX, in its source's opset unless `opset` asks for another."""
    from fusewright.frontends.onnx_export import save

    save(graph, path, opset=opset)


def compile(
    source: object,
    *,
    target: str = "cpu",
    threads: int | None = None,
    shapes: Shapes | None = None,
    signature: str | None = None,
    state: StateOption = None,
    strict: bool = False,
    optimize: bool = True,
    rules: Rules = (),
    skip: Iterable[str] = (),
    precision: str = "float32",
    cache: bool = True,
) -> Model:
    """Optimise and compile a graph, or whatever `load` takes.

    One compile serves all the shapes that the model allows; `shapes` specialises it. `threads` defaults to the
    cores that the process may use. `strict` refuses a model of which any node would run outside generated code.
    `precision` concerns only the cuda target. `cache=False` neither reads nor writes the disk cache.
    """
    if target not in TARGETS:
        raise Error(f"there is no target {target!r}; choose from {', '.join(TARGETS)}")
    options = Options(checked_threads(threads), strict, optimize, _names(skip), precision, cache)
    compiler = partial(_compile, target=target, options=options, rules=rules, signature=signature, state=state)
    return compile_flexibly(source, shapes, compiler, bool(rules))


def fill_cache(
    source: str | os.PathLike[str],
    *,
    cpu: str | None = None,
    shapes: Shapes | None = None,
    signature: str | None = None,
    state: StateOption = None,
    strict: bool = False,
    optimize: bool = True,
    rules: Rules = (),
    skip: Iterable[str] = (),
) -> None:
    """Compile into the cache, for a later `compile` with the same options on any machine that can run `cpu`'s code."""
    options = Options(None, strict, optimize, _names(skip), ahead_of_time=True, cpu=cpu)
    _compile(source, target="cpu", options=options, rules=rules, shapes=shapes, signature=signature, state=state)


@delaying_forks()
def _compile(
    source: object,
    *,
    target: str,
    options: Options,
    rules: Rules,
    shapes: Shapes | None,
    signature: str | None,
    state: StateOption,
) -> Model:
    optimised = _optimiser(options, rules)

    def make_graph() -> Graph:
        from fusewright.targets.state.planning import plan_state

        return plan_state(
            optimised(load(source, shapes=shapes, signature=signature, state=state)), in_place=target == "cpu"
        )

    if target != "cpu":
        return with_sessions(importlib.import_module(f"fusewright.targets.{target}").build(make_graph(), options))
    from fusewright.targets.cpu.compiling import compile_source

    # A user's rule can depend on anything, so only the graph that it produces can be the key.
    return with_sessions(compile_source(None if rules else source, (shapes, signature, state), make_graph, options))


def _names(skip: Iterable[str]) -> frozenset[str]:
    return frozenset([skip] if isinstance(skip, str) else skip)


def _optimiser(options: Options, rules: Rules) -> Callable[[Graph], Graph]:
    if rules and not options.optimize:
        raise Error("rules cannot run with optimize=False")
    return lambda graph: optimize(graph, rules=rules, skip=options.skip) if options.optimize else graph


@delaying_forks()
def export(
    source: object,
    folder: str | os.PathLike[str],
    platform: str | None = None,
    cpu: str | None = None,
    name: str = "model",
    *,
    threads: int | None = None,
    shapes: Shapes | None = None,
    signature: str | None = None,
    state: StateOption = None,
    strict: bool = True,
    optimize: bool = True,
    rules: Rules = (),
    skip: Iterable[str] = (),
) -> ExportedModel:
    """Write the cpu target's code as NAME.o, NAME.h and NAME.weights, for a program in C or any other language.

    `platform` is linux-x86_64, linux-arm64, macos-arm64 or windows-x86_64, and by default this machine's. `cpu` names
    the oldest processor that must run it. `threads` is what a caller gets by asking for 0. The other options are those
    of `compile`, but that an export is always `strict`.
    """
    from fusewright.targets.cpu.export.boundary import with_defaults_fixed
    from fusewright.targets.cpu.export.exporting import export_graph

    options = Options(checked_threads(threads), strict, optimize, _names(skip))
    optimised = _optimiser(options, rules)

    def make_graph() -> Graph:
        return optimised(with_defaults_fixed(load(source, shapes=shapes, signature=signature, state=state)))

    return export_graph(make_graph, Path(folder), platform, cpu, name, options)


@delaying_forks()
def emit_c(
    source: object,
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
    rules: Rules = (),
    skip: Iterable[str] = (),
) -> EmittedModel:
    """A graph, or whatever `load` takes, as C. With a `folder`, NAME.c and NAME.h are written there.

    `cpu` is "generic" or "cortex-m4". An arena past `max_ram` bytes is an error. A quantised ONNX model takes and
    gives its integers, unless `float_io` keeps the conversions at its ends.
    """
    from fusewright.frontends.selection import with_stored_sizes
    from fusewright.targets.mcu import RAM_HEAVY_RULES, emit

    optimised = _optimiser(Options(optimize=optimize, skip=_names(skip) | {*RAM_HEAVY_RULES}), rules)
    graph = optimised(with_stored_sizes(load(source, shapes=shapes, signature=signature, state=state)))
    emitted = emit(graph, name=name, cpu=cpu, max_ram=max_ram, float_io=float_io)
    if folder is not None:
        emitted.write(folder)
    return emitted
