"""A signal as each call sees it, and the state that holds its earlier positions."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from fusewright import ops
from fusewright.ir import Dimension, Shape, Value
from fusewright.ops.movement import replaced


class NotStreamable(Exception):
    """The message ends a sentence that begins with a node's name."""


WHOLE_SIGNAL = "needs the whole signal"
SIGNAL_LENGTH = "depends on the length of the signal"


@dataclass(frozen=True)
class Stream:
    """In call `k`, `value` holds the positions from `start + k * step` on, up to `end + k * step`, along `axis`.

    `start` is never positive, so every position comes in some call, and those before zero hold nothing of meaning.
    There are `step` positions or, after padding, more. A reshape may have merged the axis with others, of `outer`
    elements before it and `inner` after it.
    """

    value: Value
    axis: int
    step: int
    start: int
    end: int
    outer: Dimension = 1
    inner: Dimension = 1
    ready: int = 0
    """The first call whose values are final. Padding that mirrors the signal must wait for what it copies."""

    @property
    def is_merged(self) -> bool:
        return (self.outer, self.inner) != (1, 1)

    def holding(self, value: Value, axis: int | None = None) -> Stream:
        return replace(self, value=value, axis=self.axis if axis is None else axis)

    def shape_like(self, shape: Shape, axis: int | None = None) -> Shape:
        """A shape from the whole model, with the length of this chunk."""
        return replaced(shape, self.axis if axis is None else axis, self.outer * (self.end - self.start) * self.inner)

    def start_for(self, end: int, step: int | None = None) -> int:
        """The `start` of a stream made from this one, which reaches `end` in the first call."""
        step = step or self.step
        return min(end - step, -self.ready * step)


@dataclass
class Needs:
    """What all the readers of a stream need of it, so that they can share one history."""

    positions: int = 0
    zeros: bool = False
    """Whether the positions before zero must hold zeros."""


@dataclass
class Memory:
    """The states of a streaming graph. `needs` is complete only once the graph has been streamed one time."""

    needs: dict[Value, Needs]
    prefix: str
    updates: dict[Value, Value] = field(default_factory=dict)
    _histories: dict[tuple[Value, int, bool], list[Value]] = field(default_factory=dict)
    _counted: int = 0

    def __post_init__(self) -> None:
        self._calls = ops.input(f"{self.prefix}calls", [1], np.int32)
        self._all_calls = ops.input(f"{self.prefix}all_calls", [1], np.int64)
        self.updates[self._all_calls] = self._all_calls + 1

    def state(self, kind: str, shape: Shape, like: Value) -> Value:
        """A new state, which starts at zero. The caller puts its next value in `updates`."""
        state = ops.input(f"{self.prefix}{kind}_{len(self.updates)}", shape, like.dtype)
        self.updates[state] = state
        return state

    def calls(self, most: int) -> Value:
        """How many calls came before this one, counted at least up to `most`. It stops, so it never overflows."""
        self._counted = max(self._counted, most)
        self.updates[self._calls] = ops.minimum(self._calls + 1, self._counted)
        return self._calls

    def positions(self, start: int, end: int, step: int, most: int | None = None) -> Value:
        """The numbers of a chunk's positions. With `most`, they stop advancing once all have reached it."""
        calls = self._all_calls if most is None else self.calls(max(-((start - most) // step), 0))
        return calls * step + np.arange(start, end, dtype=calls.dtype)

    def has_begun(self, stream: Stream) -> Value:
        """Which positions of a chunk belong to the signal."""
        begun = self.positions(stream.start, stream.end, stream.step, most=0) >= 0
        return ops.along_axis(begun, stream.axis, stream.value.rank)

    def span(self, key: Value, stream: Stream, start: int, end: int, fill: Value | float | None = None) -> Stream:
        """Other positions of the stream of `key`, up to its `end`. Those before zero hold `fill`, if there is one."""
        if (start, end) == (stream.start, stream.end) and (fill is None or start >= 0):
            return stream
        if stream.is_merged:
            return self._merged_span(key, stream, start, end, fill)
        needs, zeros = self.needs.setdefault(key, Needs()), isinstance(fill, (int, float)) and fill == 0
        needs.positions = max(needs.positions, stream.start - start)
        needs.zeros |= zeros and start < 0
        order, inverse = _stored_order(stream)
        axis, (history, chunk) = order.index(stream.axis), self._history(key, stream, needs)
        offset = needs.positions - stream.start
        value = _transposed(_part([history, chunk], axis, start + offset, end + offset), inverse)
        result = replace(stream, value=value, start=start, end=end)
        if fill is None or zeros or start >= 0:
            return result
        return result.holding(ops.where(self.has_begun(result), value, ops.as_value(fill, value.dtype)))

    def _merged_span(self, key: Value, stream: Stream, start: int, end: int, fill: Value | float | None) -> Stream:
        shape = replaced(stream.value.shape, stream.axis, stream.outer, stream.end - stream.start, stream.inner)
        apart = replace(stream.holding(ops.reshape(stream.value, shape=shape), stream.axis + 1), outer=1, inner=1)
        result = replace(stream, start=start, end=end)
        found = self.span(key, apart, start, end, fill).value
        return result.holding(ops.reshape(found, shape=result.shape_like(stream.value.shape)))

    def _history(self, key: Value, stream: Stream, needs: Needs) -> list[Value]:
        """The positions before the chunk, and the chunk, both in the order in which state is stored."""
        if (key, needs.positions, needs.zeros) not in self._histories:
            order = _stored_order(stream)[0]
            axis, chunk = order.index(stream.axis), _transposed(stream.value, order)
            if needs.zeros and stream.start < 0:
                chunk = ops.where(self.has_begun(stream.holding(chunk, axis)), chunk, np.zeros((), chunk.dtype))
            history = self.state("history", replaced(chunk.shape, axis, needs.positions), chunk)
            if needs.positions:
                self.updates[history] = _part([history, chunk], axis, stream.step, stream.step + needs.positions)
            self._histories[key, needs.positions, needs.zeros] = [history, chunk]
        return self._histories[key, needs.positions, needs.zeros]


def _stored_order(stream: Stream) -> tuple[list[int], list[int]]:
    """Channels go last, as convolutions read them, so that a history is never transposed. Also the inverse."""
    order = list(range(stream.value.rank)) if stream.axis < 2 else [0, *range(2, stream.value.rank), 1]
    return order, np.argsort(order).tolist()


def _transposed(x: Value, order: list[int]) -> Value:
    return x if order == sorted(order) else ops.transpose(x, permutation=order)


def _part(pieces: list[Value], axis: int, start: int, end: int) -> Value:
    """A slice of the pieces' concatenation, which copies no more than the slice."""
    parts = []
    for piece in pieces:
        length = piece.shape[axis]
        assert isinstance(length, int)
        if (low := max(start, 0)) < (high := min(end, length)):
            parts.append(piece if high - low == length else ops.slice_axis(piece, axis, low, high))
        start, end = start - length, end - length
    return parts[0] if len(parts) == 1 else ops.concatenate(*parts, axis=axis)
