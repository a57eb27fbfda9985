"""Turns a portable graph into one in which every node is fusible or has a kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.ir import Graph, Node, Op, rebuild
from fusewright.kernels.conv.winograd.kernel import transform_filters
from fusewright.kernels.reduce.softmax_and_norms import ROW_OPS
from fusewright.lower import products, windows
from fusewright.lower.layouts import sink_transposes
from fusewright.lower.quantised import lower_quantised
from fusewright.lower.quantised.epilogues import shorten_epilogues
from fusewright.lower.reductions import in_two_stages
from fusewright.lower.simplify import expand_composites, fold_constants
from fusewright.lower.transposed_conv import conv_transpose_by_phases
from fusewright.machine import Machine
from fusewright.ops.reductions import COMBINERS

RESTATEMENTS: dict[Op, Callable[..., Any]] = {
    ops.conv_transpose: conv_transpose_by_phases,
    ops.conv: windows.conv_without_idle_axes,
}


PRODUCT_LOWERINGS: dict[Op, Callable[..., Any]] = {
    ops.matmul: products.lower_matmul,
    ops.integer_matmul: products.lower_integer_matmul,
    ops.attention: products.lower_attention,
    ops.recurrent: products.lower_recurrent,
}


def _stays_whole(node: Node) -> bool:
    op = node.op
    if op is ops.attention:
        return node.output.dtype == np.float32
    if op is ops.recurrent:
        return products.has_time_loop(node)
    if op in (ops.integer_matmul, ops.integer_conv):
        return products.fits_int16(node)
    return op.elementwise or op in ROW_OPS


def _has_row_kernel(node: Node) -> bool:
    axes, rank = node.attributes.get("axes", (node.attributes.get("axis"),)), node.output.rank
    return bool(axes) and axes == tuple(range(rank - len(axes), rank)) and node.inputs[0].shape == node.output.shape


def _apply(graph: Graph, table: Mapping[Op, Callable[..., Any]], *context: Any) -> Graph:
    return rebuild(graph, lambda node, inputs: table[node.op](*context, node, *inputs) if node.op in table else None)


def select_kernels(graph: Graph, machine: Machine, skip: frozenset[str]) -> Graph:
    window_lowerings: dict[Op, Callable[..., Any]] = {
        ops.conv: partial(windows.lower_conv, winograd="lower.winograd" not in skip),
        ops.integer_conv: windows.lower_integer_conv,
        ops.max_pool: windows.lower_pool,
        ops.sum_pool: windows.lower_pool,
    }
    graph = lower_quantised(_apply(graph, {ops.integer_conv: windows.conv_without_idle_axes}), machine)
    graph = fold_constants(_apply(expand_composites(graph, _stays_whole), RESTATEMENTS), always=(ops.pad,))
    # Windows go first, since a dense layer can absorb the change of layout after them.
    for table in (window_lowerings, PRODUCT_LOWERINGS):
        graph = fold_constants(_apply(graph, table, machine), always=(ops.pad, transform_filters))
        graph = graph if "lower.layouts" in skip else sink_transposes(graph, group_norms=True)
    graph = expand_composites(graph, lambda node: node.op.elementwise or (node.op in ROW_OPS and _has_row_kernel(node)))
    return fold_constants(_apply(shorten_epilogues(graph), dict.fromkeys(COMBINERS, in_two_stages), machine))
