"""LLVM's code generator for an architecture and an operating system."""

from __future__ import annotations

from llvmlite import binding


def target_machine(triple: str, effort: int = 2) -> binding.TargetMachine:
    """For the architecture's plainest processor. Each function states the features that it may use."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    processor = "x86-64" if triple.startswith("x86") else "generic"
    addressing = ("static", "large") if needs_absolute_addresses(triple) else ("pic", "small")
    return binding.Target.from_triple(triple).create_target_machine(processor, "", effort, *addressing)


def in_process_triple(triple: str) -> str:
    """The triple of objects that this process links. On Windows those are ELF, which LLVM's linker handles best."""
    return triple + "-elf" * ("windows" in triple)


def needs_absolute_addresses(triple: str) -> bool:
    """llvmlite has no JITLink on Windows, and the older linker may put code and its constants any distance apart."""
    return "windows" in triple and triple.endswith("-elf")
