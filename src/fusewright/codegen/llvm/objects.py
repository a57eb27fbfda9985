"""From LLVM's text to machine code, through llvmlite. Modules compile in threads, while Python traces the next ones."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from queue import Empty, SimpleQueue

from llvmlite import binding
from llvmlite.binding import ffi

from fusewright.codegen.language import Function
from fusewright.codegen.llvm.functions import print_module
from fusewright.codegen.llvm.target import in_process_triple, target_machine
from fusewright.machine import Machine


def _parsed(text: str, triple: str, target: binding.TargetMachine, cleanup: ExitStack) -> binding.ModuleRef:
    """The builder has merged and lifted instructions already, so LLVM need only put variables in registers."""
    module = cleanup.enter_context(binding.parse_assembly(text, cleanup.enter_context(binding.create_context())))
    module.triple, module.data_layout = triple, str(target.target_data)
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(target, binding.create_pipeline_tuning_options(0)))
    return module


def _emit(target: binding.TargetMachine, module: binding.ModuleRef) -> bytes:
    """`target.emit_object`, but without the lock that llvmlite takes around every call.

    LLVM allows threads to work at once if they share no context and no target machine.
    """
    with ffi.OutputString() as problem:
        if not (buffer := ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(target, module, 1, problem)):
            raise RuntimeError(str(problem))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


class Compiler:
    """Compiles modules in `workers` threads. Leaving its `with` block drops the modules that have not begun."""

    def __init__(self, triple: str, workers: int) -> None:
        self._triple, self._executor = triple, ThreadPoolExecutor(workers, "fusewright-compiler")
        self._idle: defaultdict[int, SimpleQueue[binding.TargetMachine]] = defaultdict(SimpleQueue)

    def submit(self, text: str, effort: int = 2) -> Future[bytes]:
        """An object file. An `effort` of 0 suits long code that runs once a call."""
        return self._executor.submit(self._compile, text, effort, self._idle[effort])

    def _compile(self, text: str, effort: int, idle: SimpleQueue[binding.TargetMachine]) -> bytes:
        try:
            target = idle.get_nowait()
        except Empty:
            target = target_machine(self._triple, effort)
        with ExitStack() as cleanup:
            code = _emit(target, _parsed(text, self._triple, target, cleanup))
        idle.put(target)
        return code

    def __enter__(self) -> Compiler:
        return self

    def __exit__(self, *exception: object) -> None:
        self._executor.shutdown(cancel_futures=True)


def compile_text(text: str, triple: str) -> bytes:
    target = target_machine(triple)
    with ExitStack() as cleanup:
        return _emit(target, _parsed(text, triple, target, cleanup))


def compile_module(functions: Iterable[Function], machine: Machine) -> bytes:
    """An object file to link into this process."""
    return compile_text(print_module(functions, machine), in_process_triple(machine.triple))


def assembly(functions: Iterable[Function], machine: Machine) -> str:
    target = target_machine(machine.triple)
    with ExitStack() as cleanup:
        text: str = target.emit_assembly(_parsed(print_module(functions, machine), machine.triple, target, cleanup))
        return text
