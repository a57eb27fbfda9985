"""LLVM's spelling of types, constants and the instructions that only compute."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from functools import cache

import numpy as np

from fusewright.codegen.language import BOOL, POINTER, VOID, Instruction
from fusewright.ir import DType
from fusewright.machine import Machine

# For floats, signed integers and unsigned integers.
BINARY = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "sdiv", "udiv"),
    "remainder": ("frem", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
}
INTRINSICS = {
    "multiply_add": "fmuladd", "fused_multiply_add": "fma", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil",
    "round": "rint", "absolute": "fabs",
}  # fmt: skip
Intrinsics = dict[tuple[int, str], str]
"""By the number of 32-bit lanes and a feature of the machine."""
PAIR_PRODUCTS = {
    (4, "sse2"): "x86.sse2.pmadd.wd",
    (8, "avx2"): "x86.avx2.pmadd.wd",
    (16, "avx512bw"): "x86.avx512.pmaddw.d.512",
}
BYTE_PAIR_PRODUCTS = {
    (4, "ssse3"): "x86.ssse3.pmadd.ub.sw.128",
    (8, "avx2"): "x86.avx2.pmadd.ub.sw",
    (16, "avx512bw"): "x86.avx512.pmaddubs.w.512",
}
QUAD_PRODUCTS = {
    (4, "i8mm"): "aarch64.neon.usdot.v4i32.v16i8",
    (8, "avxvnni"): "x86.avx512.vpdpbusd.256",
    (16, "avx512vnni"): "x86.avx512.vpdpbusd.512",
}
SIGNED_QUAD_PRODUCTS = {(4, "dotprod"): "aarch64.neon.sdot.v4i32.v16i8"}
BYTE_SHUFFLES = {(32, "avx2"): "x86.avx2.pshuf.b", (64, "avx512bw"): "x86.avx512.pshuf.b.512"}
"""By the number of bytes."""


@cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    special = {BOOL: "i1", POINTER: "ptr", VOID: "void", np.dtype(np.float32): "float", np.dtype(np.float64): "double"}
    scalar = special.get(dtype, f"i{dtype.itemsize * 8}")
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _half_type(lanes: int) -> str:
    return "half" if lanes == 1 else f"<{lanes} x half>"


def suffix(dtype: DType, lanes: int) -> str:
    """How an intrinsic's name says a type."""
    return f"v{lanes}" * (lanes > 1) + "if"[dtype.kind == "f"] + str(dtype.itemsize * 8)


def literal(value: object, dtype: DType, lanes: int = 1) -> str:
    if isinstance(value, tuple):
        return "<" + ", ".join(f"{type_name(dtype)} {literal(item, dtype)}" for item in value) + ">"
    if lanes > 1:
        return f"splat ({type_name(dtype)} {literal(value, dtype)})"
    if dtype == POINTER:
        return "null"
    return "0x" + struct.pack(">d", value).hex() if dtype.kind == "f" else str(value).lower()


