"""From a graph to C."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from fusewright.errors import Error
from fusewright.evaluate import widen_half_floats
from fusewright.ir import Graph, Value
from fusewright.ir.attributes import symbols_in
from fusewright.ir.node import describe
from fusewright.lower.qdq.conversion import integer_arithmetic
from fusewright.targets.hybrid import refuse_host_nodes, refuse_unknown_ops
from fusewright.targets.mcu import cortex_m4
from fusewright.targets.mcu.boundary import Scaling, with_integer_ends
from fusewright.targets.mcu.control import Body
from fusewright.targets.mcu.driver import Driver, OutOfReach
from fusewright.targets.mcu.emitted import BANNER, EmittedModel, Port
from fusewright.targets.mcu.lower.tasks import Task
from fusewright.targets.mcu.source import Source, Spelling

CPUS: dict[str, Spelling | None] = {"generic": None, "cortex-m4": cortex_m4.spell}
RAM_HEAVY_RULES = HUNGRY_RULES = ("merge_sibling_matmuls",)
"""The rules that buy speed with RAM."""
ARENA_ALIGNMENT = 16


def _check(graph: Graph, name: str, cpu: str) -> None:
    if cpu not in CPUS:
        raise Error(f"there is no cpu {cpu!r}; choose from {', '.join(CPUS)}")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise Error(f"the name must be a letter followed by letters, digits and underscores, not {name!r}")
    refuse_unknown_ops(graph)
    refuse_host_nodes(graph, "C can hold only generated code")
    if unfixed := [f"{value.name!r} is {value.type}" for value in graph.inputs if symbols_in(value.type)]:
        raise Error(f"C needs fixed shapes, but the input {' and '.join(unfixed)}; fix them with --shape or shapes=")
    if not graph.outputs:
        raise Error("the model has no outputs")


def _drive(graph: Graph, cpu: str) -> tuple[Driver, Body]:
    """Tables hold 16-bit offsets if these reach."""
    for dtype in (np.uint16, np.uint32):
        with suppress(OutOfReach):
            driver = Driver(Source(CPUS[cpu]), np.dtype(dtype))
            return driver, driver.add(graph)
    raise Error("the model needs an arena of more than 4 GiB")


def _ports(values: Mapping[str, Value], body: Body, scalings: Mapping[str, Scaling]) -> list[Port]:
    named: Any = values.items()
    return [Port(name, x.dtype, x.shape, body.arena.offsets[x], *scalings.get(name, ())) for name, x in named]


def _label(item: Value | Task, graph: Graph) -> str:
    if isinstance(item, Task):
        return f"scratch memory of {describe('a step', item.step.origins)}"
    names = [name for name, value in graph.outputs.items() if value is item]
    origins = item.node.origins[-1:] if item.node else ()
    return f"{(*names, *filter(None, [item.name]), *origins, 'a tensor')[0]}: {item.type}"


def emit(
    graph: Graph, *, name: str = "model", cpu: str = "generic", max_ram: int | None = None, float_io: bool = False
) -> EmittedModel:
    _check(graph, name, cpu)
    graph = integer_arithmetic(graph)
    scalings = graph.metadata.get("quantisation")
    # A file that states its scales has chosen the types of its ends, unless it was quantised afterwards.
    if not float_io and (scalings is None or "quantisation_report" in graph.metadata):
        graph, scalings = with_integer_ends(graph)
    driver, body = _drive(widen_half_floats(graph), cpu)
    status = body.arena.bytes if driver.can_fail else None
    size = -(-max(body.arena.bytes + driver.can_fail, 1) // ARENA_ALIGNMENT) * ARENA_ALIGNMENT
    peak = [(_label(item, body.graph), count) for item, count in body.arena.live_at_peak()]
    if max_ram is not None and size > max_ram:
        rows = "".join(f"\n{count:>12,}  {label}" for label, count in peak)
        raise Error(f"the arena needs {size:,} bytes, more than the limit of {max_ram:,}. Live at the peak:{rows}")
    arguments = ["(address)arena", f"(address)arena + {status or 0}"]
    start = "(void)arena" if status is None else f"*({arguments[1]}) = 0"
    kept = ", ".join(arguments[position] for position in driver.source.functions[body.name].kept)
    entry = f"void {name}_run(void *arena)\n{{\n    {start};\n    {body.name}({kept});\n}}\n"
    text = "\n\n".join([f'{BANNER}\n#include "{name}.h"', *driver.source.sections(), entry])
    inputs = _ports({value.name: value for value in body.graph.inputs}, body, scalings or {})
    outputs = _ports(body.graph.outputs, body, scalings or {})
    return EmittedModel(
        name, size, driver.source.constant_bytes, driver.source.code_bytes, inputs, outputs, status, peak, text
    )
