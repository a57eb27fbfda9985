"""An op: its type rule, its meaning, its definition by other ops and its gradient, side by side."""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from fusewright.errors import GraphError
from fusewright.ir.dimensions import Polynomial, as_symbol
from fusewright.ir.graph import topological_order
from fusewright.ir.node import Node, Operand, Placeholder, Value, current_origins, describe, originating_from, serials
from fusewright.ir.requirements import Requirement, collecting
from fusewright.ir.types import TensorType, Type, is_float

Function = TypeVar("Function", bound=Callable[..., Any])


class Op:
    """Calling an op builds a node, and returns its output or a tuple of them.

    The declaring function's positional parameters are the op's inputs (optional if they default to
    None), and its keyword-only parameters are the attributes.
    """

    def __init__(self, declaration: Callable[..., Any], name: str | None = None) -> None:
        self.name = name or declaration.__name__
        self.__doc__, self.__module__ = declaration.__doc__, declaration.__module__
        self.signature = inspect.signature(declaration)
        parameters = self.signature.parameters.values()
        self.input_names = [item.name for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD]
        self.required_inputs = sum(self.signature.parameters[name].default is not None for name in self.input_names)
        self.variadic = any(item.kind is item.VAR_POSITIONAL for item in parameters)
        self.defaults = {item.name: item.default for item in parameters if item.kind is item.KEYWORD_ONLY}
        self.type_rule: Callable[..., Any] | None = None
        self.meaning: Callable[..., Any] | None = None
        self.definition: Callable[..., Any] | None = None
        self.gradient: Callable[..., Any] | None = None
        self.normaliser: Callable[..., dict[str, Any]] | None = None
        self.operand_orders: Sequence[tuple[int, ...]] = ()
        """Permutations of the inputs, besides the identity, that give the same result."""
        self.converters: dict[Op, Callable[..., Any]] = {}
        self.elementwise = False
        """Each output element depends on the matching elements of the inputs, which broadcast as in NumPy."""
        self.has_kernel = False
        """Whether a kernel has been declared for it, for the CPU and for C."""
        self.always_tuple = False
        self.pure = True
        """False if two nodes with equal inputs may differ, so that they may be neither merged nor folded."""

    def means(self, meaning: Function) -> Function:
        """Decorates the op's meaning on NumPy arrays. It sees sizes as integers and subgraphs as functions."""
        self.meaning = meaning
        return meaning

    def defined_as(self, definition: Function) -> Function:
        """Decorates the op's definition by other ops."""
        self.definition = definition
        return definition

    def differentiates(self, gradient: Function) -> Function:
        """Decorates `gradient(node, *output_gradients)`, which returns a value or None for each input."""
        self.gradient = gradient
        return gradient

    def stands_for(self, other: Op) -> Callable[[Function], Function]:
        """Decorates a function that restates a node of this op as a call of `other`, or returns None.

        Patterns for `other` then match such nodes.
        """

        def register(converter: Function) -> Function:
            self.converters[other] = converter
            return converter

        return register

    def normalises(self, normaliser: Function) -> Function:
        """Decorates a function of the inputs and attributes that returns the attributes to respell."""
        self.normaliser = normaliser
        return normaliser

    def __call__(self, *inputs: Any, **attributes: Any) -> Any:
        for name in self.input_names[len(inputs) :]:
            inputs += (attributes.pop(name, None),)
        for operand in inputs:
            if isinstance(operand, Placeholder):
                return operand.apply(self, inputs, attributes)
        outputs = self.build(self.as_values(inputs), attributes).outputs
        return outputs[0] if len(outputs) == 1 and not self.always_tuple else outputs

    def as_values(self, inputs: Sequence[Any]) -> tuple[Value | None, ...]:
        """Arrays become constants. So do numbers and sizes, in the dtype of the last operand that has one."""
        if all(operand is None or isinstance(operand, Value) for operand in inputs):
            return tuple(inputs)
        lift = Operand.operators["as_value"]
        typed = [item.dtype for item in inputs if isinstance(item, (Value, np.ndarray))]
        dtype = next((item for item in reversed(typed) if item != np.bool_), None)
        if dtype is not None and not is_float(dtype) and any(type(item) is float and item % 1 for item in inputs):
            raise GraphError(f"{self.name}: a fraction cannot be an operand beside {dtype.name}; cast first")
        dtypes = (
            None if name == "indices" else dtype for name in itertools.chain(self.input_names, itertools.repeat(""))
        )
        return tuple(
            None if item is None else lift(item, dtype if type(item) in (int, float, Polynomial) else None)
            for item, dtype in zip(inputs, dtypes, strict=False)
        )

    def build(self, inputs: tuple[Value | None, ...], attributes: dict[str, Any]) -> Node:
        origins = current_origins.get()
        try:
            attributes = self._complete(inputs, attributes)
            with collecting() as pending:
                if self.type_rule:
                    result = self.type_rule(*inputs, **attributes)
                    types: list[Type] = list(result) if isinstance(result, (tuple, list)) else [result]
                else:
                    start = next(serials)
                    with originating_from(()):
                        outputs = self._define(inputs, attributes)
                    types = [output.type for output in outputs]
                    for inner in topological_order(outputs, lambda value: value.serial < start):
                        pending.extend(item for item in inner.requirements if not _decided_after(start, item))
        except GraphError as problem:
            raise GraphError(f"{describe(self.name, origins)}: {problem}") from None
        needs = tuple(replace(item, subject=f"{describe(self.name, origins)}: {item.subject}") for item in pending)
        node = Node(self, inputs, attributes, types, tuple(dict.fromkeys(needs)), origins)
        for declared, output in zip(attributes.get("types", ()), node.outputs, strict=False):
            for size in declared.shape if isinstance(declared, TensorType) else ():
                if (unknown := as_symbol(size)) and unknown.source is UNCLAIMED:
                    unknown.source = output
        return node

    def expand(self, node: Node, inputs: Sequence[Value | None] | None = None) -> tuple[Value, ...]:
        """The node's outputs, computed by the op's definition from `inputs` (by default the node's own)."""
        with originating_from(node.origins), collecting():  # The node holds these requirements already.
            return self._define(node.inputs if inputs is None else inputs, node.attributes)

    def _define(self, inputs: Sequence[Value | None], attributes: Any) -> tuple[Value, ...]:
        assert self.definition is not None
        result = self.definition(*inputs, **attributes)
        return tuple(result) if isinstance(result, (tuple, list)) else (result,)

    def _complete(self, inputs: tuple[Value | None, ...], given: dict[str, Any]) -> dict[str, Any]:
        if None in inputs[: self.required_inputs] or (len(inputs) > len(self.input_names) and not self.variadic):
            raise GraphError(f"its inputs are {', '.join(self.input_names) or 'none'}")
        if not given and not self.defaults:
            return given
        attributes = {**self.defaults, **{name: frozen(item) for name, item in given.items()}}
        for name, item in attributes.items():
            if name not in self.defaults:
                raise GraphError(f"it has no attribute {name!r}")
            if item is inspect.Parameter.empty:
                raise GraphError(f"the attribute {name!r} is missing")
        return {**attributes, **self.normaliser(*inputs, **attributes)} if self.normaliser else attributes

    def __reduce__(self) -> str:
        """Ops are compared by identity, so they pickle as their name in their module."""
        return next((name for name, item in vars(sys.modules[self.__module__]).items() if item is self), self.name)

    def __repr__(self) -> str:
        return self.name


def _decided_after(serial: int, requirement: Requirement) -> bool:
    """A size that a definition takes from data means nothing outside that copy of the definition."""
    return any(isinstance(symbol.source, Value) and symbol.source.serial > serial for symbol in requirement.symbols)


UNCLAIMED = object()
"""The source of a size in a `types` attribute, until the node that decides it has been built."""


def frozen(attribute: Any) -> Any:
    if type(attribute) in (list, tuple, range):
        return tuple(map(frozen, attribute))
    return attribute.item() if isinstance(attribute, np.generic) else attribute


def primitive(type_rule: Callable[..., Any]) -> Op:
    """Declare an op by its type rule, which maps input values and attributes to a type or a tuple of types."""
    op = Op(type_rule)
    op.type_rule = type_rule
    return op


def composite(definition: Callable[..., Any]) -> Op:
    """Declare an op by its definition in other ops, which gives it a type rule, a meaning and a gradient."""
    op = Op(definition)
    op.definition = definition
    return op
