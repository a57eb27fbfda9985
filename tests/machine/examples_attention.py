"""Examples of the variants of attention."""

import numpy as np
from support import normal
from variant_examples import example

from fusewright import ops


@example("mask_blocks")
def causal_mask():
    mask = np.where(np.tri(130), 0, -np.inf).astype(np.float32)
    return lambda x, mask: ops.attention(x, x, x, mask, scale=0.3), normal(1, 1, 130, 8), mask
