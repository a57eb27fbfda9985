"""Turns a lowered program into machine code for this process."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from fusewright.codegen.language import Function
from fusewright.codegen.llvm.functions import print_module
from fusewright.codegen.llvm.objects import Compiler, compile_text
from fusewright.codegen.llvm.target import in_process_triple
from fusewright.ir import Array
from fusewright.lower import Program
from fusewright.machine import Machine, available_cores, baseline, host
from fusewright.runtime.core import core_functions
from fusewright.runtime.forking import delaying_forks
from fusewright.runtime.library import Library, loaded_library, process_library
from fusewright.runtime.memory import allocate
from fusewright.runtime.python_entry import entry_functions
from fusewright.runtime.system import system_of
from fusewright.targets.cpu.cache import ObjectStore
from fusewright.targets.cpu.driver import Driver
from fusewright.targets.cpu.executable import Executable
from fusewright.targets.cpu.weights import Weights
from fusewright.targets.model import Signature
from fusewright.targets.progress import progress

MOST_WORKERS = 16
"""One thread traces all the kernels, and cannot keep more busy."""


def name_by_content(kernel: Function, machine: Machine) -> str:
    """Renames a kernel after its own text, so that equal kernels are compiled once. Gives the text."""
    text, old = print_module([kernel], machine), kernel.name
    kernel.name = f"{old}_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
    return text.replace(f" @{old}(", f" @{kernel.name}(")


class _Objects:
    """Object files in the making. Each comes from the `store` if it is there, and goes there if not."""

    def __init__(self, compiler: Compiler, machine: Machine, store: ObjectStore | None) -> None:
        self.compiler, self.machine, self.store = compiler, machine, store
        self.pending: dict[str, Callable[[], bytes]] = {}

    def add_kernel(self, kernel: Function) -> None:
        text = name_by_content(kernel, self.machine)
        if kernel.name not in self.pending:
            self.pending[kernel.name] = self.start(text)

    def start(self, text: str, effort: int = 2) -> Callable[[], bytes]:
        """Gives a function that waits for the object file."""
        if self.store is None:
            return self.compiler.submit(text, effort).result
        path = self.store.path_of(f"{self.machine.triple} {effort} {text}")
        if code := self.store.get(path):
            return lambda: code
        return partial(_stored, self.store, path, self.compiler.submit(text, effort))


def _stored(store: ObjectStore, path: Path, future: Future[bytes]) -> bytes:
    store.put(path, code := future.result())
    return code


def _runtime_text(machine: Machine) -> str:
    return print_module([*core_functions(machine), *entry_functions(system_of(machine))], baseline(machine))


def runtime_library() -> Library:
    """The process's runtime. It is compiled here if no model has brought it yet."""
    return process_library(lambda: compile_text(_runtime_text(host()), in_process_triple(host().triple)))


@delaying_forks()
def generate(
    signature: Signature,
    program: Program,
    machine: Machine,
    store: ObjectStore | None = None,
    times: Array | None = None,
) -> tuple[Executable, Weights]:
    """The executable, and the weights that have yet to be moved into it. For `times`, see `Driver`."""
    # A spare worker makes up for the time that each spends waiting for the GIL.
    with Compiler(in_process_triple(machine.triple), min(available_cores() + 1, MOST_WORKERS)) as compiler:
        objects, library = _Objects(compiler, machine, store), loaded_library()
        runtime = (lambda: library.code) if library else objects.start(_runtime_text(machine))
        driver = Driver(program, machine, objects.add_kernel, times)
        objects.pending["driver"] = objects.start(print_module(driver.functions, machine), effort=0)
        code = [result() for result in progress(list(objects.pending.values()), "Compiling kernels")]
        executable = Executable(signature, machine, code, runtime(), allocate(driver.weights.size), driver.layout)
    return executable, driver.weights
