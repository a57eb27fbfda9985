"""From a graph to C."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fusewright.errors import Error, UnsupportedError
from fusewright.evaluate import widen_half_floats
from fusewright.ir import Graph, Value, with_bodies
from fusewright.ir.attributes import symbols_in
from fusewright.ir.dimensions import round_up
from fusewright.ir.origins import describe
from fusewright.ir.state import state_pairs
from fusewright.lower.qdq.conversion import integer_arithmetic
from fusewright.ops.randomness import next_draw
from fusewright.targets.hybrid import refuse_host_nodes, refuse_unknown_ops
from fusewright.targets.labels import without_labels
from fusewright.targets.mcu import cortex_m4
from fusewright.targets.mcu.control import Body
from fusewright.targets.mcu.driver import Driver, OutOfReach
from fusewright.targets.mcu.emitted import EmittedModel
from fusewright.targets.mcu.header import ARENA_ALIGNMENT, BANNER, Port
from fusewright.targets.mcu.kernels.rows import fixed
from fusewright.targets.mcu.lower.integer_ports import Scaling, with_integer_ports
from fusewright.targets.mcu.lower.tasks import Task
from fusewright.targets.mcu.source import Source, Spelling

CPUS: dict[str, Spelling | None] = {"generic": None, "cortex-m4": cortex_m4.spell}
RAM_HEAVY_RULES = ("merge_sibling_matmuls",)
"""The rules that buy speed with RAM."""


def _check(graph: Graph, name: str, cpu: str) -> None:
    if cpu not in CPUS:
        raise Error(f"there is no cpu {cpu!r}; choose from {', '.join(CPUS)}")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise Error(f"the name must be a letter followed by letters, digits and underscores, not {name!r}")
    refuse_unknown_ops(graph)
    refuse_host_nodes(graph, "C can hold only generated code")
    if drawing := [origin for node in with_bodies(graph.nodes) if node.op is next_draw for origin in node.origins]:
        raise UnsupportedError(f"C has no source of random numbers, which these nodes need: {', '.join(drawing)}")
    if unfixed := [f"{value.name!r} is {value.type}" for value in graph.inputs if symbols_in(value.type)]:
        raise Error(f"C needs fixed shapes, but the input {' and '.join(unfixed)}; fix them with --shape or shapes=")
    if not graph.outputs:
        raise Error("the model has no outputs")
    for value in graph.inputs:
        if (update := graph.outputs.get(state_pairs(graph).get(value.name, ""))) and update.type != value.type:
            raise Error(f"C needs state of a fixed shape, but {value.name!r} goes from {value.type} to {update.type}")


def _drive(graph: Graph, name: str, cpu: str) -> tuple[Driver, Body]:
    """Tables hold 16-bit offsets if these reach."""
    for dtype in (np.uint16, np.uint32):
        with suppress(OutOfReach):
            driver = Driver(Source(name, CPUS[cpu]), np.dtype(dtype))
            return driver, driver.add(graph)
    raise Error("the model needs an arena of more than 4 GiB")


def _ports(values: Mapping[str, Value], body: Body, scalings: Mapping[str, Scaling]) -> list[Port]:
    offsets = body.arena.offsets
    return [Port(name, x.dtype, fixed(x.shape), offsets[x], *scalings.get(name, ())) for name, x in values.items()]


def _entry_point(name: str, source: Source, function: str, status: int | None = None) -> str:
    """A public function of the arena. It clears the status byte, if there is one, and calls `function`."""
    arguments = ["(address)arena", f"(address)arena + {status or 0}"]
    start = "(void)arena" if status is None else f"*({arguments[1]}) = 0"
    kept = ", ".join(arguments[position] for position in source.functions[function].kept)
    return f"void {name}(void *arena)\n{{\n    {start};\n    {function}({kept});\n}}"


def _label(item: Value | Task, graph: Graph) -> str:
    if isinstance(item, Task):
        return f"scratch memory of {describe('a step', item.step.origins)}"
    names = [name for name, value in graph.outputs.items() if value is item]
    origins = item.node.origins[-1:] if item.node else ()
    return f"{(*names, *filter(None, [item.name]), *origins, 'a tensor')[0]}: {item.type}"


def emit(
    graph: Graph, *, name: str = "model", cpu: str = "generic", max_ram: int | None = None, float_io: bool = False
) -> EmittedModel:
    graph, labels = without_labels(graph)
    _check(graph, name, cpu)
    graph = integer_arithmetic(graph)
    scalings = graph.metadata.get("quantisation")
    # A file that states its scales has chosen the types of its ends, unless it was quantised afterwards.
    if not float_io and (scalings is None or "quantisation_report" in graph.metadata):
        graph, scalings = with_integer_ports(graph)
    driver, body = _drive(widen_half_floats(graph), name, cpu)
    status = body.arena.bytes if driver.can_fail else None
    size = round_up(max(body.arena.bytes + driver.can_fail, 1), ARENA_ALIGNMENT)
    peak = [(_label(item, body.graph), count) for item, count in body.arena.live_at_peak()]
    if max_ram is not None and size > max_ram:
        rows = "".join(f"\n{count:>12,}  {label}" for label, count in peak)
        raise Error(f"the arena needs {size:,} bytes, more than the limit of {max_ram:,}. Live at the peak:{rows}")
    source, pairs = driver.source, state_pairs(graph)
    entries = [_entry_point(f"{name}_reset", source, driver.add_reset(body))] if pairs else []
    entries.append(_entry_point(f"{name}_run", source, body.name, status))
    text = "\n\n".join([f'{BANNER}\n#include "{name}.h"', *source.sections(), *entries]) + "\n"
    inputs, outputs, state = (
        _ports(values, body, scalings or {})
        for values in (
            {value.name: value for value in body.graph.inputs if value.name not in pairs},
            {key: value for key, value in body.graph.outputs.items() if key not in pairs.values()},
            {value.name: value for value in body.graph.inputs if value.name in pairs},
        )
    )
    outputs = [replace(port, labels=labels.get(port.name, ())) for port in outputs]
    return EmittedModel(
        name, size, source.constant_bytes, source.code_bytes, inputs, outputs, state, status, peak, text
    )
