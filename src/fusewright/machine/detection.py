"""Describes the processor that this process runs on."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fusewright.machine.description import Machine


def host() -> Machine:
    """This processor."""
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    triple = binding.get_process_triple()
    vector_bytes = 64 if features.get("avx512bw") else 32 if features.get("avx2") else 16
    registers = 16 if triple.startswith("x86") and vector_bytes < 64 else 32
    return Machine(
        vector_bytes,
        registers,
        _cache_bytes(0, Machine.level1_bytes),
        _cache_bytes(2, Machine.level2_bytes),
        threaded=True,
        triple=triple,
        processor=binding.get_host_cpu_name(),
        features=features.flatten(),
    )


def thread_count(wanted: int | None = None) -> int:
    cores = available_cores()
    return min(wanted or cores, cores)


def missing_features(machine: Machine) -> list[str]:
    """The features of a machine that this processor lacks."""
    here = host()
    return [name[1:] for name in machine.features.split(",") if name.startswith("+") and not here.has(name[1:])]


def described(triple: str, processor: str, features: Iterable[str]) -> Machine:
    """The processor that has these features, with caches of the usual sizes."""
    names = sorted(features)
    vector_bytes = 64 if "avx512bw" in names else 32 if "avx2" in names else 16
    registers = 16 if triple.startswith("x86") and vector_bytes < 64 else 32
    listed = ",".join(f"+{name}" for name in names)
    sizes = {"vector_bytes": vector_bytes, "registers": registers, "level1_bytes": 32 << 10, "level2_bytes": 512 << 10}
    return replace(host(), **sizes, triple=triple, processor=processor, features=listed)


def can_run(machine: Machine) -> bool:
    """Whether this process can run the machine's code."""
    here = host()
    return machine.triple == here.triple and all(
        here.has(name[1:]) for name in machine.features.split(",") if name.startswith("+")
    )


def baseline(machine: Machine) -> Machine:
    """The plainest processor of the machine's architecture."""
    return replace(machine, processor="", features="")


def available_cores() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names).split())
            cores = min(cores, -(-quota // period)) if quota > 0 else cores
    return cores


def _cache_bytes(index: int, default: int) -> int:
    try:
        return int(Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size").read_text().strip("K\n")) << 10
    except (OSError, ValueError):
        return default
