"""Fused reads of a concatenation or a padding, by lanes that do not step forward by one."""

import numpy as np
import pytest
from support import normal

import fusewright as fw
from fusewright import ops

JOINS = {
    "concatenate": (lambda x: ops.concatenate(x, -x, axis=1), lambda x: np.concatenate([x, -x], 1)),
    "pad": (lambda x: ops.pad(x, low=(0, 0), high=(0, 40)), lambda x: np.pad(x, [(0, 0), (0, 40)])),
}
READS = {
    "reflected": (
        lambda x: ops.pad(x, low=(0, 19), high=(0, 19), mode="reflect"),
        lambda x: np.pad(x, [(0, 0), (19, 19)], "reflect"),
    ),
    "strided": (lambda x: ops.slice(x, starts=(0, 1), sizes=(3, 19), steps=(1, 2)), lambda x: x[:, 1:39:2]),
    "reversed": (lambda x: ops.slice(x, starts=(0, 35), sizes=(3, 33), steps=(1, -1)), lambda x: x[:, 35:2:-1]),
}


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("read", READS)
def test_lanes_that_all_lie_in_one_part_keep_their_stride(join, read):
    x, array = ops.input("x", [3, 40]), normal(3, 40)
    model = fw.compile(fw.Graph([x], READS[read][0](JOINS[join][0](x))), optimize=False)
    np.testing.assert_array_equal(model(array), READS[read][1](JOINS[join][1](array)))
