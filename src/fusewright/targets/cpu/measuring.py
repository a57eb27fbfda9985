"""Timing a model's kernels, and the limits of the machine."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fusewright.codegen.language import INDEX, POINTER, Buffer, Expression, Variable, define, let, loop, multiply_add
from fusewright.codegen.llvm.objects import compile_module
from fusewright.machine import Machine, host, thread_count
from fusewright.runtime.linking import Linked
from fusewright.runtime.memory import allocate

CHAINS = 12
STREAMED_BYTES = 256 << 20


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

    engine = Linked([compile_module([define("measure", [POINTER, INDEX], body)], machine)], ["measure"])
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(engine.addresses["measure"])
    buffers, times = [allocate(size) for _ in range(threads)], []
    for buffer in buffers:
        buffer.fill(0)
    with ThreadPoolExecutor(threads) as executor:
        for _ in range(5):
            start = time.perf_counter()
            list(executor.map(lambda buffer: function(buffer.ctypes.data, steps), buffers))
            times.append(time.perf_counter() - start)
    return min(times)
