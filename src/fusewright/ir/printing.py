"""The printed form of a graph: one line a node."""

from __future__ import annotations

import textwrap
from typing import Protocol, runtime_checkable

import numpy as np

from fusewright.ir.deferred import Deferred
from fusewright.ir.dimensions import Symbol
from fusewright.ir.node import Node, Value


@runtime_checkable
class Printable(Protocol):
    """What printing reads of a graph."""

    name: str
    inputs: tuple[Value, ...]
    outputs: dict[str, Value]
    nodes: list[Node]

    def sizes_from(self, value: Value) -> list[tuple[Symbol, int | None]]: ...


def format_graph(graph: Printable) -> str:
    names: dict[Value | None, str] = {None: "None", **{value: value.name for value in graph.inputs}}
    lines: list[str] = []
    for node in graph.nodes:
        if (array := node.output.constant) is not None:
            names[node.output] = str(array.tolist()) if array.size <= 4 else f"<{node.output.type}>"
            continue
        for output in node.outputs:
            names[output] = f"%{len(lines)}" + f".{output.index}" * (len(node.outputs) > 1)
        arguments = [names[value] for value in node.inputs]
        for name, item in node.attributes.items():
            if isinstance(item, np.ndarray) or repr(item) != repr(node.op.defaults[name]):
                arguments.append(f"{name}={_format_attribute(item)}")
        results = ", ".join(f"{names[output]}: {output.type}" for output in node.outputs)
        sizes = "".join(f"  # gives {symbol}" for output in node.outputs for symbol, _ in graph.sizes_from(output))
        lines.append(f"{results} = {node.op.name}({', '.join(arguments)}){sizes}")
    lines.append("return " + ", ".join(f"{name}={names[value]}" for name, value in graph.outputs.items()))
    header = f"{graph.name}({', '.join(f'{value.name}: {value.type}' for value in graph.inputs)}):\n"
    return header + textwrap.indent("\n".join(lines), "  ")


def _format_attribute(attribute: object) -> str:
    if isinstance(attribute, (np.ndarray, Deferred)):
        return f"<{attribute.dtype.name}{list(attribute.shape)}>"
    if isinstance(attribute, Printable):
        return "\n" + textwrap.indent(format_graph(attribute), "  ")
    return attribute.name if isinstance(attribute, np.dtype) else repr(attribute)
