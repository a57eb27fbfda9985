"""Every kernel, by its op. Importing a module registers its kernels."""

from fusewright.kernels import recurrent, scatter
from fusewright.kernels.attention import flash
from fusewright.kernels.classical import lookup, support_vectors, trees
from fusewright.kernels.context import KERNELS
from fusewright.kernels.conv import depthwise, direct, im2col, planar, planar_depthwise
from fusewright.kernels.conv.winograd import kernel
from fusewright.kernels.gemm import driver
from fusewright.kernels.reduce import cumulative, reductions, softmax_and_norms
from fusewright.kernels.selection import extremes, sorting

__all__ = [
    "KERNELS",
    "depthwise",
    "direct",
    "driver",
    "flash",
    "im2col",
    "kernel",
    "lookup",
    "planar",
    "planar_depthwise",
    "recurrent",
    "reductions",
    "cumulative",
    "extremes",
    "scatter",
    "sorting",
    "softmax_and_norms",
    "support_vectors",
    "trees",
]
