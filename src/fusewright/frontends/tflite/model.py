"""A TFLite file as plain data. While it is converted, each tensor and variable holds its value in the graph."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.tensorflow_common.operators import REQUIRED, SourceOperator
from fusewright.ir import Array, DType, Shape, Value
from fusewright.ops.quantisation import Quantisation

RESULT_DTYPES = ("DstT", "index_type", "out_idx", "out_type", "output_type", "type")
RESULT_COUNTS = ("num", "num_split")
"""TensorFlow's attributes for what a TFLite operator's outputs show."""


@dataclass(eq=False)
class Variable:
    """What lasts from one call to the next: a variable tensor, a resource variable, or an operator's own counter.

    `initial` is its array before the first call. `first` is the graph's input for it, made when it is first read.
    """

    name: str
    initial: Array | None = None
    is_assigned: bool = False
    first: Value | None = None
    current: Value | None = None

    def read(self, shape: Shape | None = None) -> Value:
        """A `shape` other than the stored one comes from a changed or open batch."""
        if self.current is None:
            if self.initial is None:
                raise GraphError(f"nothing gives the variable {self.name!r} a type")
            if not self.is_assigned:
                return ops.constant(self.initial)
            self.first = ops.input(self.name, self.initial.shape if shape is None else shape, self.initial.dtype)
            self.current = self.first + self._offset if self._offset else self.first
        return self.current

    def last(self) -> Value:
        """What the next call takes as `first`."""
        return self.read() - self._offset if self._offset else self.read()

    @property
    def is_resized(self) -> bool:
        return self.first is not None and self.initial is not None and self.first.shape != self.initial.shape

    @property
    def _offset(self) -> float:
        """State of another shape can only start at zero, so it is kept less its zero point, wrapping around."""
        return self.initial.flat[0].item() if self.is_resized and self.initial is not None else 0


@dataclass(eq=False)
class Tensor:
    """A complex tensor is its real part, and has an `imaginary` one. A `refusal` says why it cannot be used.

    A tensor with a `variable` reads and writes that. If it `is_handle`, it has no shape or dtype of its own.
    """

    name: str
    dtype: DType
    shape: tuple[int, ...]
    quantisation: Quantisation | None = None
    array: Array | None = None
    bits: int = 0
    """The width of each element in the file, if that is less than a byte."""
    open_axes: tuple[int, ...] = ()
    imaginary: Tensor | None = None
    variable: Variable | None = None
    is_handle: bool = False
    refusal: str = ""
    _value: Value | None = field(default=None, init=False)

    @property
    def value(self) -> Value:
        if self.variable:
            return self.variable.read()
        if self._value is None:
            if self.array is None:
                raise GraphError(f"nothing gives the tensor {self.name!r} a value")
            self._value = ops.constant(self.array)
        return self._value

    @value.setter
    def value(self, value: Value) -> None:
        if self.variable:
            self.variable.current = value
        else:
            self._value = value

    @property
    def parts(self) -> list[Tensor]:
        """The real tensors that an operator or a subgraph gives values to."""
        return [] if self.is_handle else [self, self.imaginary] if self.imaginary else [self]

    @property
    def quantised(self) -> bool:
        return self.quantisation is not None

    @property
    def codes(self) -> Quantisation:
        """Its quantisation, where it must have one."""
        if self.quantisation is None:
            raise GraphError(f"the tensor {self.name!r} has no scale")
        return self.quantisation

    @property
    def scale(self) -> np.float32:
        """Arithmetic on it stays in float32. TFLite Micro's last bits depend on where it widens."""
        if self.codes.scale.size != 1:
            raise UnsupportedError(f"the tensor {self.name!r} must have a single scale")
        return np.float32(self.codes.scale.item())

    @property
    def zero_point(self) -> int:
        zero_points = np.unique(self.quantisation.zero_point) if self.quantisation else [0]
        if len(zero_points) != 1:
            raise UnsupportedError(f"the channels of {self.name!r} differ in their zero points")
        return int(zero_points[0])

    def zeros(self) -> Array:
        """An array that stands for zeros. It takes no memory."""
        return np.broadcast_to(np.array(self.zero_point, self.dtype), self.shape)


@dataclass(eq=False)
class Operator(SourceOperator):
    """`subgraphs` are by the option that names them. `writes` are the variables that it or they assign.

    Some operators count their calls in a `counter`. One that can end a call early says in `continues` if it did not.
    """

    inputs: list[Tensor | None]
    outputs: list[Tensor]
    subgraphs: dict[str, Subgraph] = field(default_factory=dict)
    writes: list[Variable] = field(default_factory=list)
    counter: Variable | None = None
    continues: Value | None = None

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def tensors(self) -> list[Tensor]:
        return [*filter(None, self.inputs), *self.outputs]

    def option(self, name: str, default: object = REQUIRED) -> Any:
        """It also answers to TensorFlow's names."""
        item = super().option({"depth_radius": "radius"}.get(name, name), None if name in self._shown else default)
        if name == "mode" and isinstance(item, int):
            return ("REFLECT", "SYMMETRIC")[item]
        return self._shown.get(name, item)

    @property
    def _shown(self) -> dict[str, object]:
        dtypes = dict.fromkeys(RESULT_DTYPES, self.outputs[-1].dtype) if self.outputs else {}
        return {**dtypes, **dict.fromkeys(RESULT_COUNTS, len(self.outputs))}

    def zero(self, dtype: DType) -> Value:
        return ops.constant(self.output.zero_point, dtype)


@dataclass(eq=False)
class Subgraph:
    tensors: list[Tensor]
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]


@dataclass
class Model:
    """One function of a file, with its inputs and outputs by name. `signatures` lists all that the file has."""

    main: Subgraph
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    signatures: list[str]


def with_nested(operators: list[Operator]) -> Iterator[Operator]:
    """The operators, each followed by those of its subgraphs."""
    for operator in operators:
        yield operator
        for subgraph in operator.subgraphs.values():
            yield from with_nested(subgraph.operators)
