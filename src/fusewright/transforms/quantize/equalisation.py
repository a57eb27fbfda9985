"""Evens out the channels of each product's input, since one scale must serve them all. The float results stay the same.

A channel is divided by a factor, and the weights that read it are multiplied by that. Where no padding is in the
way, its mean may also be taken off, and the bias makes up for it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Graph, Node, Value, rebuild
from fusewright.transforms.quantize.calibration import Channels, Statistics
from fusewright.transforms.quantize.products import Product, bias_adder, find_products

STRENGTHS = (0.25, 0.5, 0.75)
"""The powers of the channels' ranges that are tried as factors. Below 1, a small channel keeps room to grow."""
FEWEST_VALUES = 64
"""Of each channel on all samples. Fewer say little of its range."""
LEAST_GAIN = 1.3
"""By which the estimate of the squared error must fall, for factors and again for means."""
COMMUTING = (ops.relu, ops.max_pool, ops.average_pool)
"""These give the same whether a channel is scaled before them or after."""


class Equaliser(NamedTuple):
    """A product reads `(x - means) / factors`."""

    factors: Array
    means: Array


def equalise(
    graph: Graph, products: Iterable[Product], statistics: Statistics, *, add_nodes: bool
) -> tuple[Graph, set[Node]]:
    """The equalised graph, and the nodes that were added to it.

    Without `add_nodes`, factors are used only where the weights of an earlier product can take them.
    """
    every, equalisers = find_products(graph), dict[Node, Equaliser]()
    for product in products:
        if product.channel_axis is None or not statistics.is_finite(product.x):
            continue
        channels = statistics.channels.get((product.x, product.channel_axis))
        if channels and (found := _best_equaliser(product, channels, add_nodes and _is_unpadded(product.node))):
            equalisers[product.node] = found
    # By the product or the bias that makes them, the factors that its results are divided by.
    divisors, added = dict[Node, Array](), set[Node]()
    for node in () if add_nodes else list(equalisers):
        if makers := _makers(graph, every[node], every):
            divisors |= dict.fromkeys(makers, equalisers[node].factors)
        else:
            del equalisers[node]
    shifts = {
        (bias_adder(graph, node) or (node,))[0]: every[node].response(every[node].weights, found.means)
        for node, found in equalisers.items()
        if found.means.any()
    }

    def transform(node: Node, inputs: list[Value]) -> Value | tuple[Value, ...]:
        if node in equalisers:
            product, (factors, _) = every[node], equalisers[node]
            inputs[1] = ops.constant(_times_inputs(product, factors))
            inputs[0] = _equalised(inputs[0], product, equalisers[node], added) if add_nodes else inputs[0]
        if node in divisors:
            inputs = [_divided(node, position, x, divisors[node]) for position, x in enumerate(inputs)]
        return _plus_bias(node, inputs, shifts[node]) if node in shifts else node.with_inputs(inputs).outputs

    return rebuild(graph, transform), added


def _best_equaliser(product: Product, channels: Channels, may_shift: bool) -> Equaliser | None:
    if channels.count < FEWEST_VALUES:
        return None
    weights = product.by_channel(product.weights)
    largest, energy = np.abs(weights).max(3), np.square(weights).sum((2, 3), np.float64).ravel()

    def squared_error(trial: Equaliser) -> float:
        """Each operand's rounding is noise in proportion to its step, which the other operand amplifies."""
        factors, means = trial
        span = ((channels.high - means) / factors).max(initial=0) - ((channels.low - means) / factors).min(initial=0)
        steps = (largest * factors.reshape(len(weights), -1, 1)).max(1) / 127
        signal = (channels.variance / factors**2).reshape(len(weights), -1).sum(1) * weights.shape[3]
        return float((span / 255) ** 2 * (factors**2 @ energy) + np.square(steps, dtype=np.float64).sum(1) @ signal)

    zeros = np.zeros_like(channels.low)
    best = plain = Equaliser(zeros + 1, zeros)
    reach = _relative(largest.max(2).ravel())
    for means in (zeros, channels.mean.astype(np.float32))[: 1 + may_shift]:
        spans = _relative(np.maximum(channels.high - means, 0) - np.minimum(channels.low - means, 0))
        trials = [Equaliser(spans**power / reach**other, means) for power in STRENGTHS for other in (0, 1 - power)]
        trial = min(trials, key=squared_error)
        best = trial if squared_error(trial) * LEAST_GAIN < squared_error(best) else best
    return None if best is plain else best


def _relative(sizes: Array) -> Array:
    """Sizes over their median, within limits: a channel that is nearly dead on the samples may not be so elsewhere."""
    live = sizes[sizes > 0]
    return np.clip(sizes / np.median(live), 1 / 16, 2**12) if live.size else sizes + 1


def _is_unpadded(node: Node) -> bool:
    return node.op is ops.matmul or (node.op is ops.conv and not any(node.attributes["low"] + node.attributes["high"]))


def _makers(graph: Graph, product: Product, products: dict[Node, Product]) -> list[Node]:
    """The product, and the node of its bias, whose channels become this one's input and are read by nothing else."""
    x = product.x
    while x.node and x.op in COMMUTING and graph.only_user(x) and (x.op is ops.relu or product.channel_axis == 1):
        x = x.node.inputs[0]
    if x.node is None or not graph.only_user(x):
        return []
    for node in (x.node, *(operand.node for operand in x.node.operands)):
        if node in products and products[node].channel_axis == product.channel_axis:
            adder = (bias_adder(graph, node) or (node,))[0]
            if adder is x.node:
                return [node, adder]
    return []


def _times_inputs(product: Product, factors: Array) -> Array:
    weights = np.array(product.weights, order="C")
    view = product.by_channel(weights)
    view *= factors.reshape(len(view), -1, 1, 1)
    return weights


def _divided(node: Node, position: int, x: Value, divisors: Array) -> Value:
    """An input of a product or of its bias's node, for results that are smaller by the divisors."""
    if x is None or x.constant is None:
        return x
    trailing = {ops.conv: x.rank - 1, ops.conv_transpose: x.rank - 2}.get(node.op, 0) if position == 1 else 0
    return ops.constant(x.constant / divisors.reshape(-1, *[1] * trailing))


def _equalised(x: Value, product: Product, equaliser: Equaliser, added: set[Node]) -> Value:
    shape = (-1, *[1] * (x.rank - 2)) if product.channel_axis == 1 else (-1,)
    centred = x - equaliser.means.reshape(shape) if equaliser.means.any() else x
    result = centred * (1 / equaliser.factors).reshape(shape)
    added.update(value.node for value in (centred, result) if value.node and value is not x)
    return result


def _plus_bias(node: Node, inputs: list[Value], shift: Array) -> Value:
    if node.op is ops.matmul:
        return node.with_inputs(inputs).output + shift
    position = 2 if node.op is ops.conv else int(node.inputs[0].constant is None)
    bias = inputs[position]
    inputs[position] = ops.constant(shift if bias is None else shift + bias.constant)
    return node.with_inputs(inputs).output
