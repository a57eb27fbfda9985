"""Values and nodes. Both are immutable, so graphs share them freely."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from fusewright.errors import GraphError
from fusewright.ir.attributes import symbols_in
from fusewright.ir.dimensions import Dimension, Shape, Symbol
from fusewright.ir.requirements import Requirement
from fusewright.ir.types import Array, DType, TensorType, Type

if TYPE_CHECKING:
    from fusewright.ir.op import Op

serials = itertools.count()
current_origins: ContextVar[tuple[str, ...]] = ContextVar("origins", default=())


@contextmanager
def originating_from(names: Iterable[str]) -> Iterator[None]:
    """Nodes built inside remember that they stand for these nodes of the source model."""
    token = current_origins.set(tuple(dict.fromkeys(names)))
    try:
        yield
    finally:
        current_origins.reset(token)


def _operator(name: str, swapped: bool = False) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        return Operand.operators[name](*(reversed(operands) if swapped else operands))

    return apply


class Operand:
    """Python's operators as ops, for values and for whatever stands in for them, such as patterns."""

    operators: ClassVar[dict[str, Callable[..., Any]]] = {}
    __array_ufunc__ = None

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", swapped=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")
    __neg__, __invert__ = _operator("negative"), _operator("bitwise_not")


class Placeholder(Operand):
    """Stands in for a value. An op that is called on one builds no node, and returns what `apply` does."""

    def apply(self, op: Op, inputs: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
        raise NotImplementedError


class Value(Operand):
    """The output `index` of `node`, or an input of a graph if `node` is None.

    `name` is the input's name. On other values it is only a hint, which frontends set.
    """

    __slots__ = ("index", "name", "node", "serial", "type")

    def __init__(self, type: Type, name: str = "", node: Node | None = None, index: int = 0) -> None:
        self.type, self.name, self.node, self.index = type, name, node, index
        self.serial = next(serials)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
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

    def with_inputs(self, inputs: Sequence[Value | None], **changes: Any) -> Node:
        """This node on other inputs, or with other attributes. It keeps its origins and its outputs' names."""
        inputs = tuple(inputs)
        if not changes and inputs == self.inputs:
            return self
        if not changes and [value and value.type for value in inputs] == [
            value and value.type for value in self.inputs
        ]:
            types = [output.type for output in self.outputs]
            node = Node(self.op, inputs, self.attributes, types, self.requirements, self.origins)
        else:
            with originating_from(self.origins):
                node = self.op.build(inputs, {**self.attributes, **changes})
        for old, new in zip(self.outputs, node.outputs, strict=False):
            new.name = old.name
        return node

    def __repr__(self) -> str:
        return f"<{self.label}>"


def describe(op_name: str, origins: Sequence[str]) -> str:
    shown = ", ".join(map(repr, origins[:3])) + ", ..." * (len(origins) > 3)
    return f"{op_name} (node {shown})" if origins else op_name
