"""Linking object files into this process, through llvmlite."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from llvmlite import binding

from fusewright.kernels.machine import Machine


def target_machine(machine: Machine, effort: int = 2) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(machine.triple)
    # Otherwise LLVM would split half of VNNI's multiply-adds into two instructions.
    features = machine.features + ",+fast-dpwssd" * (machine.has("avx512vnni") or machine.has("avxvnni"))
    return target.create_target_machine(machine.processor, features, effort, "pic", "small", jit=True)


class Engine:
    """Object files, linked and ready to run for as long as this object lives."""

    def __init__(self, machine: Machine, objects: Iterable[bytes]) -> None:
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine(machine))
        for code in objects:
            self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return self._engine.get_function_address(name)