class ValuePrinter:
    """Prints instructions into `lines`. Each `print_<opcode>` method returns the name of its result."""

    def __init__(self, machine: Machine, declarations: dict[str, str]) -> None:
        self.machine, self.declarations = machine, declarations
        self.lines: list[str] = []
        self.names: dict[Instruction, str] = {}

    def name(self, value: Instruction) -> str:
        if value.opcode == "constant" and value not in self.names:
            self.names[value] = literal(value.detail, value.dtype, value.lanes)
        return self.names[value]

    def typed(self, value: Instruction) -> str:
        return f"{type_name(value.dtype, value.lanes)} {self.name(value)}"

    def assign(self, text: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return name

    def call(self, result: str, callee: str, *arguments: str) -> str:
        """Calls a function by name, and declares it. Each argument is a type and a value."""
        if callee not in self.declarations:
            types = (text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in arguments)
            self.declarations[callee] = f"declare {result} @{callee}({', '.join(types)})"
        return self.invoke(result, f"@{callee}", arguments)

    def invoke(self, result: str, callee: str, arguments: Iterable[str]) -> str:
        text = f"call {result} {callee}({', '.join(arguments)})"
        if result != "void":
            return self.assign(text)
        self.lines.append(text)
        return ""

    def permute(self, first: str, second: str, lanes: Iterable[int]) -> str:
        mask = tuple(lanes)
        return self.assign(f"shufflevector {first}, {second}, <{len(mask)} x i32> {literal(mask, np.dtype(np.int32))}")

    def repeat(self, scalar: str, dtype: DType, lanes: int) -> str:
        kind = type_name(dtype, lanes)
        one = self.assign(f"insertelement {kind} poison, {scalar}, i64 0")
        return self.assign(f"shufflevector {kind} {one}, {kind} poison, <{lanes} x i32> zeroinitializer")

    def print(self, item: Instruction) -> str:
        if item.opcode in BINARY:
            left, right = item.operands
            spelling = BINARY[item.opcode][{"f": 0, "i": 1}.get(left.dtype.kind, 2)]
            return self.assign(f"{spelling} {self.typed(left)}, {self.name(right)}")
        if item.opcode in INTRINSICS:
            callee = f"llvm.{INTRINSICS[item.opcode]}.{suffix(item.dtype, item.lanes)}"
            return self.call(type_name(item.dtype, item.lanes), callee, *map(self.typed, item.operands))
        name: str = getattr(self, f"print_{item.opcode}")(item, *item.operands)
        return name

    def print_negate(self, item: Instruction, x: Instruction) -> str:
        return self.assign(f"fneg {self.typed(x)}")

    def print_select(self, item: Instruction, *operands: Instruction) -> str:
        return self.assign("select " + ", ".join(map(self.typed, operands)))

    def print_convert(self, item: Instruction, x: Instruction) -> str:
        old, new = x.dtype, item.dtype
        grows = old == BOOL or new.itemsize > old.itemsize
        if POINTER in (old, new):
            spelling = "inttoptr" if new == POINTER else "ptrtoint"
        elif old.kind == "f":
            spelling = {"i": "fptosi", "u": "fptoui"}.get(new.kind, "fpext" if grows else "fptrunc")
        elif new.kind == "f":
            spelling = "sitofp" if old.kind == "i" else "uitofp"
        elif grows or new.itemsize < old.itemsize:
            spelling = "trunc" if not grows else "sext" if old.kind == "i" else "zext"
        else:
            return self.name(x)
        return self.assign(f"{spelling} {self.typed(x)} to {type_name(new, item.lanes)}")

    def print_from_half(self, item: Instruction, bits: Instruction) -> str:
        half = _half_type(item.lanes)
        value = self.assign(f"bitcast {self.typed(bits)} to {half}")
        return self.assign(f"fpext {half} {value} to {type_name(item.dtype, item.lanes)}")

    def print_to_half(self, item: Instruction, x: Instruction) -> str:
        half = _half_type(item.lanes)
        value = self.assign(f"fptrunc {self.typed(x)} to {half}")
        return self.assign(f"bitcast {half} {value} to {type_name(item.dtype, item.lanes)}")

    def print_bitcast(self, item: Instruction, x: Instruction) -> str:
        return self.assign(f"bitcast {self.typed(x)} to {type_name(item.dtype, item.lanes)}")

    def print_splat(self, item: Instruction, x: Instruction) -> str:
        return self.repeat(self.typed(x), item.dtype, item.lanes)

    def print_extract(self, item: Instruction, x: Instruction, lane: Instruction) -> str:
        return self.assign(f"extractelement {self.typed(x)}, {self.typed(lane)}")

    def print_vector(self, item: Instruction, *parts: Instruction) -> str:
        result = "poison"
        for lane, part in enumerate(parts):
            result = self.assign(
                f"insertelement {type_name(item.dtype, item.lanes)} {result}, {self.typed(part)}, i64 {lane}"
            )
        return result

    def print_shuffle(self, item: Instruction, first: Instruction, second: Instruction) -> str:
        return self.permute(self.typed(first), self.typed(second), item.detail)

    def print_any(self, item: Instruction, flags: Instruction) -> str:
        bits = self.assign(f"bitcast {self.typed(flags)} to i{flags.lanes}")
        return self.assign(f"icmp ne i{flags.lanes} {bits}, 0")

    def print_library(self, item: Instruction, *operands: Instruction) -> str:
        callee = item.detail + "f" * (item.dtype == np.float32)
        return self.call(type_name(item.dtype), callee, *map(self.typed, operands))

    def print_dot_pairs(self, item: Instruction, a: Instruction, b: Instruction, addend: Instruction) -> str:
        if callee := self.intrinsic(PAIR_PRODUCTS, a.lanes):
            sums = self.call(type_name(item.dtype, item.lanes), callee, self.parts(a, 16), self.parts(b, 16))
        else:
            sums = self.summed_products(item, a, b, 16, "sext")
        return self.accumulate(addend, sums)

    def print_dot_quads(self, item: Instruction, *operands: Instruction) -> str:
        return self.quad_products(QUAD_PRODUCTS, "zext", item, *operands)

    def print_dot_signed_quads(self, item: Instruction, *operands: Instruction) -> str:
        return self.quad_products(SIGNED_QUAD_PRODUCTS, "sext", item, *operands)

    def quad_products(self, table: Intrinsics, extend_a: str, item: Instruction, *operands: Instruction) -> str:
        a, b, addend = operands
        if callee := self.intrinsic(table, a.lanes):
            arguments = self.typed(addend), self.parts(a, 8), self.parts(b, 8)
            return self.call(type_name(item.dtype, item.lanes), callee, *arguments)
        return self.assign(f"add {self.typed(addend)}, {self.summed_products(item, a, b, 8, extend_a)}")

    def print_dot_byte_pairs(self, item: Instruction, a: Instruction, b: Instruction, addend: Instruction) -> str:
        if callee := self.intrinsic(BYTE_PAIR_PRODUCTS, a.lanes):
            sums = self.call(type_name(item.dtype, item.lanes), callee, self.parts(a, 8), self.parts(b, 8))
        else:
            sums = self.summed_products(item, a, b, 8, "zext")
        return self.accumulate(addend, sums)

    def print_pick_bytes(self, item: Instruction, lines: Instruction, indices: Instruction) -> str:
        callee = self.intrinsic(BYTE_SHUFFLES, item.lanes)
        assert callee is not None
        return self.call(type_name(item.dtype, item.lanes), callee, self.typed(lines), self.typed(indices))

    def accumulate(self, total: Instruction, term: str) -> str:
        """An empty piece of assembly keeps LLVM from regrouping chains of sums, which takes registers a tile lacks."""
        kind, result = type_name(total.dtype, total.lanes), self.assign(f"add {self.typed(total)}, {term}")
        if not self.intrinsic(PAIR_PRODUCTS, total.lanes * total.dtype.itemsize // 4):
            return result
        return self.assign(f'call {kind} asm "", "=v,0"({kind} {result})')

    def intrinsic(self, table: Intrinsics, lanes: int) -> str | None:
        names = (name for (count, feature), name in table.items() if count == lanes and self.machine.has(feature))
        return next((f"llvm.{name}" for name in names), None)

    def parts(self, words: Instruction, bits: int) -> str:
        kind = f"<{words.lanes * 32 // bits} x i{bits}>"
        return f"{kind} " + self.assign(f"bitcast {self.typed(words)} to {kind}")

    def summed_products(self, item: Instruction, a: Instruction, b: Instruction, bits: int, extend_a: str) -> str:
        """The portable spelling: multiplies the parts of so many `bits`, and adds those that share a lane of `item`."""
        count, element = a.lanes * 32 // bits, type_name(item.dtype)
        wide = type_name(item.dtype, count)
        left, right = (self.assign(f"{how} {self.parts(x, bits)} to {wide}") for how, x in ((extend_a, a), ("sext", b)))
        sums = self.assign(f"mul {wide} {left}, {right}")
        while count > item.lanes:
            typed_sums = f"<{count} x {element}> {sums}"
            even, odd = (self.permute(typed_sums, typed_sums, range(first, count, 2)) for first in (0, 1))
            count //= 2
            sums = self.assign(f"add <{count} x {element}> {even}, {odd}")
        return sums if item.lanes > 1 else self.assign(f"bitcast <1 x {element}> {sums} to {element}")
