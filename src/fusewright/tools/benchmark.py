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
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from fusewright import api
from fusewright.errors import Error
from fusewright.evaluate import interpret, prepare_inputs
from fusewright.evaluate.samples import sample_inputs
from fusewright.ir import Graph
from fusewright.tools import engines as worker
from fusewright.tools.agreement import TOLERANCE, allowance, explained_by_rounding, relative_error
from fusewright.tools.files import PathLike

OURS = "fusewright"
SETTLING_SECONDS = 0.1
"""Long enough for the last engine's threads to stop spinning."""


@dataclass
class Timing:
    """One engine's figures. An engine that failed or gave wrong answers has a `problem`, and no `seconds`."""

    seconds: float | None = None
    first_result_seconds: float | None = None
    peak_bytes: int | None = None
    error: float | None = None
    problem: str | None = None


@dataclass(frozen=True)
class Race:
    threads: int
    engines: dict[str, Timing]

    @property
    def speedup(self) -> float | None:
        """The fastest right peer's time over ours."""
        times = {name: timing.seconds for name, timing in self.engines.items() if timing.seconds}
        ours = times.pop(OURS, None)
        return min(times.values()) / ours if ours and times else None


def bench(
    path: PathLike,
    feed: Mapping[str, Any] | None = None,
    *,
    expected: Sequence[Any] | None = None,
    engines: Iterable[str] | None = None,
    threads: int | None = None,
    shapes: api.Shapes | None = None,
    dynamic: bool = False,
    rounds: int = 5,
    seconds: float = 0.3,
    **options: Any,
) -> Race:
    """Time a model file under each engine (by default all that are installed), each in a process of its own.

    The engines take turns for `rounds` of `seconds`, and after each round their answers are checked against
    `expected`, or else the interpreter's. They are told the inputs' shapes unless `dynamic` is set.
    `options` are compile's, with `rule_files` for `rules`.
    """
    names = _engine_names(engines)
    if rounds < 1 or not 0 <= seconds < np.inf:
        raise Error(f"cannot time {rounds} rounds of {seconds} seconds")
    graph = api.load(path, shapes=shapes)
    given = sample_inputs(graph) if feed is None else feed
    checked = zip(graph.inputs, prepare_inputs(graph, given)[0], strict=True)
    feed = {value.name: array for value, array in checked if value.name in given}
    expected = list(interpret(graph, feed).values()) if expected is None else expected
    if not dynamic:
        shapes = {name: array.shape for name, array in feed.items() if isinstance(array, np.ndarray)}
    threads = threads or (len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)
    job = {"path": os.fspath(path), "shapes": shapes, "threads": threads, **options}
    with ExitStack() as stack:
        racers = {name: _Racer(stack, name, feed, job) for name in names}
        for _ in range(rounds):
            for racer in racers.values():
                racer.run_round(seconds, expected)
    return Race(threads, {name: racer.result(graph, feed, expected) for name, racer in racers.items()})


def _engine_names(wanted: Iterable[str] | None) -> list[str]:
    installed = [name for name in worker.ENGINES if find_spec(name)]
    names = installed if wanted is None else list(dict.fromkeys(wanted))
    for name in names:
        if name not in installed:
            reason = "is not installed" if name in worker.ENGINES else "is unknown"
            raise Error(f"the engine {name!r} {reason}; choose from {', '.join(installed)}")
    return names


class _Racer:
    """One engine's process, and what it has reported."""

    def __init__(self, stack: ExitStack, name: str, feed: Mapping[str, Any], job: Mapping[str, Any]) -> None:
        environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
        command, pipe = [sys.executable, "-P", worker.__file__], subprocess.PIPE
        stack.enter_context(suppress(BrokenPipeError))
        self.process: Any = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment))
        stack.callback(self.process.kill)
        self.timing = Timing()
        self.medians: list[float] = []
        self.errors: list[list[float]] = []
        if reply := self._ask((name, feed, job)):
            self.timing.first_result_seconds, self.timing.peak_bytes = reply

    def _ask(self, message: Any) -> Any:
        try:
            pickle.dump(message, self.process.stdin)
            self.process.stdin.flush()
            reply = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError):
            reply = f"crashed with status {self.process.wait()}"
        if isinstance(reply, str):
            self.timing.problem = reply
        return None if self.timing.problem else reply

    def run_round(self, seconds: float, expected: Sequence[Any]) -> None:
        if self.timing.problem:
            return
        time.sleep(SETTLING_SECONDS)
        if reply := self._ask(seconds):
            median, outputs = reply
            if len(outputs) != len(expected):
                self.timing.problem = f"gave {len(outputs)} outputs, not {len(expected)}"
            self.medians.append(median)
            self.errors.append(list(map(relative_error, outputs, expected)))

    def result(self, graph: Graph, feed: Mapping[str, Any], expected: Sequence[Any]) -> Timing:
        if not self.timing.problem:
            worst = np.max(self.errors, axis=0).tolist()
            rows = zip(graph.outputs, worst, expected, strict=True)
            excess = {name: error for name, error, want in rows if error > allowance(want, feed.values(), TOLERANCE)}
            self.timing.error = max(worst)
            if explained_by_rounding(graph, feed, excess):
                self.timing.seconds = statistics.median(self.medians)
            else:
                self.timing.problem = f"wrong answers in {', '.join(excess)}"
        return self.timing
