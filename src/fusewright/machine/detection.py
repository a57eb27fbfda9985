"""Describes the processor that this process runs on."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

from fusewright.machine.description import Machine
from fusewright.machine.features import ARM_FEATURES, ArmFeature


def described(triple: str, processor: str, features: Iterable[str]) -> Machine:
    """The processor that has these features, with caches of the usual sizes."""
    names = sorted(features)
    vector_bytes = 64 if "avx512bw" in names else 32 if "avx2" in names else 16
    registers = 16 if triple.startswith("x86") and vector_bytes < 64 else 32
    listed = ",".join(f"+{name}" for name in names)
    return Machine(vector_bytes, registers, threaded=True, triple=triple, processor=processor, features=listed)


@cache
def host() -> Machine:
    """This processor."""
    from llvmlite import binding

    triple = binding.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):  # LLVM's own detection leaves out the dot products there.
        features = [name for name, feature in ARM_FEATURES.items() if name == "neon" or _has_arm_feature(feature)]
    else:
        features = [name for name, is_present in binding.get_host_cpu_features().items() if is_present]
    return replace(
        described(triple, binding.get_host_cpu_name(), features),
        level1_bytes=_cache_bytes(0, Machine.level1_bytes),
        level2_bytes=_cache_bytes(2, Machine.level2_bytes),
    )


def _has_arm_feature(feature: ArmFeature) -> bool:
    if sys.platform == "darwin":
        value, size = ctypes.c_int64(), ctypes.c_size_t(8)
        ctypes.CDLL(None).sysctlbyname(feature.setting.encode(), ctypes.byref(value), ctypes.byref(size), None, None)
        return bool(value.value)
    return sys.platform == "linux" and bool(
        ctypes.CDLL(None).getauxval(ctypes.c_ulong(feature.auxiliary)) >> feature.bit & 1
    )


def can_run(machine: Machine) -> bool:
    """Whether this process can run the machine's code."""
    here = host()
    return machine.triple == here.triple and all(here.has(name[1:]) for name in machine.features.split(",") if name)


def baseline(machine: Machine) -> Machine:
    """The plainest processor of the machine's architecture."""
    return replace(machine, processor="", features="")


def available_cores() -> int:
    """The logical processors that this process may run on. A model's own count is in `runtime/cores.py`."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cache_bytes(index: int, default: int) -> int:
    try:
        return int(Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size").read_text().strip("K\n")) << 10
    except (OSError, ValueError):
        return default
