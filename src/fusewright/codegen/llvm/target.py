"""LLVM's code generator for a machine."""

from __future__ import annotations

from typing import Any

from llvmlite import binding

from fusewright.machine import Machine


def target_machine(machine: Machine, effort: int = 2) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(machine.triple)
    # Otherwise LLVM would split half of VNNI's multiply-adds into two instructions.
    features = machine.features + ",+fast-dpwssd" * (machine.has("avx512vnni") or machine.has("avxvnni"))
    return target.create_target_machine(machine.processor, features, effort, "pic", "small", jit=True)
