"""Building the graph of `quantize` and `dequantize` nodes that a plan describes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np

from fusewright import ops
from fusewright.ir import Graph, Node, Value, rebuild
from fusewright.lower.qdq.rules import SLOPE_STEPS
from fusewright.transforms.quantize.parameters import Operand, Parameters
from fusewright.transforms.quantize.plan import Plan


def insert_quantisation(plan: Plan, parameters: Parameters) -> tuple[Graph, dict[Value, Value]]:
    """The quantised graph, and which of its values to compare with each value of the float graph."""

    def rounded(old: Value, new: Value) -> Value:
        form = parameters.activations[old]
        return form.dequantize(form.quantize(new))

    constants = {place: form.dequantize(codes) for place, (codes, form) in parameters.constants.items()}
    for node in plan.integer:
        if node.op is ops.leaky_relu and node.inputs[1].size != 1:
            constants[node, 1] = ops.constant(np.rint(node.inputs[1].constant * SLOPE_STEPS) / SLOPE_STEPS)
    return with_rounding(plan, rounded, constants)


def with_rounding(
    plan: Plan,
    rounded: Callable[[Value, Value], Value],
    constants: Mapping[Operand, Value],
    corrected: Callable[[Node, Value], Value] = lambda node, result: result,
    further_inputs: Sequence[Value] = (),
) -> tuple[Graph, dict[Value, Value]]:
    """The plan's graph with other `constants`, and with `rounded(old, new)` for each value that is stored as int8."""
    rounded, counterparts = cache(rounded), {value: value for value in plan.graph.inputs}
    done: set[Value] = set()

    def transform(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if node not in plan.integer:
            results = node.with_inputs(inputs).outputs
            counterparts.update(zip(node.outputs, results, strict=True))
            return results
        for position, old in enumerate(node.inputs):
            if old in plan.stored and old not in done:
                inputs[position] = rounded(old, inputs[position])
            inputs[position] = constants.get((node, position), inputs[position])
        result = counterparts[node.output] = corrected(node, node.with_inputs(inputs).output)
        if node.output in plan.stored:
            result = rounded(node.output, result)
            done.add(node.output)
            # A value on the range of a later one is clipped on purpose, which is no error.
            if plan.range_sources[node.output] is node.output or node.output in plan.graph.roots:
                counterparts[node.output] = result
        return [result]

    return rebuild(plan.graph, transform, inputs=[*plan.graph.inputs, *further_inputs]), counterparts
