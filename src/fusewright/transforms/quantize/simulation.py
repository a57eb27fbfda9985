"""A plan compiled once in floats, with its scales, weights and biases as inputs, so that a trial needs no compile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Node, Value
from fusewright.transforms.quantize.errors import Errors, judged_values
from fusewright.transforms.quantize.insertion import with_rounding
from fusewright.transforms.quantize.parameters import Operand, Parameters
from fusewright.transforms.quantize.plan import Plan
from fusewright.transforms.quantize.samples import Samples, observer

FEWEST_SAMPLES = 4
"""With fewer, corrections for drift would suit just those, and none can be spared to stand for unseen inputs."""
FEWEST_POSITIONS = 16
"""Of a channel in one sample. The mean of fewer errors is mostly chance."""


class Simulation:
    def __init__(self, plan: Plan, samples: Samples) -> None:
        self.plan, self.samples = plan, samples
        self._inputs: list[Value] = []
        self._floats: dict[str, Array] = {}
        """The further inputs, set so that nothing is rounded."""
        self._steps = {value: self._input(np.zeros(3, np.float32)) for value in plan.stored}
        """For each stored value its scale, or 0 to leave it alone, and its least and greatest step."""
        self._constants: dict[Operand, tuple[Node, Value]] = {}
        for node, product in plan.products.items():
            self._constants[node, product.position] = node, self._input(product.weights)
            if place := plan.biases.get(node):
                self._constants[place] = node, self._input(place[0].inputs[place[1]].constant.ravel())
        self._steadying = self._input(np.array(False))
        self._targets: dict[Node, tuple[Node, Value]] = {}
        """By the node that adds its bias: a product, and what the means of its channels are to be moved to."""
        for node, (adder, _) in plan.biases.items():
            count = plan.products[node].weights.shape[plan.products[node].output_axis]
            if len(samples) >= FEWEST_SAMPLES and plan.statistics.sizes[adder.output] >= FEWEST_POSITIONS * count:
                self._targets[adder] = node, self._input(np.zeros(count, np.float32))
        self._means: dict[Node, tuple[Value, Value]] = {}
        """For those products, the means and their targets."""
        constants = {place: value for place, (_, value) in self._constants.items()}
        graph, counterparts = with_rounding(plan, self._rounded, constants, self._steadied, self._inputs)
        self._judged = [counterparts[value] for value in judged_values(plan.graph)]
        self._run = observer(graph, [*self._judged, *(mean for mean, _ in self._means.values())])

    def errors(
        self, parameters: Parameters, choices: Sequence[Collection[Node]], most: int | None = None
    ) -> list[Errors]:
        """The errors of the outputs on at `most` so many samples, for each choice of nodes to work on integers."""
        changes, errors = self._changes(parameters), [Errors() for _ in choices]
        for feed in self.samples.read("Measuring errors", most):
            expected = self._run({**feed, **self._floats})
            for nodes, found in zip(choices, errors, strict=True):
                results = self._run({**feed, **self._floats, **_of_nodes(changes, nodes)})
                found.add({value: (expected[value], results[value]) for value in self._judged})
        return errors

    def drifts(self, parameters: Parameters, nodes: Collection[Node]) -> dict[Node, Array]:
        """How far rounding moves the channels of each product on average, which its bias can undo.

        A channel that hardly varies is always rounded the same way, and so is every flat part of an image. Each
        product is corrected as it is measured, so that later ones do not make up for it again.
        """
        changes, found = _of_nodes(self._changes(parameters), nodes), defaultdict[Node, list[Array]](list)
        for feed in self.samples.read("Measuring drift") if self._means else ():
            expected = self._run({**feed, **self._floats})
            targets = {target.name: expected[mean] for mean, target in self._means.values()}
            results = self._run({**feed, **self._floats, **changes, **targets, self._steadying.name: np.array(True)})
            for node, (mean, _) in self._means.items():
                if node in nodes and np.isfinite(drift := results[mean] - expected[mean]).all():
                    found[node].append(drift)
        return {node: _shrunk(np.array(drifts)) for node, drifts in found.items()}

    def _input(self, array: Array) -> Value:
        self._inputs.append(value := ops.input(f"fusewright.simulation.{len(self._inputs)}", array.shape, array.dtype))
        self._floats[value.name] = np.require(array, requirements="C")
        return value

    def _rounded(self, old: Value, x: Value) -> Value:
        scale, low, high = (ops.squeeze(ops.slice_axis(self._steps[old], 0, at, at + 1), 0) for at in range(3))
        return ops.where(scale > 0, ops.clip(ops.round(x / scale), low, high) * scale, x)

    def _steadied(self, adder: Node, x: Value) -> Value:
        if adder not in self._targets:
            return x
        (node, target), channel_axis = self._targets[adder], x.rank - 1 if adder.op is ops.add else 1
        mean = ops.reduce_mean(x, axes=[axis for axis in range(x.rank) if axis != channel_axis], keepdims=False)
        self._means[node] = mean, target
        return x + ops.along_axis(ops.where(self._steadying, target - mean, 0), channel_axis, x.rank)

    def _changes(self, parameters: Parameters) -> list[tuple[set[Node], str, Array]]:
        """What each further input becomes if any of some nodes works on integers."""
        changes = []
        for value, form in parameters.activations.items():
            steps = np.array([form.scale, *(code - int(form.zero_point) for code in form.limits)], np.float32)
            readers = self.plan.integer.intersection(self.plan.graph.users.get(value, ()))
            changes.append((readers or set(filter(None, [value.node])), self._steps[value].name, steps))
        for place, (codes, form) in parameters.constants.items():
            node, value = self._constants[place]
            changes.append(({node}, value.name, np.require(form.decode(codes), np.float32, "C")))
        return changes


def _of_nodes(changes: list[tuple[set[Node], str, Array]], nodes: Collection[Node]) -> dict[str, Array]:
    return {name: array for owners, name, array in changes if any(owner in nodes for owner in owners)}


def _shrunk(drifts: Array) -> Array:
    """The mean over the samples, less the share of it that their disagreement explains."""
    mean = drifts.mean(0)
    chance = drifts.var(0, ddof=1).sum() / len(drifts) if len(drifts) > 1 else np.inf
    return mean * max(1 - chance / (np.square(mean).sum() or 1), 0)
