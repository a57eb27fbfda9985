"""The scales and zero points of a plan's activations, and its weights and biases as integers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Node, Value
from fusewright.lower.qdq.scaled_integers import EXACT_IN_FLOAT32
from fusewright.ops.quantisation import Quantisation
from fusewright.transforms.quantize.calibration import Range
from fusewright.transforms.quantize.plan import Plan
from fusewright.transforms.quantize.products import Product

LARGEST_BIAS = EXACT_IN_FLOAT32 // 2
"""In steps. ONNX dequantises it to float32, and the CPU target rescales its sum with the products there."""

Operand: TypeAlias = tuple[Node, int]
"""A node, and a position among its inputs."""


class Encoded(NamedTuple):
    codes: Array
    quantisation: Quantisation


@dataclass(frozen=True)
class Parameters:
    activations: dict[Value, Quantisation]
    constants: dict[Operand, Encoded]


def choose_parameters(plan: Plan, ranges: Mapping[Value, Range], drifts: Mapping[Node, Array]) -> Parameters:
    """`drifts` are taken off the biases of their products."""
    activations = {
        value: Quantisation.covering(*ranges[source], np.int8) for value, source in plan.range_sources.items()
    }
    constants: dict[Operand, Encoded] = {}
    for node, product in plan.products.items():
        place, input_scale = plan.biases.get(node), activations[product.x].scale
        bias = place[0].inputs[place[1]].constant.ravel() - drifts.get(node, 0) if place else np.zeros(1)
        scale = _weight_scales(product, np.abs(bias) / input_scale, node in plan.last_products)
        form = Quantisation.by_axis(scale, np.zeros(scale.shape, np.int8), product.output_axis, product.weights.ndim)
        weights = constants[node, product.position] = Encoded(form.encode(product.weights), form)
        if place:
            channels = plan.statistics.channels.get((product.x, product.channel_axis or 0))
            if channels and node.op is not ops.conv_transpose:  # The bias undoes the mean effect of the weights' error.
                bias = bias - product.response(form.decode(weights.codes) - product.weights, channels.mean)
            sums = Quantisation(input_scale * scale, np.zeros((), np.int32))
            constants[place] = Encoded(sums.encode(bias.astype(np.float64)), sums)
    return Parameters(activations, constants)


def _weight_scales(product: Product, offsets: Array, is_last: bool) -> Array:
    """One for each output channel. `offsets` are the sizes of the biases over the scale of the input."""
    sizes = np.abs(product.weights)
    others = tuple(axis for axis in range(sizes.ndim) if axis != product.output_axis)
    finest = sizes.max(others) / 127
    scale = np.maximum(finest, offsets / LARGEST_BIAS)
    scale = np.where(scale > 1e-20, scale, max(scale.max(), 1e-20)).astype(np.float32)
    return _in_octaves(scale, 255 * sizes.sum(others) + offsets, scale > finest) if is_last else scale


def _in_octaves(scale: Array, reach: Array, is_dead: Array) -> Array:
    """The scales, raised to differ by powers of two, so that shifts give all the sums one scale exactly.

    `reach` over a scale bounds a channel's sums. A dead channel is raised until its shift fits 32 bits.
    """
    octaves = np.floor(np.log2(scale.max() / scale.astype(np.float64))).astype(int)
    spare_bits = max(29 - int(reach.max() / scale.max()).bit_length(), 0)
    return np.ldexp(scale.max(), -np.where(is_dead, np.minimum(octaves, spare_bits), octaves))
