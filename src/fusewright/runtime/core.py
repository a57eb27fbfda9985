"""The part of the runtime that every model needs, from Python or from C."""

from __future__ import annotations

from fusewright.codegen.language import INDEX, Function, define
from fusewright.machine import Machine
from fusewright.runtime import cores, failures, pool, text, workspace
from fusewright.runtime.system import system_of


def core_functions(machine: Machine) -> list[Function]:
    system = system_of(machine)
    return [
        *text.functions(),
        *failures.functions(),
        *workspace.functions(system),
        *pool.functions(system),
        *cores.functions(system),
        define("read_clock", [], system.nanoseconds, INDEX),
    ]
