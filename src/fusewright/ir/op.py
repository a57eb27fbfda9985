"""An op: its type rule, its meaning, its definition by other ops and its gradient, side by side."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from fusewright.errors import GraphError

Function = TypeVar("Function", bound=Callable[..., Any])


class Declaration:
    """What is known of an op apart from any node. `Op` adds the building of nodes.

    The declaring function's positional parameters are the op's inputs (optional if they default to
    None), and its keyword-only parameters are the attributes.
    """

    def __init__(self, declaration: Callable[..., Any], name: str | None = None) -> None:
        self.name = name or declaration.__name__
        self.__doc__, self.__module__ = declaration.__doc__, declaration.__module__
        self.signature = inspect.signature(declaration)
        parameters = self.signature.parameters.values()
        self.input_names = [item.name for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD]
        self.required_inputs = sum(self.signature.parameters[name].default is not None for name in self.input_names)
        self.variadic = any(item.kind is item.VAR_POSITIONAL for item in parameters)
        self.defaults = {item.name: item.default for item in parameters if item.kind is item.KEYWORD_ONLY}
        self.type_rule: Callable[..., Any] | None = None
        self.meaning: Callable[..., Any] | None = None
        self.definition: Callable[..., Any] | None = None
        self.gradient: Callable[..., Any] | None = None
        self.normaliser: Callable[..., dict[str, object]] | None = None
        self.operand_orders: Sequence[tuple[int, ...]] = ()
        """Permutations of the inputs, besides the identity, that give the same result."""
        self.elementwise = False
        """Each output element depends on the matching elements of the inputs, which broadcast as in NumPy."""
        self.has_kernel = False
        """Whether a kernel has been declared for it, for the CPU and for C."""
        self.always_tuple = False
        self.pure = True
        """False if two nodes with equal inputs may differ, so that they may be neither merged nor folded."""

    def means(self, meaning: Function) -> Function:
        """Decorates the op's meaning on NumPy arrays. It sees sizes as integers and subgraphs as functions."""
        self.meaning = meaning
        return meaning

    def defined_as(self, definition: Function) -> Function:
        """Decorates the op's definition by other ops."""
        self.definition = definition
        return definition

    def differentiates(self, gradient: Function) -> Function:
        """Decorates `gradient(node, *output_gradients)`, which returns a value or None for each input."""
        self.gradient = gradient
        return gradient

    def normalises(self, normaliser: Function) -> Function:
        """Decorates a function of the inputs and attributes that returns the attributes to respell."""
        self.normaliser = normaliser
        return normaliser

    def _complete(self, inputs: tuple[object, ...], given: dict[str, Any]) -> dict[str, Any]:
        if None in inputs[: self.required_inputs] or (len(inputs) > len(self.input_names) and not self.variadic):
            raise GraphError(f"its inputs are {', '.join(self.input_names) or 'none'}")
        if not given and not self.defaults:
            return given
        attributes = {**self.defaults, **{name: frozen(item) for name, item in given.items()}}
        for name, item in attributes.items():
            if name not in self.defaults:
                raise GraphError(f"it has no attribute {name!r}")
            if item is inspect.Parameter.empty:
                raise GraphError(f"the attribute {name!r} is missing")
        return {**attributes, **self.normaliser(*inputs, **attributes)} if self.normaliser else attributes

    def __reduce__(self) -> str:
        """Ops are compared by identity, so they pickle as their name in their module."""
        return next((name for name, item in vars(sys.modules[self.__module__]).items() if item is self), self.name)

    def __repr__(self) -> str:
        return self.name


UNCLAIMED = object()
"""The source of a size in a `types` attribute, until the node that decides it has been built."""


def frozen(attribute: Any) -> Any:
    if type(attribute) in (list, tuple, range):
        return tuple(map(frozen, attribute))
    return attribute.item() if isinstance(attribute, np.generic) else attribute
