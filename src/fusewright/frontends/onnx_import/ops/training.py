"""Losses and optimisers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Value
from fusewright.ops.movement import replaced

TRAINING = "ai.onnx.preview.training"
Update = Callable[..., Sequence[Value]]


@converts("NegativeLogLikelihoodLoss")
def _negative_log_likelihood(node: OnnxNode, logarithms: Value, targets: Value, weights: Value | None = None) -> Value:
    targets = ops.assume_shape(ops.as_dtype(targets, np.int64), shape=replaced(logarithms.shape, 1))
    counted = (
        ~ops.equal(targets, node.integer("ignore_index")) if node.has("ignore_index") else ops.full(targets.shape, True)
    )
    targets = ops.where(counted, targets, 0)
    picked = ops.squeeze(ops.gather_elements(logarithms, ops.unsqueeze(targets, 1), axis=1), 1)
    shares = ops.where(counted, np.ones((), picked.dtype) if weights is None else ops.gather(weights, targets), 0)
    losses = ops.where(counted, -picked * shares, 0)
    reduction = node.choice("reduction", "mean", "sum", "none")
    if reduction == "none":
        return losses
    return ops.reduce_sum(losses) / ops.reduce_sum(shares) if reduction == "mean" else ops.reduce_sum(losses)


@converts("SoftmaxCrossEntropyLoss")
def _(node: OnnxNode, scores: Value, targets: Value, weights: Value | None = None) -> Sequence[Value]:
    logarithms = ops.log_softmax(scores, axis=1)
    return _negative_log_likelihood(node, logarithms, targets, weights), logarithms


def _optimiser(op_type: str, states: int) -> Callable[[Update], Update]:
    """Decorates the update of one tensor: `update(node, rate, count, x, gradient, *states)` gives (x, *states)."""

    def register(update: Update) -> Update:
        @converts(op_type, domain=TRAINING)
        def _(node: OnnxNode, rate: Value, count: Value, *tensors: Value) -> Sequence[Value]:
            number, left_over = divmod(len(tensors), 2 + states)
            if left_over:
                raise GraphError(f"it needs {2 + states} inputs for each tensor, but got {len(tensors)}")
            results = []
            for x, gradient, *others in (tensors[first::number] for first in range(number)):
                gradient = gradient + x * node.number("norm_coefficient", 0.0)
                results.append(
                    update(node, ops.as_dtype(rate, x.dtype), ops.as_dtype(count, x.dtype), x, gradient, *others)
                )
            return [value for column in zip(*results, strict=True) for value in column]

        return update

    return register


@_optimiser("Momentum", states=1)
def _(node: OnnxNode, rate: Value, count: Value, x: Value, gradient: Value, velocity: Value) -> Sequence[Value]:
    alpha = node.number("alpha")
    velocity = velocity * alpha + ops.where(count > 0, gradient * node.number("beta"), gradient)
    nesterov = node.choice("mode", "standard", "nesterov") == "nesterov"
    return x - rate * (gradient + velocity * alpha if nesterov else velocity), velocity


@_optimiser("Adagrad", states=1)
def _(node: OnnxNode, rate: Value, count: Value, x: Value, gradient: Value, squares: Value) -> Sequence[Value]:
    squares = squares + gradient * gradient
    rate = rate / (count * node.number("decay_factor", 0.0) + 1)
    return x - rate * gradient / (ops.sqrt(squares) + node.number("epsilon", 1e-6)), squares


@_optimiser("Adam", states=2)
def _(
    node: OnnxNode, rate: Value, count: Value, x: Value, gradient: Value, mean: Value, squares: Value
) -> Sequence[Value]:
    alpha, beta = node.number("alpha", 0.9), node.number("beta", 0.999)
    mean, squares = mean * alpha + gradient * (1 - alpha), squares * beta + gradient * gradient * (1 - beta)
    rate = ops.where(count > 0, rate * ops.sqrt(1 - beta**count) / (1 - alpha**count), rate)
    x = x - rate * mean / (ops.sqrt(squares) + node.number("epsilon", 1e-6))
    return x * (1 - node.number("norm_coefficient_post", 0.0)), mean, squares
