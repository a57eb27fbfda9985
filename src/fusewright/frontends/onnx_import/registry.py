"""The table of converters. Every module of this package is imported to fill it."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

Converter = Callable[..., Any]
Decorated = TypeVar("Decorated", bound=Converter)

_converters: dict[tuple[str, str], Converter] = {}


def converts(*op_types: str, domain: str = "") -> Callable[[Decorated], Decorated]:
    """Decorates `converter(node, *inputs)`, which returns a value or a sequence of values for an `OnnxNode`.

    An absent input is None, or is left out if no later one is present. Results that the node does not ask
    for are dropped.
    """

    def register(converter: Decorated) -> Decorated:
        for op_type in op_types:
            _converters[domain, op_type] = converter
        return converter

    return register


@cache
def converters() -> dict[tuple[str, str], Converter]:
    """The converters by domain and op type."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    return _converters
