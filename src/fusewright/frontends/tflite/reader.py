"""From a file to a graph: its inputs, its outputs and its state."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fusewright import ops
from fusewright.errors import Error, GraphError, UnsupportedError
from fusewright.frontends.selection import RANK_CHANGES, Shapes, check_outputs, sizes_fixed_by, without_unused_inputs
from fusewright.frontends.tensorflow_common.operators import converting
from fusewright.frontends.tflite.conversion import is_supported, run
from fusewright.frontends.tflite.model import Model, Operator, Tensor, Variable, with_nested
from fusewright.frontends.tflite.parser import parse
from fusewright.ir import Graph, Value, unknown
from fusewright.ir.dimensions import as_symbol
from fusewright.ir.requirements import collecting
from fusewright.ir.state import with_state


def read(path: Path, shapes: Shapes | None, outputs: Sequence[str] | None, signature: str | None = None) -> Graph:
    """The graph of a TFLite file. Its inputs have the file's sizes, unless `shapes` changes or names them."""
    model = parse(path, signature)
    if signature is None and len(model.signatures) > 1:
        message = f"{path} has the signatures {model.signatures}. Without signature=, its first subgraph is read"
        warnings.warn(message, stacklevel=4)
    if any(tensor.open_axes for tensor in model.inputs.values()):
        # Some operators need a fixed size where the file leaves one open. Those models keep their stored sizes.
        with suppress(UnsupportedError, GraphError):
            graph = _graph(path, model, shapes, outputs)
            if not any(requirement.subject.startswith(RANK_CHANGES) for requirement in graph.requirements):
                return graph
        model = parse(path, signature)
        for tensor in model.inputs.values():
            tensor.open_axes = ()
    return _graph(path, model, shapes, outputs)


def _graph(path: Path, model: Model, shapes: Shapes | None, outputs: Sequence[str] | None) -> Graph:
    results = model.outputs
    if outputs is not None:
        named = {tensor.name: tensor for tensor in model.main.tensors} | results
        check_outputs(outputs, named)
        results = {name: named[name] for name in outputs}
    operators = _needed(model.main.operators, list(results.values()))
    if missing := sorted({item.kind for item in with_nested(operators) if not is_supported(item.kind)}):
        raise UnsupportedError(f"{path} uses TFLite operators that are not supported: {', '.join(missing)}")
    ends = {**model.inputs, **results}
    for name, tensor in ends.items():
        if tensor.refusal or tensor.imaginary:
            raise UnsupportedError(tensor.refusal or f"an input or output cannot be complex, but {name!r} is")
    inputs = _inputs(model.inputs, shapes or {})
    variables = list(dict.fromkeys(variable for operator in operators for variable in operator.writes))
    with collecting() as requirements:
        finished = run(operators)
        with converting("the model", path.name):
            values = {name: tensor.value for name, tensor in results.items()}
            if finished:
                values = {name: _held(results[name], value, finished, variables) for name, value in values.items()}
    scaled = {name: tensor for name, tensor in ends.items() if tensor.quantised and tensor.codes.per_tensor}
    metadata = {
        "quantisation": {name: (float(tensor.scale), tensor.zero_point) for name, tensor in scaled.items()},
        "stored_shapes": {name: tensor.shape for name, tensor in model.inputs.items() if tensor.open_axes},
    }
    graph = _with_variables(inputs, values, variables)
    graph = graph.replace(name=path.stem, metadata=graph.metadata | metadata, requirements=requirements)
    return graph if outputs is None else without_unused_inputs(graph)


def list_nodes(path: Path, signature: str | None = None) -> list[tuple[str, str, dict[str, object]]]:
    """The name, the kind and the options of each operator that the function runs, in its subgraphs too."""
    operators = with_nested(parse(Path(path), signature).main.operators)
    return [(operator.name, operator.kind, dict(operator.options)) for operator in operators]


def _needed(operators: Sequence[Operator], results: Sequence[Tensor]) -> list[Operator]:
    """Those that the results depend on, in this call or through a variable in a later one."""
    if not results:
        raise Error("the model has no outputs")
    wanted: set[Tensor | Variable] = {*results, *(tensor.variable for tensor in results if tensor.variable)}
    kept: set[Operator] = set()
    while True:
        count = len(kept)
        for operator in reversed(operators):
            if operator not in kept and not wanted.isdisjoint([*operator.outputs, *operator.writes]):
                kept.add(operator)
                used = [tensor for inner in with_nested([operator]) for tensor in inner.inputs if tensor]
                wanted.update(used, (tensor.variable for tensor in used if tensor.variable))
        if len(kept) == count:
            return [operator for operator in operators if operator in kept]


def _inputs(tensors: Mapping[str, Tensor], shapes: Shapes) -> list[Value]:
    """TFLite lets a caller resize any axis. One that `shapes` leaves alone is open only if the file says so."""
    free = {name: tuple(unknown(f"{name}[{axis}]") for axis in range(len(x.shape))) for name, x in tensors.items()}
    given = sizes_fixed_by(shapes, free)
    for name, tensor in tensors.items():
        shape = [
            given[symbol] if (symbol := as_symbol(size)) in given else size if axis in tensor.open_axes else stored
            for axis, (size, stored) in enumerate(zip(free[name], tensor.shape, strict=True))
        ]
        tensor.value = ops.input(name, shape, tensor.dtype)
    return [tensor.value for tensor in tensors.values()]


def _held(tensor: Tensor, value: Value, finished: Value, variables: list[Variable]) -> Value:
    """An output of a call that may end early. It then stays what the last full call gave."""
    if tensor.variable:
        return value
    variables.append(held := Variable(f"{tensor.name}/held", tensor.zeros(), is_assigned=True))
    held.current = ops.where(finished, value, held.read(value.shape))
    return held.current


def _with_variables(inputs: Sequence[Value], outputs: Mapping[str, Value], variables: Sequence[Variable]) -> Graph:
    """Each variable that is read before it is assigned becomes a pair of an input and an output."""
    state = {variable.first: variable for variable in variables if variable.first}
    taken, pairs, defaults = {*outputs, *(value.name for value in inputs)}, {}, {}
    for first, variable in state.items():
        while first.name in taken or f"{first.name}/next" in taken:
            first.name += "/state"
        pairs[first.name] = f"{first.name}/next"
        taken.update((first.name, pairs[first.name]))
        if variable.initial is not None and not variable.is_resized and variable.initial.any():
            defaults[first.name] = variable.initial.copy()
    following = {pairs[first.name]: variable.last() for first, variable in state.items()}
    graph = Graph([*inputs, *state], {**outputs, **following}, defaults=defaults)
    return with_state(graph, pairs) if pairs else graph
