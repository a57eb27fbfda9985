"""The gradient of a loop.

The forward loop records its states and its matrix products. A second loop visits the iterations from last to first, and
computes again only what was not recorded.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusewright import ops
from fusewright.errors import GraphError, UnsupportedError
from fusewright.ir import Graph, Node, TensorType, Value, inline
from fusewright.ir.node import serials
from fusewright.ops.indexing import scatter_sum
from fusewright.ops.linear import to_matrix
from fusewright.rules.hoisting import hoist_weights
from fusewright.transforms.gradients.backward import (
    Gradients,
    Rules,
    backpropagate,
    check_repeatable,
    nodes_since,
    zeros_like,
)
from fusewright.transforms.gradients.paths import Paths, is_real


def _shaped_like(value: Value, other: Value) -> Value:
    """Sizes that cannot be proved equal are compared at run time."""
    return ops.with_shape(value, other.shape)


def _with_addends(body: Graph, value: Value) -> Value:
    """The end of the chain of additions, such as of a bias, that is the only use of `value`."""
    while [user.op for user in body.users.get(value, ())] == [ops.add] and body.users[value][
        0
    ].output.type == value.type:
        value = body.users[value][0].output
    return value


def recording(node: Node) -> Sequence[Value]:
    """The results of the same loop, which also collects its iteration numbers, its states and its matrix products."""
    check_repeatable(node)
    limit, condition, *operands = node.inputs
    body, carried = node.attributes["body"], node.attributes["carried"]
    if not all(isinstance(state.type, TensorType) for state in operands[:carried]):
        raise UnsupportedError(f"{node.label} has no gradient: its states are not all tensors")
    products = [_with_addends(body, inner.output) for inner in body.nodes if inner.op is ops.matmul]
    products = [value for value in products if not body.depends_on_data(value)]
    body = body.replace(outputs=[*body.outputs.values(), *products])

    def step(iteration: Value, *states: Value) -> list[Value]:
        again, *results = inline(body, [iteration, *states, *operands[carried:]])
        try:
            return [again, *map(_shaped_like, results, states), *results[carried:], iteration, *states]
        except GraphError:
            raise UnsupportedError(f"{node.label} has no gradient: its states change their shapes") from None

    # As a size, the limit fixes the length of the record before the loop starts.
    if limit.op is ops.dimensions:
        (limit,) = limit.node.attributes["values"]
    elif limit.constant is not None:
        limit = int(limit.constant)
    loop = ops.while_loop(step, operands[:carried], limit, condition)[0].node
    assert loop is not None
    return hoist_weights(loop, loop.inputs, [ops.matmul]).outputs[: len(node.outputs)]


def loop_gradients(node: Node, gradients: Sequence[Value | None], varying: list[Value], rules: Rules) -> Gradients:
    check_repeatable(node)
    body, carried = node.attributes["body"], node.attributes["carried"]
    records = dict(zip(list(body.outputs.values())[1 + carried :], node.outputs[carried:], strict=True))
    if not all(parameter in records for parameter in body.inputs[: 1 + carried]):
        start = next(serials)
        return backpropagate(zip(recording(node), gradients, strict=True), varying, rules, start)
    iterations, *history = (records[parameter] for parameter in body.inputs[: 1 + carried])
    first, captured, count = node.inputs[2 : 2 + carried], node.inputs[2 + carried :], iterations.shape[0]
    moving = _varying_states(body, first, captured, varying)
    postponed = _postponed(body, captured, varying)
    summed = [value for value in varying if value in captured and value not in postponed]
    readers: list[Node] = []
    found: Gradients = {}
    stacks: dict[Value, Value] = {}
    """For values of an iteration, those of all iterations in forward order."""
    wanted: list[Value] = []

    def step(backwards: Value, *carry: Value) -> list[Value]:
        now = ops.subtract(count - 1, backwards)
        states = [ops.gather(past, now) for past in history]
        start = next(serials)
        _, *results = inline(body, [now, *states, *captured])
        stacks.update(zip(results[carried:], node.outputs[carried:], strict=True))
        readers[:] = [inner for inner in nodes_since(start, results) if postponed.intersection(inner.inputs)]
        seeds = [(results[position], gradient) for position, gradient in zip(moving, carry, strict=False)]
        collected = zip(results[carried:], gradients[carried:], strict=True)
        seeds += [(value, ops.gather(gradient, now)) for value, gradient in collected if gradient]
        earlier = [*(states[position] for position in moving), *(reader.output for reader in readers)]
        found.update(backpropagate(seeds, [*earlier, *summed], rules, start))
        found.update({value: zeros_like(value) for value in earlier if value not in found})
        totals = zip(summed, carry[len(moving) :], strict=True)
        carried_on = [found[state] for state in earlier[: len(moving)]]
        carried_on += [total + found[value] if value in found else total for value, total in totals]
        needed = (value for reader in readers for value in (_other_operand(reader), found[reader.output]))
        wanted[:] = dict.fromkeys(value for value in needed if value not in stacks)
        recorded = {value: ops.gather(stacks[value], now) for value in results[carried:] if value.serial > start}
        recorded = {value: row for value, row in recorded.items() if row.type == value.type}
        return [ops.as_value(True), *_substituted([*carried_on, *wanted], recorded, start)]

    last = [_shaped_like(gradients[position] or zeros_like(first[position]), first[position]) for position in moving]
    results = iter(ops.while_loop(step, [*last, *map(zeros_like, summed)], count))
    parts = [(value, next(results)) for value in (*(first[position] for position in moving), *summed)]
    stacks.update({value: ops.flip(next(results), [0]) for value in wanted})
    for reader in readers:
        parts.append(_all_iterations(reader, stacks[_other_operand(reader)], stacks[found[reader.output]], iterations))
    totals: Gradients = {}
    for value, part in parts:
        totals[value] = totals[value] + part if value in totals else part
    return {value: totals[value] for value in varying if value in totals}


def _substituted(roots: Sequence[Value], given: Mapping[Value, Value], start: int) -> list[Value]:
    """`roots`, computed from the values in `given` in place of their keys."""
    mapping = dict(given)
    for node in nodes_since(start, roots):
        built = node.with_inputs([mapping.get(value, value) for value in node.inputs])
        mapping.update((old, new) for old, new in zip(node.outputs, built.outputs, strict=True) if old not in given)
    return [mapping.get(value, value) for value in roots]


def _varying_states(body: Graph, first: Sequence[Value], captured: Sequence[Value], varying: list[Value]) -> list[int]:
    """The positions of the states that vary in some iteration."""
    parameters, results = body.inputs[1:], list(body.outputs.values())[1:]
    sources = {parameter for parameter, value in zip(parameters, (*first, *captured), strict=True) if value in varying}
    while True:
        reached = Paths(body.nodes, sources).varying
        moving = [place for place in range(len(first)) if parameters[place] in sources or results[place] in reached]
        if sources.issuperset(parameters[place] for place in moving):
            return [place for place in moving if is_real(first[place])]
        sources.update(parameters[place] for place in moving)


def _postponed(body: Graph, captured: Sequence[Value], varying: list[Value]) -> set[Value]:
    """The varying operands that the body only gathers from or multiplies by, such as an LSTM's inputs and weights.

    Their gradients are computed once, after the loop. Adding to a whole table in each iteration would take quadratic
    time, and one large matrix product is several times faster than many thin ones.
    """

    def can_wait(value: Value, reader: Node) -> bool:
        is_weight = reader.op is ops.matmul and value.rank == 2 and value is not reader.inputs[0]
        return (is_weight or reader.op is ops.gather) and not body.depends_on_data(reader.output)

    parameters = body.inputs[len(body.inputs) - len(captured) :]
    needed_at_once = {
        value
        for value, inner in zip(captured, parameters, strict=True)
        if inner in body.roots or not all(can_wait(inner, reader) for reader in body.users.get(inner, ()))
    }
    return {value for value in captured if value in varying and value not in needed_at_once}


def _other_operand(reader: Node) -> Value:
    return reader.inputs[1] if reader.op is ops.gather else reader.inputs[0]


def _all_iterations(reader: Node, others: Value, gradients: Value, iterations: Value) -> tuple[Value, Value]:
    """A postponed operand and its gradient, from the stacks of its reader's other operand and result's gradient."""
    if reader.op is ops.gather:
        table, axis = reader.inputs[0], reader.attributes["axis"]
        rows = ops.move_axis(gradients, 0, axis)
        each_in_turn = others is iterations and rows.shape == table.shape
        return table, rows if each_in_turn else scatter_sum(rows, others, axis, table.shape[axis])
    return reader.inputs[1], _shaped_like(to_matrix(others, gradients), reader.inputs[1])
