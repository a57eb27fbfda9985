"""Short names for sizes that would be long formulas, or that the file leaves without a name."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping

from fusewright.ir import Dimension, Graph, OptionalType, SequenceType, Symbol, TensorType, Type, Value
from fusewright.ir.dimensions import as_symbol, substitute, symbols_of

LONGEST_FORMULA = 12


class SizeNames:
    """Writes the types of one model. `legend` says what each name that it has handed out stands for."""

    def __init__(self, graph: Graph) -> None:
        self.legend: dict[str, str] = {}
        self._names: dict[Dimension, str] = {}
        taken = {symbol.name for symbol in graph.input_symbols}
        self._unused = (name for number in itertools.count(1) if (name := f"s{number}") not in taken)
        self._axes = {
            as_symbol(size): f"axis {axis} of {value.name}"
            for value in reversed(graph.inputs)
            if isinstance(value.type, TensorType)
            for axis, size in enumerate(value.shape)
        }

    def size(self, size: Dimension) -> str:
        if isinstance(size, int):
            return str(size)
        if size not in self._names:
            text, symbol = str(size), as_symbol(size)
            unnamed = sorted((item for item in symbols_of(size) if not item.named), key=lambda item: item.serial)
            for item in () if symbol else unnamed:
                text = re.sub(rf"{re.escape(str(item))}\b", self.size(item.dimension), text)
            if unnamed if symbol else len(text) > LONGEST_FORMULA:
                meaning = self._axes.get(symbol, "a size that depends on the data") if symbol else text
                text = next(self._unused)
                self.legend[text] = meaning
            self._names[size] = text
        return self._names[size]

    def type(self, value: Value) -> str:
        if not isinstance(value.type, TensorType):
            return _other_type(value.type)
        return f"{_dtype(value)}[{', '.join(map(self.size, value.shape))}]"


def type_in_numbers(value: Value, sizes: Mapping[Symbol, int]) -> str:
    """A size that depends on data is written as ?."""
    if not isinstance(value.type, TensorType):
        return _other_type(value.type)
    shape = (substitute(size, sizes) for size in value.shape)
    return f"{_dtype(value)}[{', '.join(str(size) if isinstance(size, int) else '?' for size in shape)}]"


def _other_type(type: Type | None) -> str:
    if isinstance(type, (SequenceType, OptionalType)):
        return f"{'sequence' if isinstance(type, SequenceType) else 'optional'} of {_other_type(type.element)}"
    return str(type) if isinstance(type, TensorType) else "unknown"


def _dtype(value: Value) -> str:
    return "string" if value.dtype.kind == "O" else value.dtype.name
