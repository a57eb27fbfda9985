"""Helpers that tests of every subject share."""

import contextlib
import os

import numpy as np
import pytest

import fusewright as fw
from fusewright.ops.quantisation import Quantisation

TARGETS = ["interpreter", "cpu"]


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_close(got, want, tolerance=1e-5):
    """Shapes, dtypes and integers must be equal. Floats may differ by `tolerance` of the largest finite value."""
    want = np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if "float" not in want.dtype.name:
        return np.testing.assert_array_equal(got, want)
    got, want = got.astype(np.float64), want.astype(np.float64)
    largest = np.abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * largest)


def run(source, feed, target="cpu", **options):
    """The outputs of a graph or an ONNX model, in order."""
    return list(fw.compile(source, target=target, **options).run(feed).values())


def run_onnxruntime(model, feed):
    """The outputs of an ONNX model or file under ONNX Runtime, with its optimisations off."""
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if hasattr(model, "SerializeToString") else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, feed)


def symlink(link, target):
    """Skips the test where it cannot be made. Windows asks for a privilege, and Wine 8 only pretends to make it."""
    with contextlib.suppress(*[OSError] * (os.name == "nt")):
        os.symlink(target, link)
    if not os.path.islink(link):
        pytest.skip("symbolic links cannot be made here")


def saturated(steps, dtype, zero_point=0, low=None, high=None):
    """The codes that lie so many steps from the zero point."""
    return Quantisation(np.array(1.0), np.array(zero_point, dtype)).saturate(steps, low, high)
