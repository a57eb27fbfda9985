"""Compiles a program into an executable."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from fusewright.codegen.llvm.objects import compile_module
from fusewright.ir import Graph
from fusewright.lower import Program
from fusewright.machine import Machine
from fusewright.targets.cpu import runtime
from fusewright.targets.cpu.driver import Driver
from fusewright.targets.cpu.entry import Entry
from fusewright.targets.cpu.interface import Executable
from fusewright.targets.cpu.memory import allocate
from fusewright.targets.model import Signature
from fusewright.targets.progress import progress


@lru_cache(8)
def _runtime_object(machine: Machine) -> bytes:
    return compile_module(runtime.functions(machine), machine)


def generate(source: Graph, program: Program, machine: Machine, timed: bool = False) -> Executable:
    driver = Driver(program, machine, timed)
    objects = [
        compile_module([kernel], machine) for kernel in progress(list(driver.kernels.values()), "Compiling kernels")
    ]
    objects += [_runtime_object(machine), compile_module(Entry(program, machine).functions(), machine)]
    objects.append(compile_module([driver.function], machine, 0))
    weights = allocate(driver.weight_bytes)
    for offset, array in driver.weights.values():
        np.copyto(weights[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape), array)
    return Executable(Signature.of(source), machine, objects, weights, driver.regions, driver.messages)
