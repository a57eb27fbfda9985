"""The description of a machine, the kernel language, and the kernels written in it."""

from fusewright.kernels import attention, convolution, depthwise, matmul, recurrent, reductions, sequential, winograd
