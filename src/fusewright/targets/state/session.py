"""A session: one history of calls to a model, and the state that they have left."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fusewright.errors import Error, InputError
from fusewright.ir import Array, OptionalType, Symbol, TensorType, Type
from fusewright.ir.dimensions import as_symbol, substitute, symbols_of
from fusewright.targets.state.caches import append, is_mostly_empty, length_marker, positions, with_room
from fusewright.targets.state.plan import CACHE_FLAG, State, StatePlan
from fusewright.targets.state.snapshot import Snapshot, checked_copy

Held = tuple[Array, ...] | dict[str, Array]
"""The compiled model's arguments after the caller's or, until a call has made those, the arrays to start from."""


class Session:
    """A model with a state of its own. It shares the model's code and weights, and its calls take turns.

    Each change ends in one assignment to `_held`, so a call that fails or is interrupted changes nothing.
    """

    def __init__(self, model: Callable[..., Any], plan: StatePlan, start: Mapping[str, Array] | None = None) -> None:
        self._model, self._plan, self._lock = model, plan, threading.Lock()
        self.inputs, self.outputs = plan.inputs, plan.outputs
        self._held: Held = dict(start or {})
        self._shared = False
        """Whether `state` has given out views of the buffers."""
        self._input_count, self._output_count = len(plan.inputs), len(plan.outputs)
        self._gives_tuple = self._output_count + len(plan.states) != 1
        self._only_feeds_back = self._gives_tuple and not plan.caches and plan.flag is None

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Maps inputs by name to new arrays by name. The state's inputs and outputs are among neither."""
        arrays = self._in_order(feed)
        return dict(zip(self.outputs, self._step(arrays, feed.get(CACHE_FLAG)), strict=False))

    def __call__(self, *arrays: object) -> Any:
        """Run on inputs in order. The result is one array, or a tuple if the model has several outputs."""
        if len(arrays) != self._input_count:
            if len(arrays) > self._input_count:
                raise InputError(f"the model's inputs are {list(self.inputs)}, but it got {len(arrays)} arrays")
            arrays = self._in_order(dict(zip(self.inputs, arrays, strict=False)))
        results = self._step(arrays)
        return results[0] if self._output_count == 1 else results[: self._output_count]

    def _in_order(self, feed: Mapping[str, object]) -> tuple[object, ...]:
        if type(feed) is dict and feed.keys() == self.inputs.keys():
            return tuple(map(feed.__getitem__, self.inputs))
        if not isinstance(feed, Mapping):
            raise InputError(f"expected a dict with the inputs {list(self.inputs)}, got {type(feed).__name__}")
        for name in feed:
            if name not in self.inputs and (name != CACHE_FLAG or self._plan.flag is None):
                if any(name == state.name for state in self._plan.states):
                    raise InputError(f"{name!r} is state, which the session supplies; assign it in session.state")
                raise InputError(f"the model has no input {name!r}; its inputs are {list(self.inputs)}")
        given = {**self._plan.defaults, **feed}
        for name, input_type in self.inputs.items():
            if name not in given and not isinstance(input_type, OptionalType):
                raise InputError(f"the input {name!r} ({input_type}) is missing")
        return tuple(map(given.get, self.inputs))

    def _step(self, arrays: tuple[object, ...], flag: ArrayLike | None = None) -> tuple[Array, ...]:
        with self._lock:
            held = self._held
            if self._only_feeds_back and type(held) is tuple:
                results: tuple[Array, ...] = self._model(*arrays + held)
                self._held = results[self._output_count :]
            else:
                results, self._held = self._advance(arrays, held, flag)
        return results

    def _advance(
        self, arrays: tuple[object, ...], held: Held, flag: ArrayLike | None
    ) -> tuple[tuple[Array, ...], Held]:
        plan, count = self._plan, len(self._plan.states)
        if plan.flag is not None and flag is not None and not np.any(flag):
            held = {}  # The first branch of a merged decoder ignores the past.
        held = self._first_arguments(held, arrays) if isinstance(held, dict) else held
        lengths, is_later = [len(marker) for marker in held[count:]], False
        if plan.flag is not None:
            is_later = any(lengths) if plan.caches else any(map(_length, plan.states, held))
            arrays = (*arrays, np.full(np.array(plan.flag), is_later))
        results = self._model(*arrays + held)
        results = results if self._gives_tuple else (results,)
        updates, markers = list(results[self._output_count :]), []
        for place in range(count * is_later):
            if plan.states[place].written_once:
                updates[place] = held[place]
        for cache, length in zip(plan.caches, lengths, strict=True):
            markers.append(length_marker(append(cache, held, length, updates, self._shared)))
        if self._shared and plan.caches:
            self._shared = any(updates[cache.members[0]] is held[cache.members[0]] for cache in plan.caches)
        return results, (*updates[:count], *markers)

    def _first_values(self, given: Mapping[str, Array], arrays: Sequence[object]) -> list[Array]:
        """Each state as given, or else at its initial value, with open sizes taken from the other arrays."""
        sizes: dict[Symbol, int] = {}
        known: list[tuple[Type, Any]] = [*zip(self.inputs.values(), arrays, strict=False)]
        known += [(state.type, given[state.name]) for state in self._plan.states if state.name in given]
        for type, array in known:
            with suppress(ValueError):  # The model says what is wrong with an input.
                for declared, size in (
                    zip(type.shape, np.shape(array), strict=True) if isinstance(type, TensorType) else ()
                ):
                    if symbol := as_symbol(declared):
                        sizes.setdefault(symbol, size)

        def initial(state: State) -> Array:
            if state.name in self._plan.defaults:
                return self._plan.defaults[state.name]
            shape = [substitute(size, dict.fromkeys(symbols_of(size), 1) | sizes) for size in state.first_shape]
            return np.zeros([max(size, 0) for size in shape], state.type.dtype)

        return [given[state.name] if state.name in given else initial(state) for state in self._plan.states]

    def _first_arguments(self, given: Mapping[str, Array], arrays: Sequence[object]) -> tuple[Array, ...]:
        values, markers = self._first_values(given, arrays), []
        for cache in self._plan.caches:
            lengths = {values[member].shape[cache.axis]: self._plan.states[member].name for member in cache.members}
            if len(lengths) > 1:
                found = " and ".join(f"{name!r} has {length}" for length, name in lengths.items())
                raise InputError(f"states that grow together must have as many positions, but {found}")
            (length,) = lengths
            for member in cache.members:
                values[member] = with_room(values[member], cache.axis, length, length)
            markers.append(length_marker(length))
        return (*values, *markers)

    def _current(self) -> dict[str, Array]:
        """The states that have values, in arrays that no later call changes. The caller holds the lock."""
        held, states = self._held, self._plan.states
        if isinstance(held, dict):
            return dict(held)
        values, self._shared = list(held[: len(states)]), True
        for cache, marker in zip(self._plan.caches, held[len(states) :], strict=True):
            for member in cache.members:
                values[member] = values[member][positions(cache.axis, 0, len(marker))]
        return {state.name: value for state, value in zip(states, values, strict=True)}

    @property
    def state(self) -> dict[str, Array]:
        """The state as it is now, in read-only arrays. Assign one entry, or a dict with some or all of them."""
        with self._lock:
            values = self._first_values(self._current(), ())
        return Snapshot(
            partial(setattr, self, "state"),
            {state.name: value for state, value in zip(self._plan.states, values, strict=True)},
        )

    @state.setter
    def state(self, values: Mapping[str, ArrayLike]) -> None:
        states = {state.name: state for state in self._plan.states}
        if not isinstance(values, Mapping):
            raise InputError(f"the state must be a dict with some of {list(states)}, not {type(values).__name__}")
        if unknown := [name for name in values if name not in states]:
            raise InputError(f"the model has no state {unknown[0]!r}; its states are {list(states)}")
        checked = {name: checked_copy(states[name], value) for name, value in values.items()}
        with self._lock:
            # What is empty takes its other sizes from the next call, as at the start.
            arrays = self._current() | checked
            self._held = {
                name: array for name, array in arrays.items() if 0 not in array.shape or name in self._plan.defaults
            }

    def reset(self) -> None:
        """Start again from the initial state."""
        with self._lock:
            self._held = {}

    def truncate(self, length: int) -> None:
        """Keep the first `length` positions of the state that grows. Other state stays as it is."""
        plan = self._plan
        growing = [state for state in plan.states if state.growing_axis is not None]
        if not growing:
            raise Error("the model has no state that grows, so there is nothing to truncate")
        if windows := [state.name for state in growing if state.drops_oldest]:
            raise Error(f"the state {windows[0]!r} drops its oldest positions, so it cannot be rolled back")
        with self._lock:
            was_shared, values = self._shared, self._current()
            self._shared = was_shared
            arrays = dict(zip(plan.states, self._first_values(values, ()), strict=True))
            most = min(_length(state, arrays[state]) for state in growing)
            if isinstance(length, bool) or not isinstance(length, Integral) or not 0 <= length <= most:
                raise InputError(f"the state has {most} positions, so it cannot be truncated to {length!r}")
            for state in growing:
                if state.growing_axis is not None and (most or state.name in values):
                    values[state.name] = arrays[state][positions(state.growing_axis, 0, length)]
            self._held = values if isinstance(self._held, dict) else self._shortened(self._held, values, int(length))

    def _shortened(self, held: tuple[Array, ...], values: Mapping[str, Array], length: int) -> Held:
        arguments = list(values.values())
        for cache in self._plan.caches:
            for member in cache.members:
                moves = self._shared or is_mostly_empty(held[member], cache.axis, length)
                arguments[member] = with_room(held[member], cache.axis, length, length) if moves else held[member]
        self._shared = False
        return (*arguments, *[length_marker(length)] * len(self._plan.caches))

    def copy(self) -> Self:
        """A session that goes on from this one's state, independently of it."""
        with self._lock:
            return type(self)(self._model, self._plan, self._current())

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    def __reduce__(self) -> tuple[object, ...]:
        with self._lock:
            return Session, (self._model, self._plan, self._current())

    def __repr__(self) -> str:
        return f"<Session {self.inputs} -> {self.outputs}, with {len(self._plan.states)} states>"


def _length(state: State, array: Array) -> int:
    return 0 if state.growing_axis is None else int(array.shape[state.growing_axis])
