"""The operators that run subgraphs, and resource variables.

The variables that a branch or a loop assigns pass through it as further results.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright import ops
from fusewright.evaluate import interpret
from fusewright.frontends.tflite.conversion import CONVERTERS, call, parts_of
from fusewright.frontends.tflite.model import Operator, Subgraph, Tensor, Variable, with_nested
from fusewright.ir import Graph, Value

UNLIMITED = np.iinfo(np.int64).max


def _values(tensors: Sequence[Tensor]) -> list[Value]:
    return [part.value for part in parts_of(tensors)]


def _truth(condition: Value) -> Value:
    return ops.reshape(condition, shape=())


def _assign(variables: Sequence[Variable], values: Sequence[Value]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.current = value


def _read_outside(operator: Operator) -> list[Value]:
    """The values of the variables that it assigns. A variable's input cannot be made inside a subgraph."""
    for inner in with_nested([operator]):
        for tensor in inner.tensors:
            if tensor.variable and tensor.variable.initial is not None:
                tensor.variable.read()
    return [variable.read() for variable in operator.writes]


def _call_with(subgraph: Subgraph, arguments: Sequence[Value], variables: Sequence[Variable]) -> list[Value]:
    """The last arguments and results are the values of the variables."""
    count = len(arguments) - len(variables)
    _assign(variables, arguments[count:])
    return [*call(subgraph, arguments[:count]), *(variable.read() for variable in variables)]


def _outputs(operator: Operator, results: Sequence[Value]) -> Sequence[Value]:
    count = len(results) - len(operator.writes)
    _assign(operator.writes, results[count:])
    return results[:count]


@CONVERTERS("IF")
def _if(operator: Operator, condition: Tensor, *operands: Tensor) -> Sequence[Value]:
    arguments = [*_values(operands), *_read_outside(operator)]
    results = ops.if_else(
        _truth(condition.value),
        lambda: _call_with(operator.subgraphs["then"], arguments, operator.writes),
        lambda: _call_with(operator.subgraphs["else"], arguments, operator.writes),
    )
    return _outputs(operator, results)


@CONVERTERS("WHILE")
def _while(operator: Operator, *operands: Tensor) -> Sequence[Value]:
    test, body, variables = operator.subgraphs["cond"], operator.subgraphs["body"], operator.writes
    first = [*_values(operands), *_read_outside(operator)]
    # What the body only passes on is not carried, so weights stay constants.
    ends = [*zip(parts_of(body.inputs), parts_of(body.outputs), strict=True), *[(None, None)] * len(variables)]
    carried = [place for place, (old, new) in enumerate(ends) if old is None or old is not new]

    def merged(states: Sequence[Value]) -> list[Value]:
        changed = dict(zip(carried, states, strict=True))
        return [changed.get(place, value) for place, value in enumerate(first)]

    def tested(values: Sequence[Value]) -> list[Value]:
        """The condition, then the carried values."""
        condition, *assigned = _call_with(test, values, variables)
        after = [*values[: len(values) - len(variables)], *assigned]
        return [_truth(condition), *(after[place] for place in carried)]

    def step(_: Value, *states: Value) -> list[Value]:
        before = merged(states)
        after = _call_with(body, before, variables)
        return tested([_keeping_sizes(new, old, end[0]) for new, old, end in zip(after, before, ends, strict=True)])

    condition, *states = tested(first)
    return _outputs(operator, merged(ops.while_loop(step, states, UNLIMITED, condition)))


def _keeping_sizes(new: Value, old: Value, declared: Tensor | None) -> Value:
    """A size that the file fixes stays fixed, also where the body makes it from slices that depend on data."""
    if declared is None or new.shape == old.shape or not new.rank == old.rank == len(declared.shape):
        return new
    shape = [
        before if axis not in declared.open_axes and before == stated and not isinstance(size, int) else size
        for axis, (size, before, stated) in enumerate(zip(new.shape, old.shape, declared.shape, strict=True))
    ]
    return ops.assume_shape(new, shape=shape)


@CONVERTERS("STABLEHLO_COMPOSITE")
def _composite(operator: Operator, *operands: Tensor) -> Sequence[Value]:
    """Its name and attributes let a delegate recognise it. The decomposition is its whole meaning."""
    operator.options_read.update(("name", "version", "composite_attributes", "composite_attributes_format"))
    return call(operator.subgraphs["decomposition"], _values(operands))


@CONVERTERS("CALL_ONCE")
def _initialise(operator: Operator) -> Sequence[Value]:
    """It runs while the file is read, and gives the variables their initial values."""
    zeros = [ops.constant(variable.initial) for variable in operator.writes]
    arrays = interpret(Graph([], _call_with(operator.subgraphs["init"], zeros, operator.writes)), {})
    for variable, array in zip(operator.writes, arrays.values(), strict=True):
        variable.initial, variable.current = array, None
    return []


@CONVERTERS("VAR_HANDLE")
def _handle(_: Operator) -> Sequence[Value]:
    """The parser has tied the handle to its variable."""
    return []


@CONVERTERS("READ_VARIABLE")
def _read(_: Operator, handle: Tensor) -> Value:
    return handle.value


@CONVERTERS("ASSIGN_VARIABLE")
def _write(_: Operator, handle: Tensor, x: Tensor) -> Sequence[Value]:
    handle.value = x.value
    return []
