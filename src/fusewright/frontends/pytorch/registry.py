"""The table of converters for ATen, PyTorch's set of operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from fusewright.ir import Dimension, Value

Scalar: TypeAlias = Dimension | float
Operand: TypeAlias = Value | Scalar
Function = TypeVar("Function", bound=Callable[..., object])


@dataclass(frozen=True)
class Converter:
    """`function` takes the op's arguments, by their names in its schema, and gives its first result or results.

    With `promotes`, every tensor arrives in the dtype that the result is computed in. The reader casts each result
    to the dtype that PyTorch has inferred for it.
    """

    function: Callable[..., object]
    promotes: bool


CONVERTERS: dict[str, Converter] = {}
"""By an op's name, such as "max", or by that of one overload, such as "max.dim"."""


def register(functions: Mapping[str, Callable[..., object]], *, promotes: bool = False) -> None:
    """A key may hold several names, with spaces between them."""
    for names, function in functions.items():
        CONVERTERS.update(dict.fromkeys(names.split(), Converter(function, promotes)))


def converts(names: str, *, promotes: bool = False) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        register({names: function}, promotes=promotes)
        return function

    return decorate
