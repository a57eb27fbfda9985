"""A model's first function: it checks the inputs' shapes, and finds the open sizes and the outputs' shapes."""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.codegen.language import BOOL, INDEX, INT, POINTER, Expression, Function, builder, define, lift
from fusewright.ir import Dimension, TensorType
from fusewright.ir.dimensions import LARGEST_SIZE, as_symbol
from fusewright.lower import Program
from fusewright.runtime.failures import insist
from fusewright.runtime.layout import SIZE_NOT_KNOWN, Layout, Output, Tensor
from fusewright.runtime.words import words
from fusewright.runtime.workspace import output_record
from fusewright.targets.cpu import guards

Comparison = tuple[str, int, Expression, Dimension]
"""How a message starts, an axis, its size, and the size that it must have."""


def check_function(program: Program, layout: Layout) -> Function:
    def check_inputs(workspace: Expression, inputs: Expression) -> None:
        graph = program.graph
        inputs_by_name = {value.name: value.tensor for value in graph.inputs}
        for subject, axis, size, declared in bind_sizes(inputs_by_name, workspace, inputs):
            message = f"{subject}, but its axis \1 is \2 and not \3"
            insist(workspace, size.equals(declared), message, axis, size, declared)
        guards.check_known(workspace, program.requirements)
        types = [type for type in guards.symbolic_types(program) if guards.can_be_checked(type)]
        insist(workspace, guards.within_limits(types), f"with these inputs, a tensor would be {guards.PAST_THE_LIMIT}")
        for position, symbol in enumerate(graph.input_symbols):
            words(workspace)[layout.first_size + position] = symbol.dimension
        for position, value in enumerate(graph.outputs.values()):
            if graph.depends_on_data(value):
                output_record(workspace, position)[Output.BYTES] = SIZE_NOT_KNOWN
            else:
                describe_output(workspace, position, value.tensor)

    return define("check_inputs", [POINTER, POINTER], check_inputs)


def describe_output(workspace: Expression, position: int, type: TensorType) -> None:
    output = output_record(workspace, position)
    output[Output.BYTES], output[Output.RANK] = type.bytes, len(type.shape)
    for axis, size in enumerate(type.shape):
        output[Output.SHAPE + axis] = size


def bind_sizes(types: Mapping[str, TensorType], workspace: Expression, inputs: Expression) -> list[Comparison]:
    """The first axis that has a symbol gives its value. Returns the other axes, which have yet to be compared."""
    bound = builder().bound
    comparisons: list[Comparison] = []
    for position, (name, type) in enumerate(types.items()):
        tensor, subject = words(inputs) + position * Tensor.WORDS, f"the input {name!r} must be {type}"
        rank = (tensor + Tensor.RANK).view(INT)[0].to(INDEX)
        insist(workspace, rank.equals(len(type.shape)), f"{subject}, but its rank is \1", rank)
        insist(workspace, not type.shape or tensor[Tensor.SHAPE].differs(0), f"{subject}, but its shape is null")
        is_empty = lift(False, BOOL)
        for axis, declared in enumerate(type.shape):
            size, symbol = words(tensor[Tensor.SHAPE])[axis], as_symbol(declared)
            is_empty |= size.equals(0)
            if symbol and symbol not in bound:
                bound[symbol] = size
                message = f"{subject}, but its axis \1 is \2, which is no valid size"
                insist(workspace, (size >= 0) & (size <= LARGEST_SIZE), message, axis, size)
            else:
                comparisons.append((subject, axis, size, declared))
        insist(workspace, is_empty | tensor[Tensor.DATA].differs(0), f"{subject}, but its data is null")
    return comparisons
