"""From a parsed model to a graph, through a table of converters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fusewright import ops
from fusewright.errors import Error, GraphError, UnsupportedError
from fusewright.frontends.selection import Shapes, check_outputs, sizes_fixed_by, without_unused_inputs
from fusewright.frontends.tensorflow_common.failures import converting
from fusewright.frontends.tflite.model import Model, Operator, Tensor, parse
from fusewright.ir import Graph, Value, unknown
from fusewright.ir.dimensions import as_symbol

Converter = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {}


def converts(*kinds: str) -> Callable[[Converter], Converter]:
    """Decorates `converter(operator, *input_tensors)`, which returns a value for each output."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(kinds, converter))
        return converter

    return register


def read(path: Path, shapes: Shapes | None, outputs: Sequence[str] | None, signature: str | None = None) -> Graph:
    """The graph of a TFLite file. Its inputs have the sizes in the file, unless `shapes` resizes or names them."""
    model = parse(path, signature)
    results = model.outputs
    if outputs is not None:
        named = {tensor.name: tensor for tensor in model.tensors}
        check_outputs(outputs, named)
        results = [named[name] for name in outputs]
    operators = _needed(model.operators, results)
    if missing := sorted({operator.kind for operator in operators} - set(CONVERTERS)):
        raise UnsupportedError(f"{path} uses TFLite operators that are not supported: {', '.join(missing)}")
    _make_sources(model, shapes or {})
    for operator in operators:
        with converting(operator.kind, operator.output.name):
            _convert(operator)
    _check_made(results)
    ends = [tensor for tensor in (*model.inputs, *results) if tensor.quantised and tensor.scales.size == 1]
    graph = Graph(
        [tensor.value for tensor in model.inputs],
        {tensor.name: tensor.value for tensor in results},
        name=Path(path).stem,
        metadata={"quantisation": {tensor.name: (float(tensor.scale), tensor.zero_point) for tensor in ends}},
    )
    return graph if outputs is None else without_unused_inputs(graph)


def _needed(operators: Sequence[Operator], results: Sequence[Tensor]) -> list[Operator]:
    if not results:
        raise Error("the model has no outputs")
    wanted: set[Tensor | None] = set(results)
    kept = []
    for operator in reversed(operators):
        if wanted.intersection(operator.outputs):
            wanted.update(operator.inputs)
            kept.append(operator)
    return kept[::-1]


def _make_sources(model: Model, shapes: Shapes) -> None:
    for tensor in model.tensors:
        if tensor.is_state:
            tensor.value = ops.full(tensor.shape, tensor.zero_point, tensor.dtype)
        elif tensor.array is not None:
            tensor.value = ops.constant(tensor.array)
    # TFLite lets a caller resize any axis, so each is an unknown that defaults to the size in the file.
    free = {tensor.name: tuple(unknown(str(size)) for size in tensor.shape) for tensor in model.inputs}
    given: dict[Any, Any] = sizes_fixed_by(shapes, free)
    for tensor in model.inputs:
        shape = [given.get(as_symbol(size), old) for size, old in zip(free[tensor.name], tensor.shape, strict=True)]
        tensor.value = ops.input(tensor.name, shape, tensor.dtype)


def _check_made(tensors: Sequence[Tensor | None]) -> None:
    for tensor in tensors:
        if tensor is not None and not hasattr(tensor, "value"):
            raise GraphError(f"nothing gives the tensor {tensor.name!r} a value")


def _convert(operator: Operator) -> None:
    _check_made(operator.inputs)
    result = CONVERTERS[operator.kind](operator, *operator.inputs)
    for tensor, value in zip(operator.outputs, [result] if isinstance(result, Value) else result, strict=True):
        if value.dtype != tensor.dtype:
            raise GraphError(f"it gives {value.dtype.name}, but the file declares {tensor.dtype.name}")
        tensor.value, value.name = value, value.name or tensor.name
