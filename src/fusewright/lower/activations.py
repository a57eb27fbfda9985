"""Chains of activations that have a shorter spelling as one scalar function."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.ir import Node, TensorType, Value, primitive
from fusewright.kernels.scalar import mathematics
from fusewright.kernels.scalar.table import LONG_OPS, spells
from fusewright.machine.variants import variant

MISH = variant("mish", "Computes the gate of Mish, tanh(softplus(x)), with one exponential.")


@primitive
def mish_gate(x: Value) -> TensorType:
    return x.tensor


mish_gate.elementwise = True
spells(mish_gate)(mathematics.tanh_of_softplus)
LONG_OPS.add(mish_gate)


def lower_tanh(node: Node, x: Value) -> Value | None:
    is_gate = x.op is ops.softplus and x.dtype == np.float32
    return mish_gate(x.node.inputs[0]) if x.node and is_gate and MISH.chosen() else None
