"""From functions of the kernel language to machine code, through llvmlite."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from llvmlite import binding

from fusewright.kernels.language import Function
from fusewright.kernels.machine import Machine
from fusewright.targets.cpu.llvm_functions import print_module


def _target_machine(machine: Machine, effort: int = 2) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.processor, machine.features, effort, "pic", "small", jit=True)


def _prepared(functions: Iterable[Function], machine: Machine, target: Any) -> Any:
    """The builder has merged and lifted instructions already, so LLVM need only put variables in registers."""
    module = binding.parse_assembly(print_module(functions, machine), binding.create_context())
    module.triple, module.data_layout = machine.triple, str(target.target_data)
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(target, binding.create_pipeline_tuning_options(0)))
    return module


def compile_module(functions: Iterable[Function], machine: Machine, effort: int = 2) -> bytes:
    """An object file. An `effort` of 0 suits long code that runs once a call."""
    target = _target_machine(machine, effort)
    return target.emit_object(_prepared(functions, machine, target))


def assembly(functions: Iterable[Function], machine: Machine) -> str:
    target = _target_machine(machine)
    return target.emit_assembly(_prepared(functions, machine, target))


class Engine:
    """Object files, linked and ready to run for as long as this object lives."""

    def __init__(self, machine: Machine, objects: Iterable[bytes]) -> None:
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine(machine))
        for code in objects:
            self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return self._engine.get_function_address(name)
