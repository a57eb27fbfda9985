"""Values, nodes and the ops that build them. Values and nodes are immutable, so graphs share them freely."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from fusewright.errors import GraphError
from fusewright.ir.attributes import symbols_in
from fusewright.ir.dimensions import Dimension, Polynomial, Shape, Symbol, as_symbol
from fusewright.ir.op import UNCLAIMED, Declaration, Function
from fusewright.ir.operand import Operand
from fusewright.ir.origins import current_origins, describe, originating_from
from fusewright.ir.requirements import Requirement, collecting
from fusewright.ir.types import Array, DType, TensorType, Type, is_float

serials = itertools.count()


class Placeholder(Operand):
    """Stands in for a value. An op that is called on one builds no node, and returns what `apply` does."""

    def apply(self, op: Op, inputs: tuple[object, ...], attributes: dict[str, object]) -> Any:
        raise NotImplementedError


class Value(Operand):
    """The output `index` of `node`, or an input of a graph if `node` is None.

    `name` is the input's name. On other values it is only a hint, which frontends set.
    """

    __slots__ = ("index", "name", "node", "serial", "type")

    def __init__(self, type: Type, name: str = "", node: Node | None = None, index: int = 0) -> None:
        self.type, self.name, self.node, self.index = type, name, node, index
        self.serial = next(serials)

    def __setstate__(self, state: tuple[None, dict[str, object]]) -> None:
        """`trace` tells outer values by their age, so a serial from another process would mislead it."""
        for name, item in {**state[1], "serial": next(serials)}.items():
            setattr(self, name, item)

    @property
    def tensor(self) -> TensorType:
        if not isinstance(self.type, TensorType):
            raise GraphError(f"expected a tensor, got {self.type}")
        return self.type

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def rank(self) -> int:
        return len(self.tensor.shape)

    @property
    def size(self) -> Dimension:
        return self.tensor.size

    @property
    def op(self) -> Op | None:
        return self.node.op if self.node else None

    @property
    def constant(self) -> Array | None:
        """The array, if a `constant` node gives this value."""
        return self.node.attributes["array"] if self.node and self.node.op.name == "constant" else None

    @property
    def is_single_constant(self) -> bool:
        """Whether it is a constant of one element, with any number of axes."""
        return self.constant is not None and self.size == 1

    def __repr__(self) -> str:
        return f"<{self.name or (self.node.op.name if self.node else 'input')}: {self.type}>"


class Node:
    """One use of an op. An absent optional input is None. Build nodes by calling the op."""

    def __init__(
        self,
        op: Op,
        inputs: tuple[Any, ...],
        attributes: Mapping[str, Any],
        types: Sequence[Type],
        requirements: tuple[Requirement, ...] = (),
        origins: tuple[str, ...] = (),
    ) -> None:
        self.op, self.inputs, self.attributes = op, inputs, attributes
        self.requirements, self.origins = requirements, origins
        self.outputs = tuple(Value(type, node=self, index=index) for index, type in enumerate(types))

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def operands(self) -> list[Value]:
        """The inputs that are present."""
        return [value for value in self.inputs if value is not None]

    @property
    def label(self) -> str:
        """How messages name this node."""
        return describe(self.op.name, self.origins)

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The symbols in the attributes."""
        return symbols_in(tuple(self.attributes.values())) if self.attributes else ()

    def with_inputs(self, inputs: Sequence[Value | None], **changes: object) -> Node:
        """This node on other inputs, or with other attributes. It keeps its origins and its outputs' names."""
        inputs = tuple(inputs)
        if not changes and inputs == self.inputs:
            return self
        types = [value and value.type for value in inputs]
        if not changes and types == [value and value.type for value in self.inputs]:
            return self.copy(inputs, self.origins, {})
        with originating_from(self.origins):
            node = self.op.build(inputs, {**self.attributes, **changes})
        for old, new in zip(self.outputs, node.outputs, strict=False):
            new.name = old.name
        return node

    def copy(self, inputs: Iterable[Value | None], origins: tuple[str, ...], changes: Mapping[str, object]) -> Node:
        """Like `with_inputs` without the type rule, for inputs and changes that leave the types as they are."""
        attributes = {**self.attributes, **changes} if changes else self.attributes
        types = [output.type for output in self.outputs]
        node = Node(self.op, tuple(inputs), attributes, types, self.requirements, origins)
        for old, new in zip(self.outputs, node.outputs, strict=True):
            new.name = old.name
        return node

    def __repr__(self) -> str:
        return f"<{self.label}>"


class Op(Declaration):
    """Calling an op builds a node, and returns its output or a tuple of them."""

    @cached_property
    def converters(self) -> dict[Op, Callable[..., Any]]:
        return {}

    def stands_for(self, other: Op) -> Callable[[Function], Function]:
        """Decorates a function that restates a node of this op as a call of `other`, or returns None.

        Patterns for `other` then match such nodes.
        """

        def register(converter: Function) -> Function:
            self.converters[other] = converter
            return converter

        return register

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

    def _define(self, inputs: Sequence[Value | None], attributes: Mapping[str, object]) -> tuple[Value, ...]:
        assert self.definition is not None
        result = self.definition(*inputs, **attributes)
        return tuple(result) if isinstance(result, (tuple, list)) else (result,)


def _decided_after(serial: int, requirement: Requirement) -> bool:
    """A size that a definition takes from data means nothing outside that copy of the definition."""
    return any(isinstance(symbol.source, Value) and symbol.source.serial > serial for symbol in requirement.symbols)


def primitive(type_rule: Callable[..., object]) -> Op:
    """Declare an op by its type rule, which maps input values and attributes to a type or a tuple of types."""
    op = Op(type_rule)
    op.type_rule = type_rule
    return op


def composite(definition: Callable[..., object]) -> Op:
    """Declare an op by its definition in other ops, which gives it a type rule, a meaning and a gradient."""
    op = Op(definition)
    op.definition = definition
    return op


def topological_order(
    roots: Iterable[Value],
    is_leaf: Callable[[Value], bool] = lambda value: False,
    source_of: Callable[[Symbol], Value | None] = lambda symbol: symbol.source,
) -> list[Node]:
    """The nodes that `roots` need, each after its inputs and after the sources of the sizes that it mentions."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Value | None]]] = [(None, iter(roots))]
    while stack:
        for value in stack[-1][1]:
            if value is not None and (node := value.node) is not None and node not in seen and not is_leaf(value):
                seen.add(node)
                stack.append((node, iter((*node.inputs, *map(source_of, node.symbols)))))
                break
        else:
            if (finished := stack.pop()[0]) is not None:
                order.append(finished)
    return order
