"""Linking object files into this process, with LLVM's JITLink.

It lays each object's code and constants side by side, reaches other objects and libraries through stubs, so that any
distance will do, and reports a symbol that is missing. On Windows the older RuntimeDyld stands in, and the code has
64-bit addresses.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from llvmlite import binding

from fusewright.codegen.llvm.target import in_process_triple, needs_absolute_addresses, target_machine
from fusewright.errors import Error


class Linked:
    """Code that can run for as long as this object lives. `addresses` has those of the `exports`.

    The objects may use each other's symbols, the `imports`, and the libraries that the process has loaded.
    """

    def __init__(self, objects: Iterable[bytes], exports: Iterable[str], imports: Mapping[str, int] | None = None):
        builder, names = binding.JITLibraryBuilder().add_current_process(), list(exports)
        for code in objects:
            builder.add_object_img(code)
        for name in names:
            builder.export_symbol(name)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        triple = in_process_triple(binding.get_process_triple())
        try:
            linker = binding.create_lljit_compiler(
                target_machine(triple), use_jit_link=not needs_absolute_addresses(triple)
            )
            self._code = builder.link(linker, "model")
        except RuntimeError as problem:
            raise Error(f"generated code could not be linked into this process: {problem}") from None
        self.addresses: dict[str, int] = {name: self._code[name] for name in names}
