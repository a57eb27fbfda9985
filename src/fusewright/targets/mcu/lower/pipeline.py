"""The passes that take a graph to tasks."""

from __future__ import annotations

from functools import partial

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.ir import Graph, Node
from fusewright.ir.attributes import symbols_in
from fusewright.kernels.catalogue import KERNELS
from fusewright.lower.grouping import group
from fusewright.lower.passes import Pass, by_op, run_passes
from fusewright.lower.program import with_own_outputs
from fusewright.lower.selection import RESTATEMENTS, selection_passes
from fusewright.lower.simplify import expand_composites, fold_constants
from fusewright.machine import Machine
from fusewright.targets.mcu.lower.hybrid import HYBRID_LAYERS
from fusewright.targets.mcu.lower.layers import ROW_LAYERS
from fusewright.targets.mcu.lower.rescaling import merge_constants, shorten_rescaling
from fusewright.targets.mcu.lower.tasks import Task, tasks_of

MACHINE = Machine(vector_bytes=4, registers=16, level1_bytes=4 << 10, level2_bytes=4 << 10)
"""The caches stand for the scratch memory that the general kernels may take."""
SKIPPED = frozenset({"lower.winograd"})


def lower_to_tasks(graph: Graph, has_dsp: bool) -> tuple[Graph, list[Task]]:
    """The lowered graph, and its tasks in an order that works. A core with DSP multiplies two int16 pairs at once."""
    passes = [
        Pass("expand_composites", partial(expand_composites, keep=_has_lowering)),
        Pass("check_sizes", _with_fixed_sizes),
        Pass("transposed_convolutions", by_op({ops.conv_transpose: RESTATEMENTS[ops.conv_transpose]})),
        Pass("hybrid_layers", by_op(HYBRID_LAYERS)),
        Pass("fold_constants", partial(fold_constants, always=(ops.pad,))),
        Pass("shorten_rescaling", shorten_rescaling),
        Pass("row_kernels", by_op(ROW_LAYERS, has_dsp)),
        *selection_passes(MACHINE, SKIPPED),
        Pass("merge_constants", merge_constants),
        Pass("own_outputs", with_own_outputs),
    ]
    graph = run_passes(graph, passes, SKIPPED)
    return graph, tasks_of(group(graph, KERNELS))


def _has_lowering(node: Node) -> bool:
    return node.op.elementwise or node.op in (ops.integer_conv, ops.integer_matmul, ops.recurrent) or node.op in KERNELS


def _with_fixed_sizes(graph: Graph) -> Graph:
    for node in graph.nodes:
        if node.symbols or symbols_in(tuple(value.type for value in node.outputs)):
            raise UnsupportedError(f"C needs every size in advance, but those of {node.label} depend on data")
    return graph
