"""C's spelling of types, constants and the instructions that only compute. None of it is undefined behaviour."""

from __future__ import annotations

import math
import re

import numpy as np

from fusewright.codegen.c.intervals import Intervals, limits, within
from fusewright.codegen.language import BOOL, POINTER, VOID, Function, Instruction
from fusewright.ir import DType

OPERATORS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "remainder": "%", "and": "&", "or": "|", "xor": "^",
    "shift_left": "<<", "shift_right": ">>", "less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!=",
}  # fmt: skip
LIBRARY = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "round": "rint", "absolute": "fabs"}


def type_name(dtype: DType) -> str:
    special = {BOOL: "uint8_t", POINTER: "address", VOID: "void", np.dtype("f4"): "float", np.dtype("f8"): "double"}
    return special.get(dtype) or f"{dtype.name}_t"


def literal(value: float, dtype: DType) -> str:
    if dtype.kind == "f":
        if math.isfinite(value):
            text = str(dtype.type(abs(value))) + "f" * (dtype == np.float32)
        else:
            text = f"({type_name(dtype)}){'NAN' if math.isnan(value) else 'INFINITY'}"
        return f"(-{text})" if math.copysign(1, value) < 0 else text
    if value in (-(2**31), -(2**63)):
        return f"({value + 1} - 1)"
    return f"({value})" if value < 0 else f"{int(value)}{'u' * (dtype.kind == 'u' and dtype.itemsize >= 4)}"


def string_literal(text: str) -> str:
    """Its UTF-8, with nothing that could end a string or a comment, join lines or form a trigraph.

    Octal escapes have a fixed length, so they cannot swallow the next digit.
    """
    data = text.encode(errors="backslashreplace")
    return '"' + re.sub(rb"[^\w .,:;+=<>()\[\]/-]", lambda found: b"\\%03o" % found[0][0], data).decode() + '"'


class ExpressionPrinter:
    """Each `spell_<opcode>` method returns the C expression of an instruction."""

    def __init__(self, function: Function) -> None:
        self.intervals = Intervals(function)
        self.names: dict[Instruction, str] = {}
        self.uses_mathematics = False

    def held_as(self, item: Instruction) -> DType:
        """The dtype of its C variable: 32 bits if these are enough, as 64-bit arithmetic is slow on small cores."""
        if item.dtype.kind in "iu" and item.dtype.itemsize == 8:
            short = np.dtype(f"{item.dtype.kind}4")
            return short if within(self.intervals[item], limits(short)) else item.dtype
        return item.dtype

    def name(self, item: Instruction) -> str:
        if item.opcode != "constant":
            return self.names[item]
        self.uses_mathematics |= item.dtype.kind == "f" and not math.isfinite(item.detail)
        return literal(item.detail, item.dtype)

    def cast(self, item: Instruction, dtype: DType) -> str:
        stated = self.held_as(item) == dtype and (item.opcode != "constant" or dtype.itemsize <= 4)
        return self.name(item) if stated else f"({type_name(dtype)}){self.name(item)}"

    def spell(self, item: Instruction) -> str:
        if item.opcode in OPERATORS:
            return self._binary(item, *item.operands)
        if item.opcode in LIBRARY or item.opcode == "library":
            self.uses_mathematics = True
            callee = LIBRARY.get(item.opcode, item.detail) + "f" * (item.dtype == np.float32)
            return f"{callee}({', '.join(map(self.name, item.operands))})"
        return getattr(self, f"spell_{item.opcode}")(item, *item.operands)

    def _binary(self, item: Instruction, left: Instruction, right: Instruction) -> str:
        sign = OPERATORS[item.opcode]
        if left.dtype.kind not in "iu":
            return f"{self.name(left)} {sign} {self.name(right)}"
        size = max(4, *(self.held_as(part).itemsize for part in (item, left, right)))
        wraps = sign == "<<" or (sign in ("+", "-", "*") and item not in self.intervals.exact)
        dtype = np.dtype(f"{'u' if wraps else left.dtype.kind}{size}")
        second = self.cast(right, dtype)
        if sign in ("<<", ">>") and not within(self.intervals[right], (0, 8 * size - 1)):
            second = f"({second} & {8 * size - 1})"
        elif sign in ("<<", ">>"):
            second = self.name(right)
        text = f"{self.cast(left, dtype)} {sign} {second}"
        return (
            text if item.dtype == BOOL or dtype == self.held_as(item) else f"({type_name(self.held_as(item))})({text})"
        )

    def spell_multiply_add(self, item: Instruction, a: Instruction, b: Instruction, addend: Instruction) -> str:
        return f"{self.name(a)} * {self.name(b)} + {self.name(addend)}"

    def spell_negate(self, item: Instruction, x: Instruction) -> str:
        return f"-{self.name(x)}"

    def spell_select(self, item: Instruction, condition: Instruction, first: Instruction, second: Instruction) -> str:
        dtype = self.held_as(item)
        return f"{self.name(condition)} ? {self.cast(first, dtype)} : {self.cast(second, dtype)}"

    def spell_convert(self, item: Instruction, x: Instruction) -> str:
        return self.cast(x, self.held_as(item))

    def spell_bitcast(self, item: Instruction, x: Instruction) -> str:
        members = f"{type_name(x.dtype)} from; {type_name(item.dtype)} to;"
        return f"((union {{ {members} }}){{{self.name(x)}}}).to"
