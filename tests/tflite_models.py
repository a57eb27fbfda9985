"""Small TFLite models, and the answers of TFLite Micro and LiteRT for them."""

import copy
from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers
from tflite_micro.python.tflite_micro import runtime

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4


@dataclass
class Tensor:
    index: int
    shape: tuple
    dtype: np.dtype
    scale: object
    given: object = None

    def example(self, random):
        return random_array(random, self.shape, self.dtype) if self.given is None else self.given


def random_array(random, shape, dtype):
    if np.dtype(dtype).kind == "f":
        return (random.standard_normal(shape) * 2).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


class Builder:
    """Activations have this `dtype`. Quantised ones get arbitrary scales, and zero points if they have 8 bits."""

    def __init__(self, dtype, seed=0):
        self.dtype, self.random = np.dtype(dtype), np.random.default_rng(seed)
        self.quantised = self.dtype.kind != "f"
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()])
        self.inputs = []

    def tensor(self, shape, dtype=None, *, reach=4.0, scale=None, zero=None, data=None, axis=0, like=None, state=False):
        """`reach` is roughly the largest real value."""
        index, own = len(self.graph.tensors), dtype is None
        dtype = self.dtype if own else np.dtype(dtype)
        entry = schema.TensorT(list(shape), getattr(schema.TensorType, dtype.name.upper()), name=f"t{index}")
        entry.isVariable = state
        if like:
            entry.quantization, scale = self.graph.tensors[like.index].quantization, like.scale
        elif dtype.kind == "i" and (own or scale is not None):
            if scale is None:
                scale = reach / np.iinfo(dtype).max * self.random.uniform(0.7, 1.4)
            if zero is None:
                zero = int(self.random.integers(-40, 40)) if dtype == np.int8 else 0
            scales = np.ravel(scale).tolist()
            entry.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=[zero] * len(scales), quantizedDimension=axis
            )
        if data is not None:
            entry.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(np.frombuffer(np.asarray(data, dtype).tobytes(), np.uint8)))
        self.graph.tensors.append(entry)
        return Tensor(index, tuple(shape), dtype, scale)

    def entry(self, tensor):
        """The file's table for a tensor, to change it."""
        return self.graph.tensors[tensor.index]

    def handle(self, name):
        handle = self.tensor([], np.int32)
        self.entry(handle).type = schema.TensorType.RESOURCE
        return self.add("VAR_HANDLE", [], handle, "VarHandle", sharedName=name)

    def subgraph(self, build):
        """Adds a subgraph whose outputs are what `build(builder)` returns, and gives its index."""
        inner = copy.copy(self)
        inner.graph, inner.inputs = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[]), []
        self.model.subgraphs.append(inner.graph)
        index, outputs = len(self.model.subgraphs) - 1, build(inner)
        inner.graph.outputs = [tensor.index for tensor in outputs]
        return index

    def floats(self, data):
        return self.tensor(np.shape(data), np.float32, data=data)

    def input(self, *shape, **options):
        self.inputs.append(self.tensor(shape, **options))
        self.graph.inputs.append(self.inputs[-1].index)
        return self.inputs[-1]

    def given(self, data, dtype=np.int32):
        """An input that is always fed this."""
        tensor = self.input(*np.shape(data), dtype=dtype)
        tensor.given = np.array(data, dtype)
        return tensor

    def integers(self, data):
        return self.tensor(np.shape(data), np.int32, data=data)

    def weights(self, *shape, axis=None, reach=0.3):
        """With `axis`, each position along it has its own scale."""
        if not self.quantised:
            return self.tensor(shape, data=self.random.uniform(-reach, reach, shape))
        scale = reach / 127 * self.random.uniform(0.5, 1, () if axis is None else shape[axis])
        return self.tensor(
            shape, np.int8, scale=scale, zero=0, axis=axis or 0, data=self.random.integers(-127, 128, shape)
        )

    def bias(self, length, x, weights, dtype=None):
        real = self.random.uniform(-1, 1, length)
        if not self.quantised:
            return self.tensor([length], data=real)
        scale = np.float32(x.scale) * np.float32(weights.scale)
        dtype = dtype or (np.int64 if self.dtype == np.int16 else np.int32)
        return self.tensor([length], dtype, scale=scale, data=real / scale)

    def add(self, kind, inputs, outputs, table=None, **options):
        """The last operator that is added gives the model's outputs."""
        code = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        self.model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code))
        self.graph.outputs = [tensor.index for tensor in (outputs if isinstance(outputs, list) else [outputs])]
        operator = schema.OperatorT(
            len(self.model.operatorCodes) - 1, [tensor.index if tensor else -1 for tensor in inputs], self.graph.outputs
        )
        if code == schema.BuiltinOperator.CUSTOM:
            self.model.operatorCodes[-1].customCode = kind
            raw = options.get("raw") or (flexbuffers.Dumps(options) if options else b"")
            operator.customOptions = np.frombuffer(raw, np.uint8)
        elif table:
            union = "" if hasattr(schema.BuiltinOptions, f"{table}Options") else "2"
            number = getattr(getattr(schema, f"BuiltinOptions{union}"), f"{table}Options")
            setattr(operator, f"builtinOptions{union}Type", number)
            setattr(operator, f"builtinOptions{union}", getattr(schema, f"{table}OptionsT")(**options))
        self.graph.operators.append(operator)
        return outputs

    def bytes(self):
        packer = flatbuffers.Builder()
        packer.Finish(self.model.Pack(packer), b"TFL3")
        return bytes(packer.Output())

    def save(self, folder):
        (path := folder / "model.tflite").write_bytes(self.bytes())
        return path

    def feed(self):
        return {f"t{x.index}": x.example(self.random) for x in self.inputs}

    def run_micro(self, feed):
        return self.micro()(feed)

    def micro(self):
        """A function from a feed to the outputs, which keeps its state."""
        interpreter = runtime.Interpreter.from_bytes(self.bytes(), arena_size=2**22)

        def run(feed):
            for position, array in enumerate(feed.values()):
                interpreter.set_input(array, position)
            interpreter.invoke()
            return [interpreter.get_output(position).copy() for position in range(len(self.graph.outputs))]

        return run

    def litert(self, kernels=OpResolverType.BUILTIN_REF):
        """The same with LiteRT. The inputs take the shapes of the first feed."""
        interpreter = Interpreter(model_content=self.bytes(), experimental_op_resolver_type=kernels, num_threads=1)

        def run(feed):
            for details, array in zip(interpreter.get_input_details(), feed.values(), strict=True):
                if tuple(details["shape"]) != array.shape:
                    interpreter.resize_tensor_input(details["index"], array.shape)
            if not calls:
                interpreter.allocate_tensors()
            calls.append(feed)
            for index, array in zip(self.graph.inputs, feed.values(), strict=True):
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            return [interpreter.get_tensor(index) for index in self.graph.outputs]

        calls = []
        return run
