"""Reading from a graph how each state's shape starts and changes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fusewright import ops
from fusewright.ir import Dimension, Graph, Shape, Symbol, TensorType, Value, subgraphs
from fusewright.ir.dimensions import Call, as_atom, as_symbol, at_most, substitute, symbols_of
from fusewright.ir.rebuild import all_requirements
from fusewright.targets.state.plan import State


def unwrapped(value: Value) -> Value:
    """The value before any nodes that only restate its shape."""
    while value.node and (
        value.op is ops.assume_shape or (value.op is ops.reshape and value.shape == value.node.inputs[0].shape)
    ):
        value = value.node.inputs[0]
    return value


def alternatives(value: Value) -> Iterator[Value]:
    """The value itself or, for the result of a branch, what each side gives. Sides share the graph's symbols."""
    inner = unwrapped(value)
    if inner.node is None or inner.op is not ops.branch:
        yield value
    else:
        for body in subgraphs(inner.node).values():
            yield from alternatives(list(body.outputs.values())[inner.index])


def _lengthens(old: Dimension, new: Dimension) -> bool:
    atom = as_atom(new)
    stretches = isinstance(atom, Call) and atom.function == "broadcast"
    return as_symbol(old) in symbols_of(new) and new != old and not stretches


def _equal_sizes(graph: Graph, updates: dict[Value, Value], known: set[Symbol]) -> dict[Symbol, Dimension]:
    """For the states' symbols that no input has, an equal size in terms of those that inputs do have."""
    pairs = [(item.left, item.right) for item in all_requirements(graph) if item.relation != "be at most"]
    for state, update in updates.items():
        pairs += [pair for given in alternatives(update) for pair in zip(state.shape, given.shape, strict=True)]
    edges = [(symbol, b) for pair in pairs for a, b in (pair, pair[::-1]) if (symbol := as_symbol(a)) and b != 0]
    solved: dict[Symbol, Dimension] = {}
    while True:
        before = len(solved)
        for symbol, other in edges:
            if symbol not in known and symbol not in solved:
                # A state that broadcasts against an input is meant to have that input's size.
                atom = as_atom(other)
                size = (
                    substitute(other, {symbol: 1}) if isinstance(atom, Call) and atom.function == "broadcast" else other
                )
                if symbols_of(size := substitute(size, solved)) <= known:
                    solved[symbol] = size
        if len(solved) == before:
            return solved


def _growing_axis(state: Value, update: Value) -> tuple[int | None, bool]:
    """The axis that the update lengthens, and whether it may also drop positions."""
    for given in alternatives(update):
        for axis, (old, new) in enumerate(zip(state.shape, given.shape, strict=True)):
            if _lengthens(old, new):
                return axis, not at_most(old, new)
    inner = unwrapped(update)
    if inner.node and inner.op is ops.slice:  # A window whose length depends on data.
        cut, _ = _growing_axis(state, inner.node.inputs[0])
        return (cut, True) if cut is not None and update.shape[cut] != state.shape[cut] else (None, False)
    return None, False


def is_kept(given: Value) -> bool:
    """Whether a side of a merged decoder leaves a state as it is, by passing it on or by giving an empty dummy."""
    return 0 in given.shape or unwrapped(given).node is None


def describe_states(graph: Graph, updates: dict[Value, Value], inputs: Sequence[Value], merged: bool) -> list[State]:
    """`updates` maps each state to its output, and `inputs` are the caller's."""
    shapes: list[Shape] = [value.shape for value in inputs if isinstance(value.type, TensorType)]
    known = {symbol for shape in shapes for size in shape for symbol in symbols_of(size)}
    growth = {state: _growing_axis(state, update) for state, update in updates.items()}
    lengths = {as_symbol(state.shape[axis]) for state, (axis, _) in growth.items() if axis is not None}
    solved = (
        _equal_sizes(graph, updates, known)
        if any(not isinstance(n, int) for state in updates for n in state.shape)
        else {}
    )
    batch = next((shape[0] for shape in shapes if shape), 1)
    states = []
    for state, update in updates.items():
        once = merged and growth[state][0] is None and any(map(is_kept, alternatives(update)))

        def first_size(size: Dimension, once: bool = once) -> Dimension:
            symbol = as_symbol(size)
            if symbol is None or symbol in known:
                return size
            return 0 if symbol in lengths or once else solved.get(symbol, batch)

        states.append(State(state.name, state.tensor, tuple(map(first_size, state.shape)), *growth[state], once))
    return states
