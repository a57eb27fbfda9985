"""Timing a model under Fusewright and its peers."""

from __future__ import annotations

import os
import pickle
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from fusewright.errors import Error
from fusewright.evaluate import interpret
from fusewright.files import PathLike
from fusewright.frontends import READERS
from fusewright.ir import Array, Graph, TensorType, is_integer
from fusewright.ir.state import state_pairs
from fusewright.tools import engines as worker
from fusewright.tools import stages, units
from fusewright.tools.agreement import TOLERANCE, magnified_rounding, relative_error, tolerated, within_precision
from fusewright.tools.inputs import Feed, InputsUsed, inputs_for, random_first_step
from fusewright.tools.stateful import steps_for

OURS = "fusewright"
SETTLING_SECONDS = 0.1
"""Long enough for the last engine's threads to stop spinning."""
QUANTISED_TOLERANCE = 0.1
"""Engines round quantised layers differently, and a difference of one step can grow in the layers after it."""


@dataclass
class Timing:
    """One engine's figures. An engine that failed or gave wrong answers has a `problem`, and no `seconds`.

    `forgiven` explains each error that is past the tolerance and was let pass.
    """

    seconds: float | None = None
    first_result_seconds: float | None = None
    peak_bytes: int | None = None
    error: float | None = None
    problem: str | None = None
    forgiven: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Race:
    """For a model with state, each time is the mean over `steps` calls from a fresh state."""

    threads: int
    engines: dict[str, Timing]
    inputs: InputsUsed | None = None
    steps: int | None = None

    @property
    def speedup(self) -> float | None:
        """The fastest right peer's time over ours."""
        times = {name: timing.seconds for name, timing in self.engines.items() if timing.seconds}
        ours = times.pop(OURS, None)
        return min(times.values()) / ours if ours and times else None


def bench(
    path: PathLike,
    feed: Feed | None = None,
    *,
    expected: Sequence[object] | None = None,
    engines: Iterable[str] | None = None,
    dynamic: bool = False,
    rounds: int = 5,
    seconds: float = 0.3,
    steps: int = 16,
    seed: int = 0,
    rule_files: Iterable[PathLike] = (),
    **options: Unpack[stages.Options],
) -> Race:
    """Time a model file under each engine (by default all that read it), each in a process of its own.

    The engines take turns for `rounds` of `seconds`, and after each round their answers are checked against
    `expected`, or else the interpreter's. They are told the inputs' shapes unless `dynamic` is set. A model with
    state is timed over `steps` calls. `options` are compile's, with `rule_files` for `rules`.
    """
    names = _engine_names(engines, Path(path))
    if rounds < 1 or steps < 1 or not 0 <= seconds < np.inf:
        raise Error(f"cannot time {rounds} rounds of {seconds} seconds and {steps} steps")
    graph = stages.loaded(path, options)
    if has_state := bool(state_pairs(graph)):
        first = random_first_step(graph, seed) if feed is None else {name: np.asarray(feed[name]) for name in feed}
        feeds, fed_back, results = steps_for(graph, first, steps)
        used = InputsUsed.of(feeds[0], feed is None)
    else:
        arrays, used = inputs_for(graph, feed, seed)
        feeds, fed_back, results = [arrays], {}, interpret(graph, arrays) if expected is None else {}
    outputs = [name for name in graph.outputs if name not in state_pairs(graph).values()]
    wanted = dict(zip(outputs, results.values() if expected is None else expected, strict=True))
    threads, shapes = stages.thread_count(options.pop("threads", None)), options.pop("shapes", None)
    if not dynamic:
        shapes = {name: feeds[0][name].shape for name in used.types if feeds[0][name].shape == feeds[-1][name].shape}
    job = {
        "path": os.fspath(path),
        "threads": threads,
        "outputs": outputs,
        "shapes": shapes,
        "signature": options.pop("signature", None),
        "fed_back": {} if Path(path).suffix.lower() == ".tflite" else fed_back,
        "options": options,
        "rule_files": list(rule_files),
    }
    with ExitStack() as stack:
        racers = {name: _Racer(stack, (name, job, feeds, has_state)) for name in names}
        for _ in range(rounds):
            for racer in racers.values():
                racer.run_round(seconds, list(wanted.values()))
    timings = {name: _judged(racer, graph, feeds[-1], wanted, name != OURS) for name, racer in racers.items()}
    return Race(threads, timings, used, steps if has_state else None)


