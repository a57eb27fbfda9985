"""Gradients of branches and loops. Each runs its body again, next to the body's own backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from fusewright import ops
from fusewright.errors import GraphError, UnsupportedError
from fusewright.ir import Graph, Node, TensorType, Value, inline, subgraphs
from fusewright.ir.attributes import symbols_in
from fusewright.ir.node import serials
from fusewright.ops.indexing import scatter_sum
from fusewright.transforms.gradients.backward import Gradients, Rules, backpropagate, nodes_since
from fusewright.transforms.gradients.paths import Paths, is_real


def _zeros(like: Value) -> Value:
    return ops.full(like.shape, 0, like.dtype)


def _shaped_like(value: Value, other: Value) -> Value:
    """Sizes that cannot be proved equal are compared at run time."""
    return value if value.shape == other.shape else ops.assume_shape(value, shape=other.shape)


def _check_repeatable(node: Node) -> None:
    graphs = list(subgraphs(node).values())
    for body in graphs:
        for inner in body.nodes:
            graphs.extend(subgraphs(inner).values())
            if not inner.op.pure and inner.op is not ops.fail:
                raise UnsupportedError(
                    f"{node.label} has no gradient: {inner.label} may not give the same result twice"
                )


def branch_gradients(node: Node, gradients: Sequence[Any], varying: list[Value]) -> Gradients:
    _check_repeatable(node)
    condition, *captured = node.inputs

    def backward(body: Graph) -> list[Value]:
        found: Gradients = {}
        if all(inner.op is not ops.fail for inner in body.nodes):
            start = next(serials)
            found = backpropagate(zip(inline(body, captured), gradients, strict=True), varying, RULES, start)
        return [found.get(value) or _zeros(value) for value in varying]

    results = ops.if_else(condition, *(partial(backward, node.attributes[role]) for role in ("then", "otherwise")))
    return dict(zip(varying, results, strict=True))


def loop_gradients(node: Node, gradients: Sequence[Any], varying: list[Value]) -> Gradients:
    """One loop records the states before each iteration. A second visits them from last to first."""
    _check_repeatable(node)
    body, carried = node.attributes["body"], node.attributes["carried"]
    first, captured = node.inputs[2 : 2 + carried], node.inputs[2 + carried :]
    if not all(isinstance(state.type, TensorType) for state in first):
        raise UnsupportedError(f"{node.label} has no gradient: its states are not all tensors")
    moving = _varying_states(body, first, captured, varying)
    tables = _tables(body, captured, varying)
    summed = [value for value in varying if value in captured and value not in tables]
    iterations, *history = _record(node)
    count = iterations.shape[0]
    lookups: list[Node] = []

    def step(backwards: Value, *carry: Value) -> list[Any]:
        now = ops.subtract(count - 1, backwards)
        states = [ops.gather(past, now) for past in history]
        start = next(serials)
        _, *results = inline(body, [now, *states, *captured])
        lookups[:] = [inner for inner in nodes_since(start, results) if tables.intersection(inner.inputs)]
        seeds = [(results[position], gradient) for position, gradient in zip(moving, carry, strict=False)]
        collected = zip(results[carried:], gradients[carried:], strict=True)
        seeds += [(value, ops.gather(gradient, now)) for value, gradient in collected if gradient]
        earlier, rows = [states[position] for position in moving], [lookup.output for lookup in lookups]
        found = backpropagate(seeds, [*earlier, *summed, *rows], RULES, start)
        totals = zip(summed, carry[len(moving) :], strict=True)
        return [
            True,
            *(found.get(state) or _zeros(state) for state in earlier),
            *(total + found[value] if value in found else total for value, total in totals),
            *(
                part
                for lookup in lookups
                for part in (lookup.inputs[1], found.get(lookup.output) or _zeros(lookup.output))
            ),
        ]

    last = [_shaped_like(gradients[position] or _zeros(first[position]), first[position]) for position in moving]
    results = iter(ops.while_loop(step, [*last, *map(_zeros, summed)], count))
    parts = [(value, next(results)) for value in (*(first[position] for position in moving), *summed)]
    for lookup in lookups:
        table, axis, indices, rows = lookup.inputs[0], lookup.attributes["axis"], next(results), next(results)
        parts.append((table, scatter_sum(ops.move_axis(rows, 0, axis), indices, axis, table.shape[axis])))
    totals: Gradients = {}
    for value, part in parts:
        totals[value] = totals[value] + part if value in totals else part
    return {value: totals[value] for value in varying if value in totals}


def _record(node: Node) -> list[Value]:
    """The iteration numbers and the states that each iteration starts from, stacked."""
    limit, condition, *operands = node.inputs
    body, carried = node.attributes["body"], node.attributes["carried"]

    def step(iteration: Value, *states: Value) -> list[Value]:
        again, *results = inline(body, [iteration, *states, *operands[carried:]])
        try:
            return [again, *map(_shaped_like, results, states), iteration, *states]
        except GraphError:
            raise UnsupportedError(f"{node.label} has no gradient: its states change their shapes") from None

    # As a size, the limit fixes the length of the record before the loop starts.
    if limit.op is ops.dimensions:
        (limit,) = limit.node.attributes["values"]
    elif limit.constant is not None:
        limit = int(limit.constant)
    return list(ops.while_loop(step, operands[:carried], limit, condition)[carried:])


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


def _tables(body: Graph, captured: Sequence[Value], varying: list[Value]) -> set[Value]:
    """The varying operands that the body only gathers from, such as the inputs of a recurrent layer.

    Their rows' gradients are collected and scattered once. A whole table for each iteration would take quadratic time.
    """

    def is_lookup(reader: Node) -> bool:
        return reader.op is ops.gather and not any(body.sizes.get(size) for size in symbols_in(reader.output.type))

    pairs = zip(captured, body.inputs[len(body.inputs) - len(captured) :], strict=True)
    dense = {
        value for value, inner in pairs if inner in body.roots or not all(map(is_lookup, body.users.get(inner, ())))
    }
    return {value for value in captured if value in varying and value not in dense}


RULES: Rules = {ops.branch: branch_gradients, ops.loop: loop_gradients}
