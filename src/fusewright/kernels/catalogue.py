"""Every kernel, by its op. Importing a module registers its kernels."""

from fusewright.kernels import recurrent
from fusewright.kernels.attention import flash
from fusewright.kernels.context import KERNELS
from fusewright.kernels.conv import depthwise, direct, im2col, planar
from fusewright.kernels.conv.winograd import kernel
from fusewright.kernels.gemm import driver
from fusewright.kernels.reduce import reductions, sequential, softmax_and_norms

__all__ = [
    "KERNELS",
    "depthwise",
    "direct",
    "driver",
    "flash",
    "im2col",
    "kernel",
    "planar",
    "recurrent",
    "reductions",
    "sequential",
    "softmax_and_norms",
]
