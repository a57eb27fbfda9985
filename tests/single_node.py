"""Models of one ONNX node, compared with ONNX Runtime."""

from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper
from support import assert_close, run, run_onnxruntime


@dataclass
class Fixed:
    """An input that the model holds as an initializer."""

    array: np.ndarray


def fixed(data, dtype=None):
    return Fixed(np.asarray(data, dtype))


def integers(low, high, *shape, dtype=np.int64, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def single_node(op_type, *inputs, opset=19, outputs=1, symbolic=(), **attributes):
    """The model and its feed. `symbolic` lists the axes of the fed inputs whose sizes the model does not state."""
    domain, _, op_type = op_type.rpartition(":")
    names = ["" if item is None else f"input_{position}" for position, item in enumerate(inputs)]
    given = {name: item for name, item in zip(names, inputs, strict=True) if name}
    feed = {name: np.asarray(item) for name, item in given.items() if not isinstance(item, Fixed)}
    results = [f"output_{position}" for position in range(outputs)] if isinstance(outputs, int) else outputs
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            [None if axis in symbolic else size for axis, size in enumerate(array.shape)],
        )
        for name, array in feed.items()
    ]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        "single",
        declared,
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [numpy_helper.from_array(item.array, name) for name, item in given.items() if isinstance(item, Fixed)],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def results_of(target, *arguments, **options):
    return run(*single_node(*arguments, **options), target, strict=True)


def assert_like_onnxruntime(target, *arguments, tolerance=1e-5, **options):
    model, feed = single_node(*arguments, **options)
    for got, want in zip(run(model, feed, target, strict=True), run_onnxruntime(model, feed), strict=True):
        assert_close(got, want, tolerance)
