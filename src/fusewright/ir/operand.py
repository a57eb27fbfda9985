"""Python's operators on values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar


def _operator(name: str, swapped: bool = False) -> Callable[..., Any]:
    def apply(*operands: object) -> Any:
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
