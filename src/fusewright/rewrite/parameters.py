"""Patterns and replacements say what they want by the names of their parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from inspect import Parameter, signature
from typing import Any


class CallByName:
    """Calls `function` with the entry of a mapping for each parameter, unpacked for `*name` and `**name`."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        self.parameters = [(item.name, item.kind, item.default) for item in signature(function).parameters.values()]

    def __call__(self, known: Mapping[str, Any]) -> object:
        positional: list[object] = []
        named: dict[str, object] = {}
        for name, kind, default in self.parameters:
            item = known.get(name, default)
            if kind <= Parameter.POSITIONAL_OR_KEYWORD:
                positional.append(item)
            elif kind is Parameter.KEYWORD_ONLY:
                named[name] = item
            elif kind is Parameter.VAR_POSITIONAL:
                positional.extend(() if item is None else item)
            else:
                named.update(item or {})
        return self.function(*positional, **named)
