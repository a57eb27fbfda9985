"""Runs graphs as code for several kinds of processor, and compares them with the interpreter.

LLVM splits vectors that the host lacks, so every tile and tail of every kind runs on any host.
"""

from dataclasses import replace

import numpy as np
from support import assert_close, normal

import fusewright as fw
from fusewright.codegen.checked import checking
from fusewright.lower import lower
from fusewright.lower.generation import function_of
from fusewright.machine import host
from fusewright.targets.cpu import compile_for

MACHINES = {
    "host": host(),
    "avx2": replace(host(), vector_bytes=32, registers=16, level2_bytes=512 << 10),
    "avx512": replace(host(), vector_bytes=64, registers=32, level2_bytes=64 << 10),
    "neon": replace(host(), vector_bytes=16, registers=32, level2_bytes=16 << 10),
}
THREADS = {"host": 2, "avx2": 2, "avx512": 5, "neon": 1}


def check(function, *arrays, machine="avx2", symbolic=(), tolerance=1e-5, skip=()):
    """Builds `function` on inputs like `arrays` (or shapes), whose `symbolic` axes are named, and checks it."""
    arrays = [normal(*item, seed=seed) if isinstance(item, tuple) else item for seed, item in enumerate(arrays)]
    inputs = [
        fw.ops.input(
            f"x{number}", [f"n{size}" if axis in symbolic else size for axis, size in enumerate(item.shape)], item.dtype
        )
        for number, item in enumerate(arrays)
    ]
    graph, feed = (
        fw.Graph(inputs, function(*inputs)),
        {value.name: item for value, item in zip(inputs, arrays, strict=True)},
    )
    expected = fw.compile(graph, target="interpreter", optimize=False).run(feed)
    with checking():
        results = compile_for(MACHINES[machine], graph, frozenset(skip), THREADS[machine]).run(feed)
    for name, result in results.items():
        assert_close(result, expected[name], tolerance)
    return list(results.values())


def integers(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def kinds(graph, machine="avx2"):
    """The kinds of the steps that the optimised graph becomes."""
    return [step.kind for step in lower(fw.optimize(graph), MACHINES[machine]).steps]


def variants(graph, machine="avx2"):
    """The names of the variants in the optimised graph's kernels."""
    steps = lower(fw.optimize(graph), MACHINES[machine]).steps
    return {name for step in steps for name in function_of(step, MACHINES[machine], "kernel").variants}
