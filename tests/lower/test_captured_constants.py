import numpy as np
import pytest
from support import assert_close

import fusewright as fw
from fusewright import ops
from fusewright.lower import lower
from fusewright.machine import host

WEIGHTS = np.random.default_rng(0).integers(-99, 99, (2, 64, 96), np.int8)
X = np.random.default_rng(1).integers(0, 255, (3, 64), np.uint8)


@pytest.mark.parametrize("kind", ["loop", "branch"])
def test_a_part_of_a_shared_weight_is_packed_at_compile_time(kind):
    x, flag = ops.input("x", X.shape, np.uint8), ops.input("flag", [], np.bool_)
    shared = ops.constant(WEIGHTS)
    first, second = (ops.gather(shared, np.int64(number)) for number in range(2))
    if kind == "loop":
        (y,) = ops.while_loop(lambda _: (flag, ops.integer_matmul(x, first, None, None)), [], 2)
    else:
        (y,) = ops.if_else(flag, *(lambda b=b: ops.integer_matmul(x, b, None, None) for b in (first, second)))
    graph = fw.Graph([x, flag], y)
    bodies = [body for step in lower(graph, host()).steps for body in step.bodies.values()]
    assert bodies and all(value.size < first.size for body in bodies for step in body.steps for value in step.outputs)
    products, model = X.astype(np.int32) @ WEIGHTS, fw.compile(graph)
    assert_close(model(X, True), products[[0, 0]] if kind == "loop" else products[0])
    assert_close(model(X, False), products[:1] if kind == "loop" else products[1])
