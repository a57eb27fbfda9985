"""From functions of the kernel language to machine code, through llvmlite."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from llvmlite import binding

from fusewright.codegen.language import Function
from fusewright.codegen.llvm.functions import print_module
from fusewright.codegen.llvm.target import target_machine
from fusewright.machine import Machine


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
    target = target_machine(machine, effort)
    return target.emit_object(_prepared(functions, machine, target))


def assembly(functions: Iterable[Function], machine: Machine) -> str:
    target = target_machine(machine)
    return target.emit_assembly(_prepared(functions, machine, target))
