"""The report's views of a lowered program: its kernels and its arena."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from fusewright.ir import Symbol
from fusewright.tools import units
from fusewright.tools.costs import evaluated, type_text
from fusewright.tools.report.diagram import Box, Diagram, described, is_product
from fusewright.tools.summary import op_name
from fusewright.tools.tables import Line, Table

if TYPE_CHECKING:
    from fusewright.lower import Program, Step

Sizes = Mapping[Symbol, int]


def _family(step: Step) -> str:
    if step.anchor is None:
        return "elementwise" if any(node.op.elementwise for node in step.nodes) else "movement"
    return "control" if step.bodies else "product" if is_product(step.kind) else "reduction"


def _facts(step: Step, sizes: Sizes) -> dict[str, str]:
    return {
        "fused ops": ", ".join(map(op_name, step.nodes)),
        "layout": step.layout,
        "operations": units.count(evaluated(step.flops, sizes)),
        "bytes": units.size(evaluated(step.bytes, sizes)),
    }


def kernel_diagram(program: Program, sizes: Sizes) -> Diagram:
    diagram = Diagram(program.graph, sizes)
    for index, step in enumerate(program.steps):
        details = [*_facts(step, sizes).items(), *(("reads", described(value)) for value in step.inputs)]
        details += [("gives", described(value)) for value in step.outputs]
        box = Box(
            f"{index}: {step.kind}",
            type_text(step.outputs[0], sizes),
            _family(step),
            list(step.origins),
            details,
        )
        diagram.add(box, step.inputs, step.outputs)
    diagram.add_outputs(program.graph)
    return diagram


def kernel_table(program: Program, sizes: Sizes) -> Table:
    rows = [
        Line(
            [str(index), step.kind, units.listed(step.origins, 12), *_facts(step, sizes).values()],
            list(step.origins),
            f"{index}: {step.kind}",
        )
        for index, step in enumerate(program.steps)
    ]
    columns = ["#", "kernel", "source nodes", "fused ops", "layout", "operations", "bytes"]
    return Table(columns, rows, ["#", "operations", "bytes"], "Kernels, in the order in which they run")


def arena_picture(program: Program, sizes: Sizes) -> dict[str, Any]:
    blocks = []
    for block in program.arena(dict(sizes)):
        maker = program.steps[block.first]
        details = [
            ("holds", described(block.value)),
            ("size", units.size(block.bytes)),
            ("offset", f"{block.offset:,}"),
            ("lives", f"from kernel {block.first} to kernel {block.last}"),
        ]
        title = f"{units.size(block.bytes)} at {block.offset:,}"
        box = Box(title, "", _family(maker), list(maker.origins), details)
        blocks.append(asdict(box) | {name: getattr(block, name) for name in ("offset", "bytes", "first", "last")})
    total = max((block["offset"] + block["bytes"] for block in blocks), default=0)
    decade = 10 ** int(math.log10(max(total, 10) / 2))
    spacing = next(step for step in (decade, 2 * decade, 5 * decade) if total <= 8 * step)
    return {
        "heading": f"Address against time: {units.size(sum(block['bytes'] for block in blocks))} of values "
        f"in an arena of {units.size(total)}",
        "bytes": total,
        "steps": len(program.steps),
        "ticks": [(offset, units.size(offset)) for offset in range(0, total + 1, spacing)],
        "blocks": blocks,
    }
