"""Timing each step of a model within whole runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from fusewright.ir import Graph
from fusewright.lower import Program, Step, lower
from fusewright.machine import host
from fusewright.targets.cpu.generation import generate
from fusewright.targets.cpu.native import NativeModel
from fusewright.targets.hybrid import refuse_host_nodes
from fusewright.targets.model import Signature


def profile(
    graph: Graph,
    feed: Mapping[str, object],
    threads: int | None = None,
    skip: frozenset[str] = frozenset(),
    repeats: int = 20,
) -> list[tuple[Step, float, float, int]]:
    """Each step of an optimised graph, followed by those of its bodies: its start, its seconds, and how often it ran.

    The seconds are the median, over the runs, of its total in one run. Those of a branch or a loop include its bodies.
    """
    refuse_host_nodes(graph, "a profile covers only generated code")
    machine = host()
    program = lower(graph, machine, skip)
    times = np.zeros((len(list(program.all_steps())), 2), np.int64)
    executable, weights = generate(Signature.of(graph), program, machine, times=times)
    weights.move_into(executable.weights)
    model, runs = NativeModel(executable, threads), []
    for _ in range(repeats + 1):
        times.fill(0)
        model.run(feed)
        runs.append(times.copy())
    medians = iter(np.median(runs[1:], axis=0).tolist())

    def laid_out(program: Program, start: float) -> Iterator[tuple[Step, float, float, int]]:
        for step in program.steps:
            nanoseconds, calls = next(medians)
            yield step, start, nanoseconds / 1e9, round(calls)
            for body in step.bodies.values():
                yield from laid_out(body, start)
            start += nanoseconds / 1e9

    return list(laid_out(program, 0.0))
