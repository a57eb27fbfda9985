"""Every kernel, by its op."""

from fusewright.kernels import (
    attention,
    convolution,
    depthwise,
    matmul,
    recurrent,
    reductions,
    rows,
    sequential,
    winograd,
)
from fusewright.kernels.work import KERNELS

__all__ = [
    "KERNELS",
    "attention",
    "convolution",
    "depthwise",
    "matmul",
    "recurrent",
    "reductions",
    "rows",
    "sequential",
    "winograd",
]
