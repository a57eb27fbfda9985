"""Prints the body of a traced kernel as Triton. No name from a model ever reaches the source."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import numpy as np

from fusewright.codegen.language import BOOL, INT, Block, Instruction, walk
from fusewright.codegen.triton.masks import Masks, TileShape
from fusewright.codegen.triton.ranges import small_integers
from fusewright.ir import Array, DType

SPELLINGS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "remainder": "{} % {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "shift_left": "{} << {}",
    "shift_right": "{} >> {}",
    "advance": "{} + {}",
    "negate": "{} * -1.0",  # Triton's minus subtracts from zero, and so never gives a negative zero.
    "multiply_add": "tl.fma({}, {}, {})",
    "absolute": "tl.abs({})",
    "floor": "tl.floor({})",
    "ceil": "tl.ceil({})",
    "round": "libdevice.rint({})",
    "program": "tl.program_id(0)",
    "read": "{}",
    "guard": "{}",
}
COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def literal(value: float, dtype: DType, shape: TileShape = ()) -> str:
    if dtype.kind == "f" and (not math.isfinite(value) or str(value) == "-0.0"):
        bits = np.array(value, dtype).view(f"i{dtype.itemsize}")
        return f"{literal(int(bits), bits.dtype, shape)}.to({type_name(dtype)}, bitcast=True)"
    return f"tl.full({shape}, {value!r}, {type_name(dtype)})"


def base_pointer(address: Instruction) -> Instruction:
    while address.opcode == "advance":
        address = address.operands[0]
    return address


def first_dependent(body: Block, weights: Collection[Instruction]) -> Instruction | None:
    """The first statement that touches memory which an earlier kernel may still be using, or else the last.

    Every kernel must wait somewhere, as the kernel after it waits only for this one.
    """
    statement = None
    for statement in body.instructions:
        for item in (statement, *(inner for block in statement.blocks for inner in walk(block))):
            if item.opcode in ("store", "checked"):
                return statement
            if item.opcode == "load" and base_pointer(item.operands[0]) not in weights:
                return statement
    return statement


class Printer:
    """Each `print_<opcode>` method returns the expression for its result, if it has one.

    `tables` are the constant arrays that the kernel takes as the parameters `table_0` and so on. A failed check
    leaves the index, and one more than the axis's length, in the parameter `failure`. A kernel that starts
    before the last one has ended waits for it at the statement `wait_at`.
    """

    def __init__(self, body: Block, parameters: Mapping[Instruction, str], wait_at: Instruction | None) -> None:
        self.inferred, self.names, self._wait_at = Masks(body), dict(parameters), wait_at
        self._small = small_integers(body)
        self.tables: list[Array] = []
        self._constants: list[str] = []
        self._lines: list[str] = []
        self._loads: dict[str, Instruction] = {}
        self._depth = 1
        self.print_block(body)
        self.text = "\n".join([*self._constants, *self._lines])

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def name(self, item: Instruction) -> str:
        """The value in its own dtype."""
        return self.register(item) + (f".to({type_name(item.dtype)})" if item in self._small else "")

    def register(self, item: Instruction) -> str:
        """The value as it is held: a small integer as int32."""
        if item not in self.names:
            self.names[item] = f"v{len(self.names)}"
            if item.opcode == "constant":
                dtype = INT if item in self._small else item.dtype
                self._constants.append(f"    {self.names[item]} = {literal(item.detail, dtype)}")
        return self.names[item]

    def stretched(self, item: Instruction, shape: TileShape) -> str:
        name = self.name(item)
        return name if self.inferred.shapes[item] == shape else f"tl.broadcast_to({name}, {shape})"

    def mask(self, item: Instruction, *more: str) -> str:
        conditions = (("" if side else "~") + self.name(condition) for condition, side in self.inferred.masks[item])
        return " & ".join(dict.fromkeys([*conditions, *more]))

    def print_block(self, block: Block) -> None:
        for item in block.instructions:
            if item is self._wait_at:
                self.line("gdc_wait()")
                self.line("gdc_launch_dependents()")
            if item in self._small:
                text = self._small_integer(item)
            elif item.opcode in SPELLINGS:
                name = self.register if item.opcode == "advance" else self.name
                text = SPELLINGS[item.opcode].format(*map(name, item.operands))
            else:
                method = "comparison" if item.opcode in COMPARISONS else item.opcode
                text = getattr(self, f"print_{method}")(item, *item.operands)
            if text is None:
                continue
            # Only a variable changes, so any other name can stand for its copies.
            if text.isidentifier() and item.opcode != "read":
                self.names[item] = text
            else:
                self.line(f"{self.register(item)} = {text}")
                self._loads.update({self.name(item): item} if item.opcode == "load" else {})

    def _small_integer(self, item: Instruction) -> str:
        operands = [*map(self.register, item.operands)]
        if item.opcode == "lanes":
            axis, size = item.detail
            return f"tl.arange(0, {size}){'[None, :]' if axis else '[:, None]'}"
        if item.opcode == "shift_right" and self._small[item][0] >= 0:
            # Triton sees that neighbours share a quotient, and so can load vectors. It does not see that of a shift.
            return f"{operands[0]} // {1 << self._small[item.operands[1]][0]}"
        spellings = {**SPELLINGS, "convert": "{}", "divide": "{} // {}", "select": "tl.where({}, {}, {})"}
        return spellings[item.opcode].format(*operands)

    def print_comparison(self, item: Instruction, x: Instruction, y: Instruction) -> str:
        name = self.register if x in self._small and y in self._small else self.name
        text = f"{name(x)} {COMPARISONS[item.opcode]} {name(y)}"
        # Triton's interpreter would broadcast a compared scalar in the type of its operands.
        return text if self.inferred.shapes[item] else f"tl.where({text}, True, False)"

    def print_divide(self, item: Instruction, *operands: Instruction) -> str:
        """Triton's own float32 division and root are approximations."""
        spelling = (
            "tl.div_rn({}, {})" if item.dtype == np.float32 else "{} / {}" if item.dtype.kind == "f" else "{} // {}"
        )
        return spelling.format(*map(self.name, operands))

    def print_sqrt(self, item: Instruction, x: Instruction) -> str:
        return f"tl.{'sqrt_rn' if item.dtype == np.float32 else 'sqrt'}({self.name(x)})"

    def print_library(self, item: Instruction, *operands: Instruction) -> str:
        return f"libdevice.{item.detail}({', '.join(map(self.name, operands))})"

    def print_convert(self, item: Instruction, x: Instruction) -> str:
        return f"cast({self.name(x)}, {type_name(item.dtype)})"

    def print_bitcast(self, item: Instruction, x: Instruction) -> str:
        return f"{self.name(x)}.to({type_name(item.dtype)}, bitcast=True)"

    def print_select(self, item: Instruction, condition: Instruction, chosen: Instruction, other: Instruction) -> str:
        # A masked load gives zeros already, and Triton prefetches only loads that go straight into a product.
        load = self._loads.get(self.name(chosen))
        is_zero = other.opcode == "constant" and str(other.detail) in ("0", "0.0")
        if load is not None and is_zero and (condition, True) in self.inferred.masks[load]:
            return self.name(chosen)
        return f"tl.where({', '.join(map(self.name, item.operands))})"

    def print_transpose(self, item: Instruction, x: Instruction) -> str:
        return f"tl.trans({self.name(x)})" if self.inferred.shapes[x] else self.name(x)

    def print_table(self, item: Instruction) -> str:
        self.tables.append(np.frombuffer(item.detail, np.float32))
        return f"table_{len(self.tables) - 1}"

    def print_load(self, item: Instruction, address: Instruction) -> str:
        pointer, mask = self.stretched(address, self.inferred.shapes[item]), self.mask(item)
        text = f"tl.load({pointer}, {mask}, 0)" if mask else f"tl.load({pointer})"
        return f"{text}.to(tl.int1)" if item.dtype == BOOL else text

    def print_store(self, item: Instruction, address: Instruction, value: Instruction) -> None:
        pointer = self.stretched(address, self.inferred.shapes[item])
        self.line(f"tl.store({pointer}, {self.name(value)}, {self.mask(item) or None})")

    def print_checked(self, item: Instruction, *operands: Instruction) -> str:
        (valid, shown, size), shape = map(self.name, operands[1:]), self.inferred.shapes[item]
        for place, text in (("failure", shown), ("failure + 1", f"{size} + 1")):
            pointer = f"tl.broadcast_to({place}, {shape})" if shape else place
            self.line(f"tl.store({pointer}, {text}, {self.mask(item, f'~{valid}')})")
        return self.stretched(operands[0], shape)

    def print_variable(self, item: Instruction) -> str:
        return literal(0, item.dtype, self.inferred.shapes[item])

    def print_assign(self, item: Instruction, variable: Instruction, value: Instruction) -> None:
        name, text, mask = self.name(variable), self.stretched(value, self.inferred.shapes[variable]), self.mask(item)
        self.line(f"{name} = tl.where({mask}, {text}, {name})" if mask else f"{name} = {text}")

    def print_if(self, item: Instruction, condition: Instruction) -> None:
        for block in item.blocks:
            self.print_block(block)

    def print_loop(self, item: Instruction, count: Instruction) -> None:
        if item.blocks[0].instructions:
            self.line(f"for {self.register(item.detail)} in range({self.register(count)}):")
            self._depth += 1
            self.print_block(item.blocks[0])
            self._depth -= 1

    def print_barrier(self, item: Instruction) -> None:
        self.line("tl.debug_barrier()")

    def print_reduce(self, item: Instruction, x: Instruction) -> str:
        function, shape = item.detail
        return f"tl.{function}({self.stretched(x, shape)}, 1, keep_dims=True)"

    def print_scan(self, item: Instruction, x: Instruction) -> str:
        function, shape = item.detail
        return f"tl.{function}({self.stretched(x, shape)}, 1)"

    def print_dot(self, item: Instruction, *operands: Instruction) -> str:
        (rows, depth, columns), tf32 = item.detail
        a, b, addend = map(self.stretched, operands, [(rows, depth), (depth, columns), (rows, columns)])
        if item.dtype != np.float32:
            return f"{addend} + tl.sum({a}[:, :, None] * {b}[None, :, :], 1)"
        return f"dot({a}, {b}, {addend}, input_precision={'tf32' if tf32 else 'ieee'!r})"
