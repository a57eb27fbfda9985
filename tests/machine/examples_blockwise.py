"""A layer for the block-scaled microkernel, with a last block, a last tile and a last panel that are not full."""

import numpy as np
from machines import integers
from support import normal
from variant_examples import example

from fusewright import ops


@example("block_scaled")
def _():
    codes, scales = integers(np.int8, 70, 83), np.exp(normal(3, 83)) / 1000
    return lambda x: ops.block_matmul(x, codes, scales, block_size=32), normal(29, 70)
