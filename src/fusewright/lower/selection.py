"""The passes that turn a portable graph into one in which every node is fusible or has a kernel."""

from __future__ import annotations

from functools import partial

from fusewright import ops
from fusewright.ir import Node, Op
from fusewright.kernels.conv.winograd.kernel import transform_filters
from fusewright.kernels.gemm.weight_formats import half_words
from fusewright.kernels.reduce.softmax_and_norms import ROW_OPS
from fusewright.lower import products, windows
from fusewright.lower.activations import lower_tanh
from fusewright.lower.attention import lower_attention
from fusewright.lower.captured_constants import inline_captured_constants
from fusewright.lower.data_dependent import lower_data_dependent
from fusewright.lower.layouts import (
    broadcast_in_two_steps,
    gather_as_view,
    sink_transposes,
)
from fusewright.lower.loop_state import capture_unchanged_state
from fusewright.lower.loop_weights import pack_before_loop
from fusewright.lower.passes import Lowering, Pass, by_op
from fusewright.lower.planar import planar_windows
from fusewright.lower.quantised import lower_quantised
from fusewright.lower.quantised.epilogues import shorten_epilogues
from fusewright.lower.reductions import has_row_kernel, in_two_stages
from fusewright.lower.simplify import expand_composites, fold_constants
from fusewright.lower.stored_layouts import store_around_transposes, store_before_last_upsampling
from fusewright.lower.transposed_conv import conv_transpose_by_phases
from fusewright.machine import Machine
from fusewright.ops.reductions import COMBINERS

RESTATEMENTS: dict[Op, Lowering] = {
    ops.conv_transpose: conv_transpose_by_phases,
    ops.conv: windows.conv_without_idle_axes,
    ops.broadcast_to: broadcast_in_two_steps,
}
PRODUCT_LOWERINGS: dict[Op, Lowering] = {
    ops.matmul: products.lower_matmul,
    ops.integer_matmul: products.lower_integer_matmul,
    ops.recurrent: products.lower_recurrent,
}


def _has_own_lowering(node: Node) -> bool:
    op = node.op
    if op is ops.recurrent:
        return products.has_time_loop(node)
    if op in (ops.integer_matmul, ops.integer_conv):
        return products.fits_int16(node)
    return op.elementwise or op in ROW_OPS


def _has_kernel(node: Node) -> bool:
    """Of the composites that are left at the end."""
    return has_row_kernel(node) if node.op in ROW_OPS else node.op.elementwise


def selection_passes(machine: Machine, skip: frozenset[str], defer_packing: bool = False) -> list[Pass]:
    """With `defer_packing`, a large packed weight is a `Deferred`, which the target computes when it writes it."""
    window_lowerings: dict[Op, Lowering] = {
        ops.conv: windows.lower_conv,
        ops.integer_conv: windows.lower_integer_conv,
        ops.max_pool: windows.lower_pool,
        ops.sum_pool: windows.lower_pool,
    }
    fold = partial(fold_constants, defer=defer_packing)
    pack_weights = Pass("pack_weights", partial(fold, always=(ops.pad, transform_filters, half_words)))
    layouts = Pass("layouts", partial(sink_transposes, group_norms=True))
    return [
        Pass("unchanged_loop_state", by_op({ops.loop: capture_unchanged_state})),
        Pass("drop_idle_axes", by_op({ops.integer_conv: windows.conv_without_idle_axes})),
        Pass("quantised_layers", partial(lower_quantised, machine=machine)),
        Pass("attention", lower_attention),
        Pass("selection_and_sampling", partial(lower_data_dependent, machine=machine, keep=_has_own_lowering)),
        Pass("expand_composites", partial(expand_composites, keep=_has_own_lowering)),
        Pass("activations", by_op({ops.tanh: lower_tanh})),
        Pass("restate", by_op(RESTATEMENTS)),
        pack_weights,
        Pass("captured_constants", by_op(dict.fromkeys((ops.loop, ops.branch), inline_captured_constants))),
        Pass("separate_pools", by_op(dict.fromkeys((ops.max_pool, ops.sum_pool), windows.separated_pool))),
        Pass("planar_windows", partial(planar_windows, machine=machine)),
        # Before the products, since a dense layer can absorb the change of layout after a convolution.
        Pass("convolutions_and_pools", by_op(window_lowerings, machine)),
        pack_weights,
        Pass("store_before_upsampling", store_before_last_upsampling),
        layouts,
        Pass("pack_before_loops", by_op({ops.loop: pack_before_loop}, machine)),
        Pass("products", by_op(PRODUCT_LOWERINGS, machine)),
        pack_weights,
        layouts,
        Pass("store_around_transposes", store_around_transposes),
        Pass("expand_the_rest", partial(expand_composites, keep=_has_kernel)),
        Pass("shorten_epilogues", shorten_epilogues),
        Pass("gathers_as_views", by_op({ops.gather: gather_as_view})),
        Pass("split_reductions", by_op(dict.fromkeys(COMBINERS, in_two_stages), machine)),
        Pass("fold_constants", fold),
    ]
