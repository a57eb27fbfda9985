"""Linking object files into this process, through llvmlite."""

from __future__ import annotations

from collections.abc import Iterable

from llvmlite import binding

from fusewright.codegen.llvm.target import target_machine
from fusewright.machine import Machine


class Engine:
    """Object files, linked and ready to run for as long as this object lives."""

    def __init__(self, machine: Machine, objects: Iterable[bytes]) -> None:
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine(machine))
        for code in objects:
            self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return self._engine.get_function_address(name)
