"""Timing a model's kernels, and the limits of the machine."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from fusewright.codegen.language import INDEX, POINTER, Buffer, Expression, Variable, define, let, loop, multiply_add
from fusewright.codegen.llvm.objects import compile_module
from fusewright.ir import Graph
from fusewright.lower import Step, lower
from fusewright.machine import Machine, host, thread_count
from fusewright.targets.cpu.driver import TIMES_REGION
from fusewright.targets.cpu.engine import Engine
from fusewright.targets.cpu.executable import generate
from fusewright.targets.cpu.interface import SCRATCH_REGIONS
from fusewright.targets.cpu.memory import allocate
from fusewright.targets.cpu.native import NativeModel
from fusewright.targets.hybrid import refuse_host_nodes

CHAINS = 12
STREAMED_BYTES = 256 << 20


def profile(
    graph: Graph,
    feed: Mapping[str, Any],
    threads: int | None = None,
    skip: frozenset[str] = frozenset(),
    repeats: int = 20,
) -> list[tuple[Step, float, float]]:
    """Each step of an optimised graph, with its start and its median duration in seconds within whole runs."""
    refuse_host_nodes(graph, "a profile covers only generated code")
    machine = host(threads)
    program = lower(graph, machine, skip)
    model, runs = NativeModel(generate(graph, program, machine, timed=True), thread_count(threads)), []
    for _ in range(repeats + 1):
        model.run(feed)
        clock = (
            model.workspaces[0].regions[SCRATCH_REGIONS + TIMES_REGION][: 16 * len(program.steps) + 16].view(np.int64)
        )
        runs.append(np.diff(clock[0::2] * 10**9 + clock[1::2]) / 1e9)
    durations = np.median(runs[1:], axis=0)
    return list(zip(program.steps, (np.cumsum(durations) - durations).tolist(), durations.tolist(), strict=True))


def peaks(threads: int | None = None) -> tuple[float, float]:
    """The float32 operations and the bytes from memory that these threads manage in a second."""
    machine, threads, steps = host(), thread_count(threads), 5_000_000
    arithmetic = _shortest_time(
        machine, threads, lambda total, data, step: multiply_add(total, total, total), 4096, steps
    )
    size = STREAMED_BYTES // threads
    reading = _shortest_time(
        machine,
        threads,
        lambda total, data, step: total + data.load(step * machine.lanes, machine.lanes),
        size,
        size // (CHAINS * machine.vector_bytes),
    )
    return 2 * machine.lanes * CHAINS * steps * threads / arithmetic, STREAMED_BYTES / reading


def _shortest_time(machine: Machine, threads: int, advance: Callable[..., Expression], size: int, steps: int) -> float:
    def body(address: Expression, count: Expression) -> None:
        data = Buffer(address, np.dtype(np.float32))
        totals = [Variable(data.load(chain * machine.lanes, machine.lanes)) for chain in range(CHAINS)]
        for step in loop(let(count)):
            for chain, total in enumerate(totals):
                total.value = advance(total.value, data, step * CHAINS + chain)
        for chain, total in enumerate(totals):
            data.store(chain * machine.lanes, total.value)

    engine = Engine(machine, [compile_module([define("measure", [POINTER, INDEX], body)], machine)])
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(engine.address("measure"))
    buffers, times = [allocate(size) for _ in range(threads)], []
    for buffer in buffers:
        buffer.fill(0)
    with ThreadPoolExecutor(threads) as executor:
        for _ in range(5):
            start = time.perf_counter()
            list(executor.map(lambda buffer: function(buffer.ctypes.data, steps), buffers))
            times.append(time.perf_counter() - start)
    return min(times)
