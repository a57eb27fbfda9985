"""The table of converters, which the modules of ops/, contrib/ and ml/ fill when they are imported."""

from __future__ import annotations

import copy
import importlib
import pkgutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from fusewright.frontends.onnx_import.node import Converter, OnnxNode
from fusewright.ir import Value

Decorated = TypeVar("Decorated", bound=Converter)
Placement = Literal["native", "host", "either"]


class Registration(NamedTuple):
    convert: Converter
    runs: Placement


_converters: dict[tuple[str, str], Registration] = {}


def converts(*op_types: str, domain: str = "", runs: Placement = "native") -> Callable[[Decorated], Decorated]:
    """Decorates `converter(node, *inputs)`, which returns a value or a sequence of values for an `OnnxNode`.

    An absent input is None, or is left out if no later one is present. Results that the node does not ask
    for are dropped. `runs` tells the table of supported ops whether the results need host nodes.
    """

    def register(converter: Decorated) -> Decorated:
        for op_type in op_types:
            _converters[domain, op_type] = Registration(converter, runs)
        return converter

    return register


@cache
def converters() -> dict[tuple[str, str], Registration]:
    """The converters by domain and op type."""
    for module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}."):
        importlib.import_module(module.name)
    return _converters


def convert_as(op_type: str, node: OnnxNode, *inputs: Value | None) -> Value:
    """The first result of an op of the default domain that shares this node's attributes."""
    like = copy.copy(node)
    like.op_type, like.opset, like.output_count = op_type, 19, 1
    result = converters()["", op_type].convert(like, *inputs)
    first = result[0] if isinstance(result, (list, tuple)) else result
    assert isinstance(first, Value)
    return first
