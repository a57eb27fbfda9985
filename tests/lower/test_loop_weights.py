import numpy as np
import pytest
from support import assert_close, normal

import fusewright as fw
from fusewright import ops
from fusewright.lower import lower
from fusewright.machine import host


@pytest.mark.parametrize("steps", [0, 3])
def test_weights_that_are_inputs_are_packed_before_the_loop(steps):
    x, weights, count = ops.input("x", [5, 40]), ops.input("weights", [40, 40]), ops.input("count", [], np.int64)
    (y,) = ops.while_loop(lambda _, y: (True, ops.tanh(y @ ops.move_axis(weights, 0, 1))), [x], count)
    graph = fw.Graph([x, weights, count], y)
    (body,) = (step.bodies["body"] for step in lower(graph, host()).steps if step.bodies)
    assert all(value.size <= x.size for step in body.steps for value in step.outputs)
    want = normal(5, 40)
    for _ in range(steps):
        want = np.tanh(want @ (normal(40, 40) / 6).T)
    assert_close(fw.compile(graph)(normal(5, 40), normal(40, 40) / 6, steps), want)
