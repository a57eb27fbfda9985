"""Optimising a small graph, and checking it against the graph as it was written."""

import numpy as np
from support import assert_close, normal

import fusewright as fw
from fusewright import ops
from fusewright.evaluate import interpret
from fusewright.ir import Value

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0]


def optimised(function, *arrays, shapes=None, tolerance=1e-5, **options):
    """The optimised graph of `function`, which must give on `arrays` what the graph does without the rules."""
    inputs = [
        ops.input(f"x{place}", shapes[place] if shapes else array.shape, array.dtype)
        for place, array in enumerate(arrays)
    ]
    results = function(*inputs)
    graph = fw.Graph(inputs, [results] if isinstance(results, Value) else results)
    result = fw.optimize(graph, **options)
    feed = {value.name: array for value, array in zip(inputs, arrays, strict=True)}
    for got, want in zip(interpret(result, feed).values(), interpret(graph, feed).values(), strict=True):
        assert_close(got, want, tolerance)
    return result


def remaining(function, *arrays, **options):
    """The names of the ops that are left of `function`, in order and with spaces between."""
    nodes = optimised(function, *arrays, **options).nodes
    return " ".join(node.op.name for node in nodes if node.op is not ops.constant_op)


def wild(*shape):
    """Ordinary numbers, and at the end those that break careless algebra."""
    array = normal(*shape) * 3
    array.flat[-len(SPECIAL) :] = SPECIAL
    return array
