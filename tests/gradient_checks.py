"""Finite differences: the oracle for the gradient of any op."""

import numpy as np
from support import assert_close, normal, run

import fusewright as fw
from fusewright import ops


def graph_of(function, arrays, shapes=None):
    """A graph that applies `function` to inputs named a, b, c..., and a feed of `arrays` for it."""
    feed = dict(zip("abcdefgh", map(np.asarray, arrays), strict=False))
    declared = shapes or [array.shape for array in feed.values()]
    inputs = [ops.input(name, shape, feed[name].dtype) for name, shape in zip(feed, declared, strict=True)]
    return fw.Graph(inputs, function(*inputs)), feed


def evaluate(function, *arrays, shapes=None, target="interpreter"):
    """The results of `function` on arrays: one array, or a list."""
    results = run(*graph_of(function, arrays, shapes), target, optimize=False)
    return results[0] if len(results) == 1 else results


def check_gradients(graph, feed, order=1, tolerance=1e-6):
    """Compare the gradients of a float64 graph's last output with central differences along random directions."""
    of, names = list(graph.outputs)[-1], [value.name for value in graph.inputs if value.dtype == np.float64]
    forward = fw.compile(graph, target="interpreter", optimize=False)
    seed = normal(*forward.run(feed)[of].shape, seed=order, dtype=np.float64)
    backward, seeded = fw.grad(graph, of=of, wrt=names, seed=f"seed_{order}"), {**feed, f"seed_{order}": seed}
    gradients = run(backward, seeded, "interpreter", optimize=False)[len(graph.outputs) :]
    for name, gradient in zip(names, gradients, strict=True):
        assert (gradient.shape, gradient.dtype) == (feed[name].shape, np.float64)
        for trial in range(2):
            step = normal(*gradient.shape, seed=10 + trial, dtype=np.float64) * 1e-6
            above, below = (forward.run({**feed, name: np.asarray(feed[name] + sign * step)})[of] for sign in (1, -1))
            want = np.sum((above - below) * seed) / 2e-6
            np.testing.assert_allclose(np.sum(gradient * step) / 1e-6, want, tolerance, tolerance, err_msg=name)
    if order > 1:
        parts = list(backward.outputs.values())[len(graph.outputs) :]
        joined = ops.concatenate(*(ops.reshape(part, shape=[part.size]) for part in parts), axis=0)
        check_gradients(backward.replace(outputs={"joined": joined}), seeded, order - 1, tolerance)


def check_against_interpreter(graph, feed, target):
    for got, want in zip(run(graph, feed, target), run(graph, feed, "interpreter", optimize=False), strict=True):
        assert_close(got, want, 1e-4)
