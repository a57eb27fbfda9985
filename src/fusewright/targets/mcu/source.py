"""The .c file: the constants, the intrinsics and the functions that have been added to it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from importlib import resources

import numpy as np

from fusewright.codegen.c.expressions import type_name
from fusewright.codegen.c.functions import FunctionPrinter, memory_type
from fusewright.codegen.c.intrinsics import Intrinsic
from fusewright.codegen.language import VOID, Function
from fusewright.ir.dimensions import round_up

Spelling = Callable[[Intrinsic, str], str]
"""Given the model's name, gives a processor's own definition of an intrinsic, which stands under `#if HAS_DSP`."""

STATEMENT_BYTES, INSTRUCTION_BYTES = 3, 4


class Source:
    def __init__(self, name: str, spelling: Spelling | None) -> None:
        self.name, self.spelling = name, spelling
        self.tables: dict[bytes, str] = {}
        self.intrinsics: dict[Intrinsic, FunctionPrinter] = {}
        self.functions: dict[str, FunctionPrinter] = {}

    def add(self, function: Function) -> FunctionPrinter:
        self.functions[function.name] = printer = FunctionPrinter(function, self._name_of, self.functions)
        return printer

    def _name_of(self, item: bytes | Intrinsic) -> str:
        if isinstance(item, bytes):
            return self.tables.setdefault(item, f"constant_{len(self.tables)}")
        if item not in self.intrinsics:
            self.intrinsics[item] = FunctionPrinter(item.traced(), self._name_of, {})
        return item.name

    @property
    def constant_bytes(self) -> int:
        return sum(round_up(len(content), 4) for content in self.tables)

    @property
    def code_bytes(self) -> int:
        """An estimate for Thumb-2, from the number of statements and of instructions."""
        portable = [*self.functions.values(), *(() if self.spelling else self.intrinsics.values())]
        instructions = (
            sum(self.spelling(item, self.name).count("\n") for item in self.intrinsics) if self.spelling else 0
        )
        return STATEMENT_BYTES * sum(len(printer.lines) for printer in portable) + INSTRUCTION_BYTES * instructions

    def sections(self) -> Iterator[str]:
        printers = [*self.intrinsics.values(), *self.functions.values()]
        if any(printer.uses_mathematics for printer in printers):
            yield "#include <math.h>"
        yield resources.files(__package__).joinpath("prelude.h").read_text().rstrip()
        dtypes = {dtype for printer in printers for dtype in printer.dtypes}
        yield "\n".join(sorted({f"typedef {type_name(dtype)} MAY_ALIAS {memory_type(dtype)};" for dtype in dtypes}))
        wide = any(dtype.itemsize == 8 for dtype in dtypes)
        for content, name in self.tables.items():
            yield _table(name, content, 8 if wide and len(content) % 8 == 0 else 4)
        for intrinsic, printer in self.intrinsics.items():
            portable = _definition("MAYBE_UNUSED static" + " inline" * (intrinsic.result != VOID), printer, True)
            yield (
                f"#if HAS_DSP\n{self.spelling(intrinsic, self.name)}\n#else\n{portable}\n#endif"
                if self.spelling
                else portable
            )
        for printer in self.functions.values():
            yield _definition("MAYBE_UNUSED APART static", printer)


def _definition(qualifiers: str, printer: FunctionPrinter, every_parameter: bool = False) -> str:
    function = printer.function
    header = f"{qualifiers} {type_name(function.result)} {function.name}({printer.parameters(every_parameter)})"
    return "\n".join([header, "{", *printer.lines, "}"])


def _table(name: str, content: bytes, width: int) -> str:
    """Words are aligned in any C compiler, and hold every float exactly."""
    words = np.frombuffer(content + bytes(-len(content) % width if content else width), f"<u{width}")
    digits = words.astype(f">u{width}").tobytes()
    lines = (digits[start : start + 32].hex(",", -width).replace(",", ", 0x") for start in range(0, len(digits), 32))
    return f"static const uint{8 * width}_t {name}[{len(words)}] = {{\n    0x" + ",\n    0x".join(lines) + "\n};"
