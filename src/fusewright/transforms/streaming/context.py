"""What an op's streaming rule is given, and the table of rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from fusewright import ops
from fusewright.ir import Dimension, Node, Op, Symbol, Value
from fusewright.ir.dimensions import substitute, symbols_of
from fusewright.transforms.streaming.streams import (
    SIGNAL_LENGTH,
    WHOLE_SIGNAL,
    Memory,
    NotStreamable,
    Stream,
)

MANY_CALLS = 720720
"""A number of calls that every small stride divides."""


@dataclass(frozen=True)
class Refusal:
    """Stands for a value that cannot be streamed. That is an error only if the value is needed."""

    message: str


class Refused(Exception):
    """A rule needed a value that has a `Refusal`."""


@dataclass
class Context:
    """`streams` has an entry for each value of the whole model that depends on the signal or on its length."""

    memory: Memory
    steps: Mapping[Symbol, int]
    """For each open length of an input, how much a call adds to it."""
    inputs: Sequence[Value]
    streams: dict[Value, Stream | Refusal] = field(default_factory=dict)

    def stream(self, value: Value | None) -> Stream | None:
        found = self.streams.get(value) if value else None
        if isinstance(found, Refusal):
            raise Refused(found.message)
        return found

    def sizes_after(self, calls: int) -> dict[Symbol, Dimension]:
        return {symbol: step * calls for symbol, step in self.steps.items()}

    def follows_length(self, size: Dimension) -> bool:
        return not symbols_of(size).isdisjoint(self.steps)

    def fixed(self, size: Dimension) -> int:
        """A size such as a padding, which must be the same for every signal that is a whole number of steps."""
        found, *others = {substitute(size, self.sizes_after(MANY_CALLS + more)) for more in range(4)}
        if others or not isinstance(found, int):
            raise NotStreamable(SIGNAL_LENGTH)
        return found

    def growth(self, size: Dimension) -> Dimension:
        """How much a size grows in `MANY_CALLS` calls."""
        return substitute(size, self.sizes_after(2 * MANY_CALLS)) - substitute(size, self.sizes_after(MANY_CALLS))

    def signal(self, node: Node) -> Stream:
        """The stream of the first operand, for an op whose other operands may not change with time."""
        others = [self.stream(value) for value in node.inputs[1:]]
        if (stream := self.stream(node.inputs[0])) is None or any(others):
            raise NotStreamable(WHOLE_SIGNAL)
        return stream

    def span(self, value: Value, start: int, end: int, fill: Value | float | None = None) -> Stream:
        stream = self.stream(value)
        assert stream is not None
        return self.memory.span(value, stream, start, end, fill)

    def aligned(
        self, operands: Sequence[Value | None], axes: Sequence[int | None]
    ) -> tuple[Stream, list[Value | None]]:
        """The operands at the same positions, and a stream that says which. `axes` is where each may have time.

        Branches with less delay wait for the one with most.
        """
        streams = []
        for value, axis in zip(operands, axes, strict=True):
            if value and not (axis is not None and self.uniform(value, axis)) and (stream := self.stream(value)):
                if stream.axis != axis:
                    raise NotStreamable(WHOLE_SIGNAL)
                streams.append(stream)
        if not streams:
            raise NotStreamable(SIGNAL_LENGTH)
        if len({(stream.step, stream.outer, stream.inner) for stream in streams}) > 1:
            raise NotStreamable(
                f"joins signals of unequal rates: {[stream.step for stream in streams]} positions a call"
            )
        end = min(stream.end for stream in streams)
        latest = max(streams, key=lambda stream: stream.ready)
        frame = replace(latest, start=latest.start_for(end), end=end)
        return frame, [value and self._at(value, axis, frame) for value, axis in zip(operands, axes, strict=True)]

    def _at(self, value: Value, axis: int | None, frame: Stream) -> Value:
        if axis is not None and (source := self.uniform(value, axis)):
            return ops.broadcast_to(source, shape=frame.shape_like(value.shape, axis))
        if self.stream(value):
            return self.span(value, frame.start, frame.end).value
        if axis is not None and value.shape[axis] != 1:
            raise NotStreamable("has an operand with a value for each position of the whole signal")
        return value

    def uniform(self, value: Value, axis: int) -> Value | None:
        """For a value that only repeats something along the axis, that something."""
        if isinstance(self.streams.get(value), Stream) or value.shape[axis] == 1:
            return None
        if (array := value.constant) is not None:
            first = np.take(array, [0], axis) if array.size else array
            return ops.constant(first) if array.size and (array == first).all() else None
        if value.node and value.op is ops.broadcast_to and (source := value.node.inputs[0]) not in self.streams:
            place = axis - value.rank + source.rank
            return source if place < 0 or source.shape[place] == 1 else None
        return None


Result: TypeAlias = Stream | Sequence[Stream | NotStreamable]
Rule: TypeAlias = Callable[[Context, Node], Result]
RULES: dict[Op, Rule] = {}
"""An op without a rule is spelled out by its definition."""


def streams(*streamed: Op) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(streamed, rule))
        return rule

    return register


def divided_step(stream: Stream, stride: int) -> int:
    if stream.step % stride:
        raise NotStreamable(
            f"has a stride of {stride}, which does not divide the {stream.step} positions that reach it in a call; "
            f"make the step {stride // np.gcd(stride, stream.step)} times as long"
        )
    return stream.step // stride
