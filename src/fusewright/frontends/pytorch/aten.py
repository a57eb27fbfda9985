"""A functional FX graph of ATen ops, such as PyTorch's AOTAutograd makes, as a graph."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves, tree_map_only

from fusewright import ops
from fusewright.errors import Error, UnsupportedError
from fusewright.frontends.pytorch import elementwise, layers, movement  # noqa: F401  They fill the registry.
from fusewright.frontends.pytorch.registry import CONVERTERS
from fusewright.frontends.pytorch.tensors import NUMPY_DTYPES, as_array, memory_order
from fusewright.ir import HALF_FLOATS, Dimension, DType, Graph, Value, originating_from, symbol

Result: TypeAlias = Value | Dimension | list[Value]

PLACEMENT = ("device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory", "sparse_grad")
"""Keyword arguments whose effect shows in the result that PyTorch has inferred."""
NUMBER_DTYPES = {torch.SymInt: np.int64, torch.SymFloat: np.float64, torch.SymBool: np.bool_}


def read_aten(module: fx.GraphModule) -> Graph:
    """The graph takes and gives each tensor with its axes in `memory_order`, so that no strides need a copy.

    It has an input for each placeholder, of the same name, but for sizes that some tensor's shape repeats.
    """
    reader = Reader(module.graph.find_nodes(op="placeholder"))
    for node in module.graph.nodes:
        if node.op == "get_attr":
            reader.results[node] = ops.constant(as_array(getattr(module, node.target)).copy())
        elif node.op == "call_function":
            reader.convert(node)
    results = {
        node.name: ops.transpose(reader.results[node], permutation=memory_order(node.meta["val"]))
        for node in module.graph.output_node().all_input_nodes
    }
    return Graph(reader.inputs, results)


def why_unsupported(node: fx.Node) -> str | None:
    """None if this call can be converted, which is found by converting it alone."""
    try:
        result = Reader(node.all_input_nodes).convert(node)
    except Error as problem:
        return str(problem)
    if isinstance(result, list) and any(user.args[1] >= len(result) for user in node.users):  # type: ignore[operator]
        return "only its first result can be computed"
    return None


class Reader:
    def __init__(self, placeholders: Sequence[fx.Node]) -> None:
        self.inputs: list[Value] = []
        self.results: dict[fx.Node, Result] = {}
        self.sizes: dict[object, Dimension] = {}
        """For each of PyTorch's symbolic sizes, the first size of ours that stood for it."""
        for node in sorted(placeholders, key=lambda node: not isinstance(node.meta.get("val"), torch.Tensor)):
            self.results[node] = self._input(node.name, node.meta.get("val"))

    def _input(self, name: str, traced: object) -> Result:
        if isinstance(traced, torch.Tensor):
            dtype, order = _dtype(traced), memory_order(traced)
            shape = [self._size(size, symbol(f"{name}_{axis}")) for axis, size in enumerate(traced.shape)]
            self.inputs.append(ops.input(name, [shape[axis] for axis in order], dtype))
            return ops.transpose(self.inputs[-1], permutation=np.argsort(order).tolist())
        if type(traced) is int or isinstance(traced, torch.SymInt):
            if (known := self._known(traced)) is not None:
                return known
            self.inputs.append(ops.input(name, (), np.int64))
            return self._size(traced, ops.as_size(self.inputs[-1], signed=True))
        if type(traced) not in NUMBER_DTYPES:
            raise UnsupportedError(f"it takes a {type(traced).__name__}")
        self.inputs.append(ops.input(name, (), NUMBER_DTYPES[type(traced)]))
        return self.inputs[-1]

    def _known(self, size: int | torch.SymInt) -> Dimension | None:
        if not isinstance(size, torch.SymInt):
            return size
        return int(size.node.expr) if size.node.expr.is_number else self.sizes.get(size.node.expr)

    def _size(self, size: int | torch.SymInt, ours: Dimension) -> Dimension:
        known = self._known(size)
        return self.sizes.setdefault(size.node.expr, ours) if known is None else known  # type: ignore[union-attr]

    def convert(self, node: fx.Node) -> Result:
        with originating_from([node.name]):
            self.results[node] = self._call(node)
        return self.results[node]

    def _call(self, node: fx.Node) -> Result:
        traced = node.meta.get("val", ())
        if node.target is operator.getitem or node.target in elementwise.SIZE_ARITHMETIC:
            arguments = tree_map_only(fx.Node, self.results.__getitem__, node.args)
            if node.target is operator.getitem:
                return arguments[0][arguments[1]]
            if not isinstance(traced, (int, torch.SymInt)):
                raise UnsupportedError("it is arithmetic on floats")
            return self._size(traced, elementwise.SIZE_ARITHMETIC[node.target](*arguments))  # type: ignore[arg-type]
        namespace, _, name = str(node.target).partition(".")
        converter = CONVERTERS.get(name) or CONVERTERS.get(name.partition(".")[0])
        if converter is None or (
            namespace != "aten" and node.target is not torch.ops.prims.convert_element_type.default
        ):
            raise UnsupportedError("it has no converter")
        expected = tree_leaves(traced)
        dtype = _dtype(next(iter(expected), None))

        def operand(source: fx.Node) -> Result:
            item = self.results[source]
            if converter.promotes and isinstance(item, Value):
                return ops.as_dtype(item, np.float32 if dtype in HALF_FLOATS else dtype)
            return item

        arguments, named = tree_map_only(fx.Node, operand, (node.args, node.kwargs))
        signature = inspect.signature(converter.function)
        named = {key: item for key, item in named.items() if key not in PLACEMENT or key in signature.parameters}
        try:
            signature.bind(*arguments, **named)
        except TypeError:
            raise UnsupportedError("its converter does not take these arguments") from None
        made = converter.function(*arguments, **named)
        pairs = zip(tree_leaves(made), expected, strict=False)
        results = [self._like(value, tensor) for value, tensor in pairs]
        return results if isinstance(traced, (list, tuple)) else results[0]

    def _like(self, value: Value, traced: torch.Tensor) -> Value:
        """PyTorch knows more of the sizes than their formulas say, since it has guards on them."""
        if value.rank != traced.ndim:
            raise UnsupportedError(f"its converter gives {value.type}, and PyTorch {traced.ndim} axes")
        shape = tuple(map(self._size, traced.shape, value.shape))
        return ops.as_dtype(value if shape == value.shape else ops.assume_shape(value, shape=shape), _dtype(traced))


def _dtype(traced: object) -> DType:
    if not isinstance(traced, torch.Tensor) or traced.device.type != "cpu" or traced.layout != torch.strided:
        raise UnsupportedError("it does not work on dense tensors on the CPU")
    if traced.dtype not in NUMPY_DTYPES:
        raise UnsupportedError(f"it works on {traced.dtype}")
    if free_unbacked_symbols(traced):
        raise UnsupportedError("its sizes depend on data")
    return NUMPY_DTYPES[traced.dtype]
