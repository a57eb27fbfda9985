"""The phase of a spectrum, as PyTorch exports it.

Its exporters spell `atan2(y, x)` for negative `x` as `Where(y > 0, atan + pi, atan - pi)`, which is -pi where `y` is 0
and PyTorch gives pi. The first bin of a real signal's spectrum always has such a `y`. ONNX Runtime's rounding error
hides the fault, but our transform is exact there, and a vocoder that reads the phase would sound different.
"""

from __future__ import annotations

from fusewright import ops
from fusewright.ir import Value
from fusewright.ops.fourier import fourier_rows

REARRANGEMENTS = (ops.assume_shape, ops.cast, ops.concatenate, ops.gather, ops.reshape, ops.slice, ops.transpose)


def with_phase_of_pi(condition: Value, chosen: Value, otherwise: Value) -> Value:
    """The condition of a `Where`, changed to hold at 0 too if it picks the half turn of a spectrum's phase."""
    if not (condition.node and chosen.node and otherwise.node):
        return condition
    if (condition.op, chosen.op, otherwise.op) != (ops.less, ops.add, ops.subtract):
        return condition
    (zero, imaginary), angle = condition.node.inputs, chosen.node.inputs[0]
    is_phase = angle.op is ops.atan and otherwise.node.inputs[0] is angle and _is_from_spectrum(imaginary)
    return imaginary >= zero if is_phase and zero.constant is not None and not zero.constant.any() else condition


def _is_from_spectrum(value: Value) -> bool:
    while value.node and value.op in REARRANGEMENTS:
        value = value.node.inputs[0]
    return value.op is fourier_rows
