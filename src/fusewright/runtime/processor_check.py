"""Generated code that tests whether the processor has the features that a model was compiled for."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from fusewright.codegen.language import INDEX, INT, VOID, Buffer, Effect, Expression, call, choose, emit, lift, local
from fusewright.machine import Machine
from fusewright.machine.features import ARM_FEATURES, EAX, ECX, X86_FEATURES
from fusewright.runtime.cores import sysctl
from fusewright.runtime.words import c_int

SYSTEM_SAVES_REGISTERS = 27
"""The bit of cpuid's first leaf which says that XCR0 can be read."""


def _x86_tests(machine: Machine) -> Iterator[tuple[str, Expression]]:
    @cache
    def cpuid(leaf: int, subleaf: int = 0) -> Buffer:
        registers = local(INT, 4)
        emit("cpuid", VOID, 1, [registers.address(), c_int(leaf), c_int(subleaf)], effect=Effect.ORDERED)
        return registers

    def read_saved_state() -> Expression:
        return emit("saved_state", INDEX, effect=Effect.ORDERED)

    can_read = (cpuid(1)[ECX] >> SYSTEM_SAVES_REGISTERS & 1).differs(0)
    saved, last_leaf = choose(can_read, read_saved_state, lambda: lift(0), INDEX), cpuid(0)[EAX]
    for name, (leaf, subleaf, register, bit, state) in X86_FEATURES.items():
        if machine.has(name):
            listed = (last_leaf >= leaf) & (cpuid(leaf, subleaf)[register] >> bit & 1).differs(0)
            yield name, listed & (saved & state).equals(state)


def feature_tests(machine: Machine) -> Iterator[tuple[str, Expression]]:
    """Each feature of the machine, and whether the processor that runs this code has it."""
    if machine.triple.startswith("x86"):
        yield from _x86_tests(machine)
    for name, (auxiliary, bit, setting) in ARM_FEATURES.items():
        if machine.has(name) and "apple" in machine.triple:
            yield name, sysctl(setting).differs(0)
        elif machine.has(name):
            yield name, (call("getauxval", auxiliary, result=INDEX) >> bit & 1).differs(0)
