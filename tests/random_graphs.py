"""Seeded random ONNX graphs with odd sizes, symbolic sizes and shared values.

A step proposes a few nodes, and they stay if ONNX Runtime can run them on both feeds. So validity and the
expected values owe nothing to Fusewright.
"""

import random

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper
from support import run_onnxruntime

SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33]
STEPS = []


class Invalid(Exception):
    pass


def model_of(nodes, ports, outputs, constants):
    inputs = [helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(t), s) for name, t, s in ports]
    results = [ValueInfoProto(name=name) for name in outputs]
    tensors = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "random", inputs, results, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


class RandomGraph:
    """`model` gives `expected[i]` on `feeds[i]`. Calling the object adds a node."""

    def __init__(self, seed, steps=8):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.constants, self.arrays = [], {}, {}
        ports = self._inputs()
        self.feeds = [{name: self.arrays[name][index] for name, _, _ in ports} for index in range(2)]
        self.values = [name for name, dtype, _ in ports if dtype == np.float32]
        while len(self.values) < steps + 2:
            count = len(self.nodes)
            try:
                self.values.append(self.choice(STEPS)(self, self.choice(self.values[-1:] * 6 + self.values)))
            except Invalid:
                del self.nodes[count:]
        made = [node.output[0] for node in self.nodes]
        read = {name for node in self.nodes for name in node.input}
        outputs = [name for name in made if name not in read or self.chance(0.05)]
        used = {name: array for name, array in self.constants.items() if name in read}
        self.model = model_of(self.nodes, ports, outputs, used)
        self.expected = [[self.arrays[name][index] for name in outputs] for index in range(2)]

    def _inputs(self):
        pairs = [self.random.sample(SIZES[1:-1], 2) for _ in range(self.choice([1, 2, 3, 3, 4, 4, 4]))]
        pairs = [pair if self.chance(0.3) else [self.choice(SIZES[: 24 - 3 * len(pairs)])] * 2 for pair in pairs]
        declared = [a if a == b else f"size_{axis}" for axis, (a, b) in enumerate(pairs)]
        for name in ("x", "y"):
            self.arrays[name] = [self.normal(*shape) for shape in zip(*pairs, strict=True)]
        extremes = np.array([-(2**31), 2**31 - 1, -7, -1, 0, 1, 5, 1000], np.int32)
        self.arrays["n"] = [self.numbers.choice(extremes, array.shape) for array in self.arrays["x"]]
        return [(name, arrays[0].dtype, declared) for name, arrays in self.arrays.items()]

    def __call__(self, op_type, *inputs, **attributes):
        names = [item if isinstance(item, str) else self._constant(item) for item in inputs]
        node = helper.make_node(op_type, names, [f"{op_type}_{len(self.arrays)}"], **attributes)
        ports = [(name, self.arrays[name][0].dtype, None) for name in dict.fromkeys(names)]
        model = model_of([node], ports, node.output, {})
        try:
            results = [run_onnxruntime(model, {name: self.arrays[name][i] for name in names})[0] for i in range(2)]
        except Exception as problem:  # ONNX Runtime's errors have no common base.
            raise Invalid from problem
        for result in results:
            tame = result.dtype != np.float32 or (np.abs(result) < 300).all()
            if not (tame and 0 < result.size < 50_000 and result.ndim == results[0].ndim < 6):
                raise Invalid
        self.arrays[node.output[0]] = results
        self.nodes.append(node)
        return node.output[0]

    def _constant(self, data):
        array, name = np.asarray(data), f"constant_{len(self.arrays)}"
        self.constants[name] = array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.arrays[name] = [array, array]
        return name

    def choice(self, items):
        return self.random.choice(list(items))

    def chance(self, probability):
        return self.random.random() < probability

    def normal(self, *shape):
        return np.asarray(self.numbers.standard_normal(shape), np.float32)

    def shape(self, x, least_rank=0):
        """None stands for a size that differs between the feeds."""
        first, second = (array.shape for array in self.arrays[x])
        if len(first) < least_rank:
            raise Invalid
        return [a if a == b else None for a, b in zip(first, second, strict=True)]

    def fixed(self, x, axis):
        if (size := self.shape(x, axis + 1 if axis >= 0 else -axis)[axis]) is None:
            raise Invalid
        return size

    def axis(self, x):
        rank = len(self.shape(x, 1))
        return self.random.randrange(-rank, rank)

    def axes(self, x):
        rank = len(self.shape(x, 1))
        return sorted(self.random.sample(range(rank), self.random.randint(1, min(rank, 3))))

    def operand(self, x):
        """A constant that broadcasts with `x`, or another value, which may not."""
        if self.chance(0.4):
            return self.choice(self.values)
        shape = [size if size and self.chance(0.4) else 1 for size in self.shape(x)][self.random.randint(0, 3) :]
        return np.full(shape, self.choice([0.0, 1.0, -1.0, 0.5])) if self.chance(0.3) else self.normal(*shape)