def _engine_names(wanted: Iterable[str] | None, path: Path) -> list[str]:
    suffix = path.suffix.lower() if path.suffix.lower() in READERS else ".onnx"
    able = [name for name, engine in worker.ENGINES.items() if suffix in engine.suffixes and find_spec(engine.package)]
    names = able if wanted is None else list(dict.fromkeys(wanted))
    for name in names:
        if (engine := worker.ENGINES.get(name)) is None:
            raise Error(f"the engine {name!r} is unknown; choose from {', '.join(able)}")
        if suffix not in engine.suffixes:
            raise Error(f"the engine {name!r} does not read {suffix} files; choose from {', '.join(able)}")
        if name not in able:
            raise Error(f"the engine {name!r} is not installed; `pip install {engine.package}` adds it")
    return names


class _Racer:
    """One engine's process, and what it has reported."""

    def __init__(self, stack: ExitStack, job: object) -> None:
        environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
        command, pipe = [sys.executable, "-P", worker.__file__], subprocess.PIPE
        stack.enter_context(suppress(BrokenPipeError))
        self.process = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment))
        stack.callback(self.process.kill)
        self.timing = Timing()
        self.medians: list[float] = []
        self.errors: list[list[float]] = []
        if reply := self._ask(job):
            self.timing.first_result_seconds, self.timing.peak_bytes = reply

    def _ask(self, message: object) -> Any:
        assert self.process.stdin and self.process.stdout
        try:
            pickle.dump(message, self.process.stdin)
            self.process.stdin.flush()
            reply = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError):
            reply = f"crashed with status {self.process.wait()}"
        if isinstance(reply, str):
            self.timing.problem = reply
        return None if self.timing.problem else reply

    def run_round(self, seconds: float, expected: Sequence[object]) -> None:
        if self.timing.problem:
            return
        time.sleep(SETTLING_SECONDS)
        if reply := self._ask(seconds):
            median, outputs = reply
            if len(outputs) != len(expected):
                self.timing.problem = f"gave {len(outputs)} outputs, not {len(expected)}"
            self.medians.append(median)
            self.errors.append(list(map(relative_error, outputs, expected)))


def _judged(racer: _Racer, graph: Graph, feed: Mapping[str, Array], wanted: Feed, is_peer: bool) -> Timing:
    """The engine's timing, with a time only if each of its errors is small or explained."""
    timing = racer.timing
    if timing.problem:
        return timing
    errors: dict[str, float] = dict(zip(wanted, np.max(racer.errors, axis=0).tolist(), strict=True))
    excess = {name: error for name, error in errors.items() if not tolerated(error, wanted[name], TOLERANCE)}
    evidence = {name: within_precision(error, wanted[name], feed.values()) for name, error in excess.items()}
    if is_peer and _is_quantised(graph):
        rounding = "the model is quantised, and engines round such layers differently"
        evidence |= {name: rounding for name, error in excess.items() if error <= QUANTISED_TOLERANCE}
    if not state_pairs(graph):
        evidence |= magnified_rounding(graph, feed, {name: excess[name] for name in excess if not evidence[name]})
    timing.error = max(errors.values())
    if wrong := [name for name in excess if not evidence[name]]:
        timing.problem = f"wrong answers in {', '.join(wrong)}"
    else:
        timing.seconds = statistics.median(racer.medians)
        timing.forgiven = [f"{name!r} is off by {units.error(excess[name])}, but {evidence[name]}" for name in excess]
    return timing


def _is_quantised(graph: Graph) -> bool:
    dtypes = {node.output.dtype for node in graph.nodes if isinstance(node.output.type, TensorType)}
    return any(is_integer(dtype) and dtype.itemsize <= 2 for dtype in dtypes)
