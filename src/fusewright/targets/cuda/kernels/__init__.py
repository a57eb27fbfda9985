"""The GPU's loop nests."""

from fusewright.targets.cuda.kernels import attention, elementwise, products, recurrent, reductions, scatter, windows
from fusewright.targets.cuda.kernels.context import KERNELS
