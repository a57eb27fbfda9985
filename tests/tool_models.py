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


def with_branch():
    """Only the `then` branch has a product, and it runs if the first input is true."""
    text = """choice (bool flag, float[4, 8] x) => (float[4, 8] y) {
        y = If (flag) <
            then_branch = yes () => (float[4, 8] a) {
                wide = MatMul(x, up) \n bent = Tanh(wide) \n a = MatMul(bent, down)
            },
            else_branch = no () => (float[4, 8] b) { b = Neg(x) }
        >
    }"""
    return parsed(text, up=normal(8, 64), down=normal(64, 8))


def decoder(layers):
    """Attention over a cache and a gated MLP in each layer, with the names that exporters give a cache."""
    cache = "float[1, 2, {}, 4] {}_{}_{}"
    pasts, presents = (
        ", ".join(cache.format(length, name, layer, part) for layer in range(layers) for part in ("key", "value"))
        for length, name in (("past", "past"), ("total", "present"))
    )
    body = """
        n{0} = LayerNormalization(x{0}, gain{0})
        q{0} = MatMul(n{0}, wq{0}) \n qs{0} = Reshape(q{0}, heads) \n qh{0} = Transpose <perm = [0, 2, 1, 3]> (qs{0})
        k{0} = MatMul(n{0}, wk{0}) \n ks{0} = Reshape(k{0}, heads) \n kh{0} = Transpose <perm = [0, 2, 1, 3]> (ks{0})
        v{0} = MatMul(n{0}, wv{0}) \n vs{0} = Reshape(v{0}, heads) \n vh{0} = Transpose <perm = [0, 2, 1, 3]> (vs{0})
        present_{0}_key = Concat <axis = 2> (past_{0}_key, kh{0})
        present_{0}_value = Concat <axis = 2> (past_{0}_value, vh{0})
        kt{0} = Transpose <perm = [0, 1, 3, 2]> (present_{0}_key)
        s{0} = MatMul(qh{0}, kt{0}) \n m{0} = Mul(s{0}, attention_mask) \n p{0} = Softmax(m{0})
        a{0} = MatMul(p{0}, present_{0}_value)
        at{0} = Transpose <perm = [0, 2, 1, 3]> (a{0}) \n af{0} = Reshape(at{0}, flat) \n r{0} = Add(x{0}, af{0})
        u{0} = MatMul(r{0}, wu{0}) \n g{0} = Sigmoid(u{0}) \n h{0} = Mul(u{0}, g{0}) \n x{1} = Add(r{0}, h{0})
    """
    nodes = "".join(body.format(layer, layer + 1) for layer in range(layers))
    random = np.random.default_rng(0)
    shapes = {"gain": (8,), **dict.fromkeys(("wq", "wk", "wv", "wu"), (8, 8))}
    weights = {
        f"{name}{layer}": np.float32(random.normal(0, 0.3, shapes[name])) for name in shapes for layer in range(layers)
    }
    text = f"""decoder (float[1, new, 8] x0, float[1, total] attention_mask, {pasts})
        => (float[1, new, 8] x{layers}, {presents}) {{ {nodes} }}"""
    return parsed(text, heads=np.int64([0, 0, 2, 4]), flat=np.int64([0, 0, 8]), **weights)


def saved(model, path):
    onnx.save(model, path)
    return path
