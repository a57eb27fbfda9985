"""Symbolic sizes as ONNX values: read from a tensor's shape where one has them, and else computed."""

from __future__ import annotations

import operator
from collections import ChainMap
from collections.abc import Sequence
from functools import reduce
from itertools import groupby
from typing import Protocol

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_export.steps import Attribute, Operand, Wire
from fusewright.ir import Array, Dimension, Polynomial, Symbol, Value
from fusewright.ir.attributes import symbols_in
from fusewright.ir.dimensions import Atom, Call, as_atom, at_most


class Emitter(Protocol):
    """The part of a writer that sizes are written with."""

    def emit(self, op_type: str, *inputs: Operand, **attributes: Attribute) -> Wire: ...
    def wire(self, item: Operand) -> Wire: ...
    def value(self, wire: Wire, shape: Sequence[Dimension]) -> Value: ...


class Sizes:
    """The sizes that one body can reach. Each is made as a scalar or a vector of one, as its reader wants it."""

    def __init__(self, writer: Emitter, outer: Sizes | None) -> None:
        self.writer = writer
        self.sources: ChainMap[Symbol, Value] = outer.sources.new_child() if outer else ChainMap()
        self._holders: ChainMap[Dimension, tuple[Value, int]] = outer._holders.new_child() if outer else ChainMap()
        self._made: ChainMap[tuple[Dimension, int], Value] = outer._made.new_child() if outer else ChainMap()

    @staticmethod
    def vary(attribute: object) -> bool:
        return bool(symbols_in(tuple(attribute) if isinstance(attribute, list) else attribute))

    def notice(self, value: Value) -> None:
        """Remember which sizes can be read from this value's shape."""
        for axis, size in enumerate(value.shape):
            if isinstance(size, Polynomial) and (size, 0) not in self._made and (size, 1) not in self._made:
                self._holders.setdefault(size, (value, axis))

    def vector(self, sizes: Sequence[Dimension]) -> Wire:
        def holder(size: Dimension) -> object:
            return int if not isinstance(size, Polynomial) else self._holders.get(size, [size])[0]

        parts: list[Operand] = []
        for source, group in groupby(sizes, holder):
            if source is int:
                parts.append(np.array(list(group), np.int64))
            elif isinstance(source, Value):
                parts.append(self._read(source, np.array([self._holders[size][1] for size in group], np.int64)))
            else:
                parts.extend(self.value(size, 1) for size in group)
        if len(parts) > 1:
            return self.writer.emit("Concat", *parts, axis=0)
        return self.writer.wire(parts[0] if parts else np.zeros(0, np.int64))

    def value(self, size: Dimension, rank: int = 0) -> Value:
        """The size as an int64 value of one element."""
        shape = (1,) * rank
        if not isinstance(size, Polynomial):
            return ops.constant(np.full(shape, size, np.int64))
        if (size, rank) not in self._made:
            if size in self._holders:
                source, axis = self._holders[size]
                made = self.writer.value(self._read(source, np.full(shape, axis, np.int64)), shape)
            elif (size, 1 - rank) in self._made:
                made = ops.reshape(self._made[size, 1 - rank], shape=shape)
            elif atom := as_atom(size):
                made = self._atom(atom, rank)
            else:
                made = self._sum(size, rank)
            self._made[size, rank] = made
        return self._made[size, rank]

    def _read(self, source: Value, axes: Array) -> Wire:
        shape = self.writer.emit("Shape", source)
        return shape if axes.tolist() == list(range(source.rank)) else self.writer.emit("Gather", shape, axes)

    def _sum(self, size: Polynomial, rank: int) -> Value:
        total = None
        for monomial, coefficient in sorted(size.ordered_terms, key=lambda term: term[1] < 0):
            factor = coefficient if total is None else abs(coefficient)
            factors = [atom.dimension for atom in monomial] + [factor] * (factor != 1 or not monomial)
            term = reduce(operator.mul, (self.value(item, rank) for item in factors))
            total = term if total is None else total + term if coefficient > 0 else total - term
        assert total is not None
        return total

    def _atom(self, atom: Atom, rank: int) -> Value:
        if isinstance(atom, Symbol):
            return self._decided(atom, rank)
        assert isinstance(atom, Call)
        if atom.function == "scaled":
            size, scale = atom.arguments
            stretched = ops.cast(self.value(size, rank), dtype=np.float64) * scale
            return ops.cast(stretched if scale >= 0 and at_most(0, size) else ops.floor(stretched), dtype=np.int64)
        operands = [self.value(size, rank) for size in atom.arguments]
        if atom.function == "broadcast":
            return reduce(lambda first, other: ops.where(ops.equal(first, 1), other, first), operands)
        if atom.function != "floor_divide":
            return getattr(ops, atom.function)(*operands)
        (numerator, divisor), (top, bottom) = atom.arguments, operands
        if not at_most(1, divisor):
            bottom = bottom + ops.cast(~ops.cast(bottom, dtype=np.bool_), dtype=np.int64)  # Runtimes trap on 0.
        if at_most(0, numerator) and at_most(0, divisor):
            return top / bottom
        return (top - ops.modulo(top, bottom)) / bottom

    def _decided(self, symbol: Symbol, rank: int) -> Value:
        """A size that is the content of a scalar."""
        source = self.sources.get(symbol, symbol.source)
        if not isinstance(source, Value) or source.rank:
            raise GraphError(f"the graph cannot be saved, as no input decides the size {symbol}")
        if symbol.low < 0:
            source = ops.clip(source, symbol.low, symbol.high)
        return ops.reshape(source, shape=(1,)) if rank else source
