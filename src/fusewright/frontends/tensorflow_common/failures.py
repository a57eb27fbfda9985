"""Errors that name the node of the file at which a conversion failed."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fusewright.errors import Error, GraphError
from fusewright.ir import originating_from

MALFORMED = (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError)
"""What missing operands, attributes and axes raise. These formats have no checker that would find them first."""


@contextmanager
def converting(kind: str, name: str) -> Iterator[None]:
    try:
        with originating_from([name]):
            yield
    except Error as problem:
        raise type(problem)(f"{kind} {name!r}: {problem}") from None
    except MALFORMED as problem:
        raise GraphError(f"{kind} {name!r} has operands or attributes that do not suit it: {problem}") from problem


def optional_module(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise Error(f"reading this format needs an extra: pip install 'fusewright[{extra}]'") from None
