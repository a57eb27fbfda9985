"""An operator of either format, which notes the options that its converter reads, so that none is silently ignored."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, TypeVar

from fusewright import ops
from fusewright.errors import Error, GraphError, UnsupportedError
from fusewright.ir import DType, Value, originating_from

REQUIRED = object()
MALFORMED = (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError)
"""What missing operands, options and axes raise. These formats have no checker that would find them first."""

Results = Value | Sequence[Value]
Function = TypeVar("Function", bound=Callable[..., object])


@dataclass(eq=False)
class SourceOperator:
    """`options` are TensorFlow's attributes, or the fields of TFLite's options table."""

    name: str
    kind: str
    options: Mapping[str, object]
    options_read: set[str] = field(default_factory=set, init=False)

    def option(self, name: str, default: object = REQUIRED) -> Any:
        self.options_read.add(name)
        if default is REQUIRED and name not in self.options:
            raise GraphError(f"the option {name!r} is missing")
        return self.options.get(name, default)

    def refuse_unread_options(self, without_effect: Collection[str]) -> None:
        """An option that is zero, false or empty asks for nothing."""
        for name in self.options:
            if name not in self.options_read and name not in without_effect and self.options[name]:
                raise UnsupportedError(f"the option {name} = {self.options[name]!r} is not supported")

    def zero(self, dtype: DType) -> Value:
        """The element of the result that stands for zero."""
        return ops.constant(0, dtype)


class Converters(dict[str, Function]):
    """Converters by the kind of operator. `@table("Kind", ...)` adds one."""

    def __call__(self, *kinds: str) -> Callable[[Function], Function]:
        def register(converter: Function) -> Function:
            self.update(dict.fromkeys(kinds, converter))
            return converter

        return register


SHARED: Converters[Callable[..., Results]] = Converters()
"""`converter(operator, *values)`, under TensorFlow's names."""


def listed(results: Results) -> Sequence[Value]:
    return [results] if isinstance(results, Value) else results


@contextmanager
def converting(kind: str, name: str) -> Iterator[None]:
    """Nodes built inside stand for this operator, and errors name it."""
    try:
        with originating_from([name]):
            yield
    except Error as problem:
        raise type(problem)(f"{kind} {name!r}: {problem}") from None
    except MALFORMED as problem:
        raise GraphError(f"{kind} {name!r} has operands or options that do not suit it: {problem}") from problem


def optional_module(name: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise Error(f"reading this format needs an extra: pip install 'fusewright[{extra}]'") from None
