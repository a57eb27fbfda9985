"""Small models in ONNX's text format, and comparisons of them with ONNX Runtime."""

import numpy as np
import onnx
from support import assert_close, run_onnxruntime

import fusewright as fw


def parse(text, opset=21, ir_version=10, domains=(), **initializers):
    """`text` is a graph without its name: `(float[2] x) => (y) { y = Relu(x) }`. Functions may follow it."""
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in domains)])
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> model {text}")
    for name, data in initializers.items():
        array = np.asarray(data)
        array = array.astype(np.float32) if array.dtype == np.float64 and array is not data else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def assert_like_onnxruntime(model, *feeds, target="interpreter", strict=True, tolerance=1e-5):
    """One compiled model must agree with ONNX Runtime on every feed."""
    compiled = fw.compile(model, target=target, strict=strict)
    for feed in feeds:
        feed = {name: item if isinstance(item, list) else np.asarray(item) for name, item in feed.items()}
        for got, want in zip(compiled.run(feed).values(), run_onnxruntime(model, feed), strict=True):
            for pair in zip(got, want, strict=True) if isinstance(want, list) else [(got, want)]:
                assert_close(*pair, tolerance)


def op_names(graph):
    return [node.op.name for node in graph.nodes if node.output.constant is None]
