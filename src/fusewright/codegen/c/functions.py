"""C's spelling of memory access, control flow and whole functions.

A function that takes scratch memory or checks indices finds them through its first two parameters.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from fusewright.codegen.c.expressions import ExpressionPrinter, literal, type_name
from fusewright.codegen.c.intrinsics import DotPairs, Intrinsic
from fusewright.codegen.language import BOOL, VOID, Block, Function, Instruction, walk
from fusewright.errors import UnsupportedError
from fusewright.ir import DType
from fusewright.ir.dimensions import ceil_divide, round_up

SCRATCH_ALIGNMENT = 8


def memory_type(dtype: DType) -> str:
    """The type through which memory is read. The arena's bytes change their type as it is reused."""
    return f"stored_{type_name(dtype).removesuffix('_t')}"


class FunctionPrinter(ExpressionPrinter):
    """Prints a function without what it does not need, of which compilers would warn.

    `name_of` gives the name of a table's bytes or of an intrinsic. `printed` are the functions that it may call.
    """

    def __init__(
        self, function: Function, name_of: Callable[[bytes | Intrinsic], str], printed: dict[str, FunctionPrinter]
    ) -> None:
        super().__init__(function)
        self.function, self.name_of, self.printed = function, name_of, printed
        self.scratch_bytes, self.can_fail, self.depth = 0, False, 1
        self.dtypes: set[DType] = set()
        self.lines: list[str] = []
        self.needed = self._find_needed()
        self.kept = [position for position, item in enumerate(function.parameters) if item in self.needed]
        self.names.update({item: f"p{position}" for position, item in enumerate(function.parameters)})
        self.block(function.body)

    def parameters(self, everything: bool = False) -> str:
        chosen = [item for item in self.function.parameters if everything or item in self.needed]
        return ", ".join(f"{type_name(item.dtype)} {self.names[item]}" for item in chosen) or "void"

    def _settled(self, item: Instruction) -> str | None:
        """The result of a comparison that can have only one."""
        low, high = self.intervals[item] if item.dtype == BOOL else (0, 1)
        return literal(low, BOOL) if low == high else None

    def _operands(self, item: Instruction) -> list[Instruction]:
        if item.opcode == "call":
            return [item.operands[position] for position in self.printed[item.detail].kept]
        if item.opcode == "scratch":
            return self.function.parameters[:1]
        if item.opcode == "checked":
            value, valid = item.operands[:2]
            return [value] if self._settled(valid) == "1" else [value, valid, self.function.parameters[1]]
        return [] if self._settled(item) else list(item.operands)

    def _find_needed(self) -> set[Instruction]:
        assignments: dict[Instruction, list[Instruction]] = defaultdict(list)
        pending, needed = [], set()
        for item in walk(self.function.body):
            if item.opcode == "assign":
                assignments[item.operands[0]].append(item)
            elif item.dtype == VOID and item.opcode != "prefetch":
                pending.append(item)
        while pending:
            if (item := pending.pop()) not in needed:
                needed.add(item)
                pending += [*self._operands(item), *assignments[item]]
        return needed

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def block(self, block: Block) -> None:
        for item in block.instructions:
            if item not in self.needed:
                continue
            if item.lanes > 1:
                raise UnsupportedError(
                    f"the kernel {self.function.name} uses vectors, which the C target does not have"
                )
            self.names[item] = f"v{len(self.names)}"
            if statement := getattr(self, f"print_{item.opcode}", None):
                statement(item, *item.operands)
            elif item.dtype == VOID:
                self.line(f"{self.spell(item)};")
            else:
                text = self._settled(item) or self.spell(item)
                self.line(f"{type_name(self.held_as(item))} {self.names[item]} = {text};")

    def nested(self, header: str, block: Block) -> None:
        self.line(f"{header} {{")
        self.depth += 1
        self.block(block)
        self.depth -= 1
        self.line("}")

    def element(self, pointer: Instruction, dtype: DType) -> str:
        self.dtypes.add(dtype)
        return f"*({memory_type(dtype)} *){self.name(pointer)}"

    def spell_read(self, item: Instruction, slot: Instruction) -> str:
        return self.name(slot)

    def spell_load(self, item: Instruction, pointer: Instruction, count: Instruction | None = None) -> str:
        text = self.element(pointer, item.dtype) + " != 0" * (item.dtype == BOOL)
        return text if count is None else f"{self.name(count)} > 0 ? {text} : 0"

    def spell_advance(self, item: Instruction, pointer: Instruction, count: Instruction) -> str:
        steps = self.name(count) if count.opcode == "constant" else f"(ptrdiff_t){self.name(count)}"
        return f"{self.name(pointer)} + {steps}" + f" * {item.detail}" * (item.detail > 1)

    def spell_table(self, item: Instruction) -> str:
        return f"(address){self.name_of(item.detail)}"

    def spell_scratch(self, item: Instruction, size: Instruction) -> str:
        offset = round_up(self.scratch_bytes, SCRATCH_ALIGNMENT)
        self.scratch_bytes = offset + self.intervals[size][1]
        return f"p0 + {offset}"

    def spell_checked(self, item: Instruction, value: Instruction, valid: Instruction, *shown: Instruction) -> str:
        if self._settled(valid) == "1":
            return self.name(value)
        self.can_fail = True
        self.line(f"if (!{self.name(valid)}) *p1 = 1;")
        return f"{self.name(valid)} ? {self.name(value)} : 0"

    def spell_intrinsic(self, item: Instruction, *operands: Instruction, intrinsic: Intrinsic | None = None) -> str:
        return f"{self.name_of(intrinsic or item.detail)}({', '.join(map(self.name, operands))})"

    def spell_dot_pairs(self, item: Instruction, *operands: Instruction) -> str:
        return self.spell_intrinsic(item, *operands, intrinsic=DotPairs())

    def spell_call(self, item: Instruction, *operands: Instruction) -> str:
        return f"{item.detail}({', '.join(map(self.name, self._operands(item)))})"

    def print_variable(self, item: Instruction) -> None:
        self.line(f"{type_name(item.dtype)} {self.names[item]} = 0;")

    def print_local(self, item: Instruction) -> None:
        name = self.names[item]
        self.line(f"uint64_t {name}_words[{max(ceil_divide(item.detail, 8), 1)}] = {{0}};")
        self.line(f"address {name} = (address){name}_words;")

    def print_assign(self, item: Instruction, slot: Instruction, value: Instruction) -> None:
        self.line(f"{self.name(slot)} = {self.name(value)};")

    def print_store(
        self, item: Instruction, pointer: Instruction, value: Instruction, count: Instruction | None = None
    ) -> None:
        guard = "" if count is None else f"if ({self.name(count)} > 0) "
        self.line(f"{guard}{self.element(pointer, value.dtype)} = {self.name(value)};")

    def print_return(self, item: Instruction, *results: Instruction) -> None:
        self.line(" ".join(["return", *map(self.name, results)]) + ";")

    def print_stop(self, item: Instruction) -> None:
        self.line("break;")

    def print_if(self, item: Instruction, condition: Instruction) -> None:
        for header, block in zip((f"if ({self.name(condition)})", "else"), item.blocks, strict=False):
            self.nested(header, block)

    def print_forever(self, item: Instruction) -> None:
        self.nested("for (;;)", item.blocks[0])

    def print_loop(self, item: Instruction, end: Instruction) -> None:
        counter = self.names[item.detail] = f"i{len(self.names)}"
        header = f"for ({type_name(self.held_as(end))} {counter} = 0; {counter} < {self.name(end)}; {counter}++)"
        if end.opcode == "constant":
            self.line("AS_WRITTEN")
        self.nested(header, item.blocks[0])
