"""Small functions with a portable definition, for which a processor may have a faster spelling."""

from __future__ import annotations

import re
from dataclasses import astuple, dataclass
from typing import Any, ClassVar

import numpy as np

from fusewright.codegen.language import VOID, Effect, Expression, Function, clamp, define, emit, lift
from fusewright.ir import Dimension, DType

WORD: DType = np.dtype(np.int32)


@dataclass(frozen=True)
class Intrinsic:
    """Its fields are fixed while compiling, and `define` takes the rest. One without a result works on memory."""

    parameters: ClassVar[tuple[DType, ...]]
    result: ClassVar[DType] = WORD

    def define(self, *arguments: Any) -> Any:
        raise NotImplementedError

    @property
    def name(self) -> str:
        words = [*re.findall("[A-Z][a-z]*", type(self).__name__), *(str(int(field)) for field in astuple(self))]
        return "_".join(words).lower().replace("-", "m")

    def traced(self) -> Function:
        return define(self.name, self.parameters, self.define, self.result)

    def __call__(self, *arguments: Expression | Dimension) -> Expression:
        operands = [lift(argument, dtype) for argument, dtype in zip(arguments, self.parameters, strict=True)]
        return emit("intrinsic", self.result, 1, operands, self, Effect.ORDERED if self.result == VOID else Effect.NONE)


def join_halves(low: Expression, high: Expression) -> Expression:
    return low & 0xFFFF | high << 16


@dataclass(frozen=True)
class DotPairs(Intrinsic):
    """Reads `a` and `b` as two int16 each, and adds both products."""

    parameters = (WORD, WORD, WORD)

    def define(self, a: Expression, b: Expression, addend: Expression) -> Expression:
        return MultiplyHighHalves().define(a, b, MultiplyLowHalves().define(a, b, addend))


@dataclass(frozen=True)
class MultiplyLowHalves(Intrinsic):
    """Adds the product of the low int16 of `a` and `b`."""

    parameters = (WORD, WORD, WORD)

    def define(self, a: Expression, b: Expression, addend: Expression) -> Expression:
        return addend + a.to(np.int16).to(WORD) * b.to(np.int16).to(WORD)


@dataclass(frozen=True)
class MultiplyHighHalves(Intrinsic):
    """Adds the product of the high int16 of `a` and `b`."""

    parameters = (WORD, WORD, WORD)

    def define(self, a: Expression, b: Expression, addend: Expression) -> Expression:
        return addend + (a >> 16) * (b >> 16)


@dataclass(frozen=True)
class WidenBytes(Intrinsic):
    """The signed bytes `first` and `first + 2` of a word, as two int16."""

    first: int
    parameters = (WORD,)

    def define(self, word: Expression) -> Expression:
        return join_halves(*((word >> 8 * byte).to(np.int8).to(WORD) for byte in (self.first, self.first + 2)))


@dataclass(frozen=True)
class AddWidenedBytes(Intrinsic):
    """Adds the signed bytes 0 and 2 of a word to two int16."""

    parameters = (WORD, WORD)

    def define(self, halves: Expression, word: Expression) -> Expression:
        return join_halves(*((halves >> bits) + (word >> bits).to(np.int8).to(WORD) for bits in (0, 16)))


@dataclass(frozen=True)
class HighProduct(Intrinsic):
    """`a * b / 2**32`, with halves rounded up, plus `addend`."""

    parameters = (WORD, WORD, WORD)

    def define(self, a: Expression, b: Expression, addend: Expression) -> Expression:
        return (a.to(np.int64) * b.to(np.int64) + 2**31 >> 32).to(WORD) + addend


@dataclass(frozen=True)
class ShiftDown(Intrinsic):
    """A shift to the right by a count from 0 to 31."""

    parameters = (WORD, WORD)

    def define(self, x: Expression, count: Expression) -> Expression:
        return x >> count


@dataclass(frozen=True)
class Saturate(Intrinsic):
    """Clips to the range of a signed integer of so many bits."""

    bits: int
    parameters = (WORD,)

    def define(self, x: Expression) -> Expression:
        return clamp(x, -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1)
