"""A boundary that fusion does not cross."""

from __future__ import annotations

from fusewright.ir import TensorType, Value, primitive
from fusewright.kernels.elementwise import elements
from fusewright.kernels.language import flatten
from fusewright.kernels.work import Work, kernel


@primitive
def stored(x: Value) -> TensorType:
    """`x`, computed into memory in its own order."""
    return x.tensor


@kernel(stored, epilogue=False)
def store(work: Work) -> None:
    for at in elements(work.machine, work.shape, cost=8):
        work.write(flatten(at, work.shape), work.inputs[0][at])
