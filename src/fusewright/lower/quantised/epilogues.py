"""Shortens the chains of integer ops around each rescaling, once layouts no longer stand between them.

Beside each integer value goes a `Held`: the same integers in whichever of int32 and float32 they arrive in, with
constants still to be added. Users build what they need from that, and the nodes that they skip have no users left.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.ir import DType, Graph, Node, Value, rebuild
from fusewright.kernels.scalar.lookup_tables import tabulated
from fusewright.kernels.scalar.mathematics import ROUNDER, ROUNDER_BITS
from fusewright.kernels.scalar.rounding import float_rescaled, fused, limited, whole
from fusewright.lower.qdq.scaled_integers import EXACT_IN_FLOAT32, compact
from fusewright.lower.quantised.hard_swish import fit_gate
from fusewright.lower.quantised.operands import BYTES
from fusewright.lower.simplify import fold_constants


def _float(number: float) -> Value:
    return ops.constant(number, np.float32)


def _plus(x: Value, addend: Any) -> Value:
    addend = np.asarray(addend).astype(x.dtype)
    return x + ops.constant(compact(addend)) if addend.any() else x


@dataclass(frozen=True)
class Held:
    """The integers `value + offset`. In int32 this wraps; a float32 is a `whole`, or lies around `ROUNDER`."""

    value: Value
    offset: Any = 0
    around_rounder: bool = False

    def shifted(self, addend: Any) -> Held:
        return replace(self, offset=self.offset + np.asarray(addend, np.int64))

    def in_integers(self) -> Held:
        if self.around_rounder:
            return Held(ops.bitcast(self.value, dtype=np.int32), self.offset + int(ROUNDER) - ROUNDER_BITS)
        return self if self.value.dtype == np.int32 else Held(whole(self.value), self.offset)

    def as_dtype(self, dtype: Any) -> Value:
        if dtype != np.float32:
            held = self.in_integers()
            return _plus(ops.as_dtype(held.value, dtype), held.offset)
        if self.value.dtype == np.float32 and np.abs(self.offset).max() <= EXACT_IN_FLOAT32:
            return _plus(self.value, self.offset)
        return ops.cast(self.as_dtype(np.int32), dtype=np.float32)


@dataclass(frozen=True)
class Rounded:
    """Bytes that need not be made: `clip(round(x * factor) + zero, low, high)`, less a limit that is never passed."""

    x: Value
    factor: Value
    zero: int
    low: int
    high: int
    underflows: bool = True
    overflows: bool = True

    def unlimited(self) -> Held:
        """Without the zero point, whose parity would decide halves."""
        return Held(fused(self.x, self.factor, _float(ROUNDER)), -int(ROUNDER), around_rounder=True)

    def limited(self) -> Held:
        held, start = self.unlimited(), ROUNDER - self.zero
        low, high = start + self.low if self.underflows else None, start + self.high if self.overflows else None
        return replace(held, value=limited(held.value, low=low, high=high)).shifted(self.zero)

    def narrowed(self, dtype: DType) -> Value:
        """The instructions that narrow integers apply the limits too."""
        return ops.cast(
            ops.clip(self.unlimited().shifted(self.zero).as_dtype(np.int32), self.low, self.high), dtype=dtype
        )


def _gated(x: Rounded, entries: bytes) -> Rounded | None:
    """A table's result by arithmetic, if it holds a hard swish of signed or of unsigned bytes."""
    chosen = np.arange(x.low, x.high + 1)
    for dtype in BYTES:
        table, limits = np.frombuffer(entries, dtype).astype(np.int64), np.iinfo(dtype)
        zero = int(table[x.zero % 256])
        if gate := fit_gate(chosen - x.zero, table[chosen % 256] - zero, limits.min - zero, limits.max - zero):
            # Below the knee the gate is shut, so one lower limit serves both.
            steps = limited(
                x.unlimited().as_dtype(np.float32), low=max(x.low - x.zero, -gate.knee), high=x.high - x.zero
            )
            opening = limited(fused(steps, _float(gate.top / (2 * gate.knee)), _float(gate.top / 2)), high=gate.top)
            reached = gate(chosen - x.zero) + zero
            passed = reached.min() < limits.min, reached.max() > limits.max
            return Rounded(steps, opening, zero, limits.min, limits.max, *passed)
    return None


class _Shortener:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.held: dict[Any, Held] = {}
        self.rounded: dict[Any, Rounded] = {}

    def visit(self, node: Node, inputs: list[Any]) -> Value | None:
        if not node.op.elementwise or node.inputs[0] is None or node.inputs[0].shape != node.output.shape:
            return None
        result, dtype = node.output, node.output.dtype
        if (found := self._shortened(node, inputs)) is None:
            return None
        # What has several users is stored, and is best stored as it is.
        if len(self.graph.users.get(result, ())) == 1 and result not in self.graph.roots:
            if isinstance(found, Rounded):
                self.rounded[result] = found
            elif dtype == np.int32:
                self.held[result] = found
        return found.narrowed(dtype) if isinstance(found, Rounded) else found.as_dtype(dtype)

    def _shortened(self, node: Node, inputs: list[Any]) -> Held | Rounded | None:
        op, dtype, rounded = node.op, node.output.dtype, self.rounded.get(node.inputs[0])
        x = self.held.get(node.inputs[0]) or Held(inputs[0])
        if op is float_rescaled:
            limits = (node.attributes[name] for name in ("zero", "low", "high"))
            return Rounded(x.as_dtype(np.float32), inputs[1], *limits)
        if op is whole:
            return x
        if op is tabulated and rounded:
            return _gated(rounded, node.attributes["entries"])
        if op is ops.cast and rounded:
            source = np.iinfo(node.inputs[0].dtype)  # type: ignore[union-attr]
            same_numbers = dtype == np.int32 and source.min <= rounded.low and rounded.high <= source.max
            return rounded if dtype in BYTES else rounded.limited() if same_numbers else None
        if op is ops.cast:
            return x if node.inputs[0] in self.held and dtype in (np.float32, np.int16) else None
        if dtype == np.int32 and op in (ops.add, ops.subtract, ops.multiply):
            return _combined(node, x, self.held.get(node.inputs[1]) or Held(inputs[1]))
        return None


def _combined(node: Node, x: Held, y: Held) -> Held | None:
    if (number := y.value.constant) is None or not number.size:
        x, y = x.in_integers(), y.in_integers()
        return Held(x.value + y.value, x.offset + y.offset) if node.op is ops.add else None
    if node.op is not ops.multiply:
        return x.shifted(number if node.op is ops.add else -number.astype(np.int64))
    x = x.in_integers()
    return Held(x.value * y.value, (x.offset * number.astype(np.int64)).astype(np.int32).astype(np.int64))


def shorten_epilogues(graph: Graph) -> Graph:
    if not any(node.op in (float_rescaled, whole) for node in graph.nodes):
        return graph
    graph = fold_constants(graph)
    return rebuild(graph, _Shortener(graph).visit)
