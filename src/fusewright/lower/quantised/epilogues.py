"""Shortens the chains of integer ops around each rescaling, once layouts no longer stand between them.

Beside each integer value goes a `Held`: the same integers in whichever of int32 and float32 they arrive in, with
constants still to be added. Users build what they need from that, and the nodes that they skip have no users left.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fusewright import ops
from fusewright.evaluate import run_graph
from fusewright.ir import Array, DType, Graph, Node, Value, rebuild
from fusewright.kernels.scalar.lookup_tables import tabulated
from fusewright.kernels.scalar.mathematics import ROUNDER, ROUNDER_BITS
from fusewright.kernels.scalar.rounding import ROUNDER_REACH, exact_int32, float_rescaled, fused, limited
from fusewright.lower.qdq.scaled_integers import EXACT_IN_FLOAT32
from fusewright.lower.quantised.hard_swish import HardSwish, fit_hard_swish
from fusewright.lower.quantised.operands import BYTES
from fusewright.lower.simplify import fold_constants
from fusewright.machine.variants import variant
from fusewright.ops.quantisation import compact

HARD_SWISH = variant("hard_swish_by_arithmetic", "A table that holds a hard swish is computed and not read.")


def _float(number: ArrayLike) -> Value:
    return ops.constant(number, np.float32)


def _plus(x: Value, addend: ArrayLike) -> Value:
    addend = np.asarray(addend).astype(x.dtype)
    return x + ops.constant(compact(addend)) if addend.any() else x


@dataclass(frozen=True)
class Held:
    """The integers `value + offset`. In int32 this wraps; a float32 is an `exact_int32`, or lies around `ROUNDER`."""

    value: Value
    offset: Array | int = 0
    around_rounder: bool = False

    def shifted(self, addend: ArrayLike) -> Held:
        return replace(self, offset=self.offset + np.asarray(addend, np.int64))

    def in_integers(self) -> Held:
        if self.around_rounder:
            return Held(ops.bitcast(self.value, dtype=np.int32), self.offset + int(ROUNDER) - ROUNDER_BITS)
        return self if self.value.dtype == np.int32 else Held(exact_int32(self.value), self.offset)

    def as_dtype(self, dtype: DTypeLike) -> Value:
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

    def as_bytes(self, dtype: DType) -> Value:
        """The instructions that pack integers into bytes apply the limits too."""
        return ops.cast(
            ops.clip(self.unlimited().shifted(self.zero).as_dtype(np.int32), self.low, self.high), dtype=dtype
        )


def _as_hard_swish(x: Rounded, entries: bytes) -> Rounded | None:
    """A table's result by arithmetic, if that gives every entry that `x` can pick, as signed or as unsigned bytes."""
    # Every code, and steps past both limits.
    steps = np.array([-ROUNDER_REACH + 1, *range(x.low - x.zero - 1, x.high - x.zero + 2), ROUNDER_REACH - 1])
    codes = np.clip(steps + x.zero, x.low, x.high)
    for dtype in BYTES:
        table, (low, high) = np.frombuffer(entries, dtype).astype(np.int64), (np.iinfo(dtype).min, np.iinfo(dtype).max)
        zero, wanted = int(table[x.zero % 256]), table[codes % 256]
        if curve := fit_hard_swish(codes - x.zero, wanted - zero, low - zero, high - zero):
            # The fit only proposes. The proof runs the very nodes that the kernel is made of.
            trial = Rounded(*_factors(replace(x, x=_float(steps), factor=_float(1)), curve), zero, low, high)
            (results,) = run_graph(Graph([], [trial.unlimited().shifted(zero).as_dtype(np.int32)]), [])
            if np.array_equal(results.clip(low, high), wanted) and HARD_SWISH.chosen():
                return Rounded(*_factors(x, curve), zero, low, high, results.min() < low, results.max() > high)
    return None


def _factors(x: Rounded, curve: HardSwish) -> tuple[Value, Value]:
    """The steps of `x`, and their hard sigmoid. That is zero below the knee, so one lower limit serves both."""
    low, high = max(x.low - x.zero, -curve.knee), x.high - x.zero
    steps = limited(x.unlimited().as_dtype(np.float32), low=low, high=max(low, high))
    return steps, limited(fused(steps, _float(curve.top / (2 * curve.knee)), _float(curve.top / 2)), high=curve.top)


class _Shortener:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.held: dict[Value, Held] = {}
        self.rounded: dict[Value, Rounded] = {}

    def visit(self, node: Node, inputs: list[Value]) -> Value | None:
        if not node.op.elementwise or node.inputs[0] is None or node.inputs[0].shape != node.output.shape:
            return None
        result, dtype = node.output, node.output.dtype
        if (found := self._shortened(node, inputs)) is None:
            return None
        # What has several users is stored, and is best stored as it is.
        if self.graph.only_user(result):
            if isinstance(found, Rounded):
                self.rounded[result] = found
            elif dtype == np.int32:
                self.held[result] = found
        return found.as_bytes(dtype) if isinstance(found, Rounded) else found.as_dtype(dtype)

    def _shortened(self, node: Node, inputs: list[Value]) -> Held | Rounded | None:
        op, dtype, rounded = node.op, node.output.dtype, self.rounded.get(node.inputs[0])
        x = self.held.get(node.inputs[0]) or Held(inputs[0])
        if op is float_rescaled:
            limits = (node.attributes[name] for name in ("zero", "low", "high"))
            return Rounded(x.as_dtype(np.float32), inputs[1], *limits)
        if op is exact_int32:
            return x
        if op is tabulated and rounded:
            return _as_hard_swish(rounded, node.attributes["entries"])
        if op is ops.cast and rounded:
            source = np.iinfo(node.inputs[0].dtype)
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
    if not any(node.op in (float_rescaled, exact_int32) for node in graph.nodes):
        return graph
    graph = fold_constants(graph)
    return rebuild(graph, _Shortener(graph).visit)
