"""The steps from which random graphs grow. They avoid what magnifies rounding errors without bound."""

import numpy as np
from random_graphs import SIZES, STEPS, Invalid

UNARY = ["Relu", "Sigmoid", "Tanh", "Neg", "Abs", "Erf", "Exp", "HardSwish", "LeakyRelu", "Elu", "Softplus", "Identity"]


def step(weight):
    return lambda function: STEPS.extend([function] * weight)


@step(4)
def unary(g, x):
    return g(g.choice(UNARY), x)


@step(8)
def binary(g, x):
    return g(g.choice(["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"]), *g.random.sample([x, g.operand(x)], 2))


@step(1)
def divide(g, x):
    return g("Div", x, g("Add", g("Abs", g.operand(x)), 0.5))


@step(1)
def clip(g, x):
    return g("Clip", x, g.choice([0.0, -1.0, 2.0]), g.choice([6.0, 1.0]))


@step(1)
def select(g, x):
    condition = g(g.choice(["Less", "GreaterOrEqual"]), "y", g.choice(["x", 0.0]))
    return g("Where", condition, *g.random.sample([x, g.operand(x)], 2))


@step(1)
def integers(g, x):
    n = g(g.choice(["Add", "Sub", "Mul", "Div", "Mod", "BitwiseXor"]), "n", np.int32(g.choice([3, -5, 2, 1])))
    return g("Add", x, g("Cast", g("Cast", n, to=g.choice([2, 3, 9])), to=1))


@step(4)
def transpose(g, x):
    rank = len(g.shape(x, 2))
    return g("Transpose", x, perm=g.random.sample(range(rank), rank))


@step(3)
def reshape(g, x):
    kept = [0] * g.random.randint(0, len(g.shape(x, 1)) - 1)
    return g("Reshape", x, kept + g.choice([[-1], [-1, 1], [1, -1], [-1, 2], [3, -1], [2, -1, 2]]))


@step(1)
def reshape_like(g, x):
    return g(g.choice(["Reshape", "Expand"]), x, g("Shape", g.choice(g.values)))


@step(1)
def unsqueeze(g, x):
    return g("Unsqueeze", x, [g.axis(x)])


@step(3)
def cut(g, x):
    bounds = g.choice([(0, 2, 1), (1, 99, 1), (0, -1, 1), (-3, 99, 2), (-1, -99, -1), (4, 0, -2), (0, 99, 1)])
    return g("Slice", x, [bounds[0]], [bounds[1]], [g.axis(x)], [bounds[2]])


@step(2)
def concatenate(g, x):
    parts = [x, *(g.choice([x, *g.values[-3:]]) for _ in range(g.random.randint(0, 2)))]
    return g("Concat", *g.random.sample(parts, len(parts)), axis=g.axis(x))


@step(1)
def gather(g, x):
    return g("Gather", x, g.choice([0, -1, [1, 0, 1], [[0, -1]], [0, 1]]), axis=g.axis(x))


@step(2)
def pad(g, x):
    rank = len(g.shape(x, 1))
    pads = [g.choice([0, 1, 2]) * (axis >= rank - 2) for _ in range(2) for axis in range(rank)]
    return g("Pad", x, pads, g.choice([0.0, 0.0, -1.5]), mode=g.choice(["constant", "constant", "edge", "reflect"]))


@step(1)
def tile(g, x):
    return g("Tile", x, [g.choice([1, 1, 2]) for _ in g.shape(x, 1)])


@step(3)
def reduce(g, x):
    op_type = g.choice(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceLogSumExp"])
    return g(op_type, x, g.axes(x), keepdims=int(g.chance(0.7)))


@step(2)
def along_an_axis(g, x):
    return g("CumSum", x, g.axis(x)) if g.chance(0.2) else g(g.choice(["Softmax", "LogSoftmax"]), x, axis=g.axis(x))


@step(4)
def dense(g, x):
    depth, width = g.fixed(x, -1), g.choice([*SIZES, 70])
    return g("MatMul", x, g.normal(depth, width) / depth**0.5)


@step(1)
def product_of_values(g, x):
    order = list(range(len(g.shape(x, 2))))
    scores = g("MatMul", x, g("Transpose", other := g.choice([x, *g.values]), perm=order[:-2] + order[:-3:-1]))
    return g("MatMul", g("Softmax", g("Mul", scores, 0.25)), other) if g.chance(0.6) else scores


def window(g, x, *names):
    axes = len(g.shape(x, 3)) - 2
    kernel = [g.choice([1, 2, 3, 3])] * axes if g.chance(0.7) else [g.choice([1, 2, 5]) for _ in range(axes)]
    pads = [g.random.randrange(taps) for taps in kernel * 2]
    return {"kernel_shape": kernel, "pads": pads, **{name: [g.choice([1, 1, 2]) for _ in kernel] for name in names}}


@step(8)
def convolve(g, x):
    attributes, channels = window(g, x, "strides", "dilations"), g.fixed(x, 1)
    groups = g.choice([1, 1, 1, channels, 2 - channels % 2])
    each = g.choice(SIZES if groups == 1 else [1, 1, 2, 3])
    op_type, shape = g.choice(
        [("Conv", (each * groups, channels // groups))] * 4 + [("ConvTranspose", (channels, each))]
    )
    weights = g.normal(*shape, *attributes["kernel_shape"]) / (2 * (channels // groups) ** 0.5)
    return g(op_type, x, weights, *[g.normal(each * groups)] * g.chance(0.6), group=groups, **attributes)


@step(3)
def pool(g, x):
    attributes = window(g, x, "strides")
    for array in g.arrays[x]:  # ONNX Runtime lets a window overhang a small input, where the standard does not.
        if any(size < taps for size, taps in zip(array.shape[2:], attributes["kernel_shape"], strict=True)):
            raise Invalid
    options = {} if g.chance(0.5) else {"count_include_pad": g.choice([0, 1])}
    return g("AveragePool" if options else "MaxPool", x, ceil_mode=g.choice([0, 0, 1]), **attributes, **options)


@step(1)
def resize(g, x):
    return g(
        "Resize", x, np.zeros(0), [1.0, 1.0] + [2.0] * (len(g.shape(x, 3)) - 2), mode=g.choice(["nearest", "linear"])
    )


@step(2)
def batch_norm(g, x):
    scale, bias, mean, spread = g.normal(4, g.fixed(x, 1))
    return g("BatchNormalization", x, scale, bias, mean, np.abs(spread) + 0.5)


@step(2)
def layer_norm(g, x):
    if g.chance(0.3):
        return g("LayerNormalization", x, *g.normal(2, g.fixed(x, -1)), epsilon=0.1)
    axes = g.axes(x)
    centred = g("Sub", x, g("ReduceMean", x, axes)) if g.chance(0.7) else x
    variance = g("ReduceMean", g("Pow", centred, 2.0), axes if g.chance(0.8) else g.axes(x))
    return g("Div", centred, g("Sqrt", g("Add", variance, 0.1)))


@step(2)
def gate(g, x):
    if g.chance(0.5):
        return g("Mul", g("Mul", x, 0.5), g("Add", g("Erf", g("Div", x, g.choice([2**0.5, 1.4]))), 1.0))
    return g("Mul", x, g("Sigmoid", g.choice([x, x, *g.values])))
