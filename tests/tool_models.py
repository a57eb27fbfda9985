"""Small ONNX models for the tests of the tools and the commands."""

import numpy as np
import onnx
import onnx.parser
from support import normal


def parsed(text, **weights):
    """A model in ONNX's text form. Each node is named after its op and its first result."""
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 18, "acme": 1]>\n' + text)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    for node in model.graph.node:
        node.name = f"{node.op_type}_{node.output[0]}"
    return model


def cnn(**scales):
    """Two convolutions and a dense layer, for any batch. `scales` multiply the weights of those names."""
    shapes = {"w1": (4, 3, 3, 3), "b1": (4,), "w2": (6, 4, 3, 3), "w3": (6, 5), "b3": (5,)}
    weights = {name: normal(*shape) * np.float32(0.3 * scales.get(name, 1)) for name, shape in shapes.items()}
    weights["b3"] *= np.float32(1e-3)
    text = """cnn (float[batch, 3, 8, 8] image) => (float[batch, 5] scores) {
        c1 = Conv <pads = [1, 1, 1, 1]> (image, w1, b1)
        r1 = Relu(c1)
        c2 = Conv(r1, w2)
        t2 = Tanh(c2)
        pooled = GlobalAveragePool(t2)
        flat = Flatten(pooled)
        product = MatMul(flat, w3)
        logits = Add(product, b3)
        scores = Softmax(logits)
    }"""
    return parsed(text, **weights)


def embedder():
    text = """embedder (int64[batch, length] ids, int64[batch, length] kinds, int64[batch, length] mask)
        => (float[batch, length, 4] vectors) {
        words = Gather(table, ids)
        narrow = Cast <to = 6> (kinds)
        sorts = Gather(sorts_table, narrow)
        both = Add(words, sorts)
        weights = Cast <to = 1> (mask)
        column = Unsqueeze(weights, last)
        vectors = Mul(both, column)
    }"""
    return parsed(text, table=normal(50, 4), sorts_table=normal(2, 4), last=np.int64([2]))


def with_unknown_op():
    return parsed("odd (float[2, 3] x) => (float[2, 3] y) { a = Relu(x) \n b = acme.Mystery(a) \n y = Neg(b) }")


def saved(model, path):
    onnx.save(model, path)
    return path
