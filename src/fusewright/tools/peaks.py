"""What this machine can do at best: its arithmetic, and the speed of each level of its memory."""

from __future__ import annotations

import ctypes
import functools
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from fusewright.codegen.language import INDEX, POINTER, Buffer, Expression, Variable, define, let, loop, multiply_add
from fusewright.codegen.llvm.objects import compile_module
from fusewright.ir import Dimension
from fusewright.machine import host
from fusewright.runtime.linking import Linked
from fusewright.runtime.memory import allocate
from fusewright.tools.stages import thread_count

CHAINS = 12
"""Independent sums, enough to hide the latency of each."""
STREAMED_BYTES = 256 << 20
VECTORS_A_TRY = 10**7
BYTE_DOT_PRODUCTS = ("avx512vnni", "avxvnni", "dotprod")


@dataclass(frozen=True)
class Level:
    """A cache, or the main memory. `bytes` is what it holds for all threads together."""

    name: str
    bytes: float
    bytes_per_second: float


@dataclass(frozen=True)
class Peaks:
    """`operations_per_second` is for float32. Products of bytes go `byte_speedup` times as fast, by their width."""

    operations_per_second: float
    byte_speedup: int
    levels: list[Level]

    def level_of(self, size: float) -> Level:
        return next(level for level in self.levels if size <= level.bytes)

    def seconds_to_read(self, size: float) -> float:
        """For data that is read again and again, with as much of it in each cache as that can hold."""
        seconds = held = 0.0
        for level in self.levels:
            part = max(min(size, level.bytes) - held, 0)
            seconds, held = seconds + part / level.bytes_per_second, held + part
        return seconds


@functools.cache
def measure_peaks(threads: int | None = None) -> Peaks:
    machine, count = host(), thread_count(threads)
    arithmetic = _timer(count, lambda total, data, place: multiply_add(total, total, total))
    reading = _timer(count, lambda total, data, place: total + data.load(place * machine.lanes, machine.lanes))

    def speed(size: int) -> float:
        return reading(size // count) * machine.vector_bytes

    first, second = machine.level1_bytes * count, machine.level2_bytes * count
    third, third_speed, memory_speed = 4 * second, speed(4 * second), speed(STREAMED_BYTES)
    # Other cores and other machines share the last cache, so its useful size is found by trying.
    while 4 * third < STREAMED_BYTES and speed(2 * third) > (third_speed + memory_speed) / 2:
        third *= 2
    levels = [
        Level("L1", first, speed(first // 2)),
        Level("L2", second, speed(second // 2)),
        Level("L3", 2 * third, third_speed),
        Level("memory", math.inf, memory_speed),
    ]
    return Peaks(2 * machine.lanes * arithmetic(4096), 4 if any(map(machine.has, BYTE_DOT_PRODUCTS)) else 2, levels)


def _timer(threads: int, advance: Callable[[Expression, Buffer, Dimension], Expression]) -> Callable[[int], float]:
    """A function from the bytes that each thread loops over to the calls of `advance` that all make in a second."""
    machine = host()

    def body(address: Expression, passes: Expression, steps: Expression) -> None:
        data = Buffer(address, np.dtype(np.float32))
        totals = [Variable(data.load(chain * machine.lanes, machine.lanes)) for chain in range(CHAINS)]
        for _ in loop(let(passes)):
            for step in loop(let(steps)):
                for chain, total in enumerate(totals):
                    total.value = advance(total.value, data, step * CHAINS + chain)
        for chain, total in enumerate(totals):
            data.store(chain * machine.lanes, total.value)

    code = Linked([compile_module([define("measure", [POINTER, INDEX, INDEX], body)], machine)], ["measure"])

    def rate(size: int) -> float:
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(code.addresses["measure"])
        steps = size // (CHAINS * machine.vector_bytes)
        passes = max(VECTORS_A_TRY // (steps * CHAINS), 1)
        buffers, times = [allocate(size) for _ in range(threads)], []
        for buffer in buffers:
            buffer.fill(0)
        with ThreadPoolExecutor(threads) as executor:
            for _ in range(4):
                start = time.perf_counter()
                list(executor.map(lambda buffer: function(buffer.ctypes.data, passes, steps), buffers))
                times.append(time.perf_counter() - start)
        return threads * passes * steps * CHAINS / min(times)

    return rate
