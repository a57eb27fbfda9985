"""From a portable graph to steps that the GPU's kernels can run."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from fusewright import ops
from fusewright.evaluate import widen_half_floats
from fusewright.ir import Array, Graph, Node, Op, Value, rebuild
from fusewright.ir.dimensions import at_most, product
from fusewright.kernels.conv.depthwise import depthwise
from fusewright.kernels.conv.input_bands import Placement
from fusewright.kernels.reduce.softmax_and_norms import ROW_OPS
from fusewright.lower import Program
from fusewright.lower.grouping import group
from fusewright.lower.layouts import sink_transposes
from fusewright.lower.memory import plan
from fusewright.lower.passes import Lowering, Pass, by_op, run_passes
from fusewright.lower.products import arithmetic_dtype
from fusewright.lower.simplify import expand_composites, fold_constants
from fusewright.lower.transposed_conv import conv_transpose_by_phases
from fusewright.lower.windows import lower_pool
from fusewright.ops.recurrent import GATES, cells, checked_lengths
from fusewright.targets.cuda.kernels import KERNELS, attention
from fusewright.targets.cuda.kernels.context import Gpu
from fusewright.targets.cuda.kernels.recurrent import time_steps
from fusewright.targets.cuda.kernels.windows import implicit_conv
from fusewright.targets.cuda.splitting import tile_and_split
from fusewright.targets.hybrid import needs_host

MOST_PARTS = 32
"""Of a concatenation in one kernel, whose parameters have little room."""

LONGEST_SORT = 2**17
"""Sorting takes quadratic time here, so the host does better past about this length."""


def _stays_whole(node: Node) -> bool:
    if node.op is ops.attention:
        return attention.has_kernel(node)
    if node.op in ROW_OPS:
        return node.inputs[0].shape == node.output.shape
    return node.op.elementwise or node.op is ops.recurrent or needs_host(node)


def runs_on_host(node: Node) -> bool:
    """A CUDA graph can neither branch nor repeat as the data says, and a kernel for the CPU is of no use here."""
    if node.op.has_kernel and not (node.op.definition or node.op in KERNELS or node.op in LOWERINGS):
        return True
    if node.op is ops.argsort and at_most(LONGEST_SORT + 1, node.output.shape[node.attributes["axis"]]):
        return True
    return node.op in (ops.branch, ops.loop, ops.fail) or needs_host(node)


def _passed_on(*arrays: Array) -> tuple[Array, ...]:
    return arrays


def spelled_out(source: Graph) -> Graph:
    """The graph in which all work for the host shows, as the definitions of composites may hold some.

    A computed size passes through a host node, since the launches and the memory after it depend on it.
    """
    graph = fold_constants(expand_composites(widen_half_floats(source), _stays_whole))

    def fetch_size(node: Node, inputs: Sequence[Value | None]) -> Value | Sequence[Value] | None:
        if not graph.sizes_from(node.output) or node.op is ops.constant_op or runs_on_host(node):
            return None
        size = node.with_inputs(inputs).output
        return ops.opaque(size, kind="a size that depends on data", types=(size.type,), run=_passed_on)

    return rebuild(graph, fetch_size)


def _matmul(gpu: Gpu, node: Node, a: Value, b: Value) -> Value:
    dtype = arithmetic_dtype(a.dtype)
    a, b = a if a.rank > 1 else ops.unsqueeze(a, 0), b if b.rank > 1 else ops.unsqueeze(b, 1)
    result = ops.as_dtype(ops.as_dtype(a, dtype) @ ops.as_dtype(b, dtype), a.dtype)
    return result if result.shape == node.output.shape else ops.reshape(result, shape=node.output.shape)


def _conv(gpu: Gpu, node: Node, x: Value, weights: Value, bias: Value | None) -> Value:
    attributes, (batch, _, *space), dtype = dict(node.attributes), node.output.shape, arithmetic_dtype(x.dtype)
    groups, (filters, channels, *window) = attributes.pop("groups"), weights.shape
    geometry = {"shape": (batch, *space, filters), "placement": Placement(tuple(window), **attributes)}
    x = ops.assume_shape(x, shape=(batch, channels * groups, *x.shape[2:])) if x.shape[1] != channels * groups else x
    x, weights = (ops.move_axis(ops.as_dtype(operand, dtype), 1, -1) for operand in (x, weights))
    if channels == 1 and filters == groups:
        result = depthwise(x, ops.move_axis(ops.squeeze(weights, -1), 0, -1), **geometry)
    else:
        matrices = ops.reshape(weights, shape=(groups, filters // groups, product(window) * channels))
        result = implicit_conv(x, ops.move_axis(matrices, 1, 2), **geometry, groups=groups, tiling=None, packed=False)
    result = ops.as_dtype(result, node.output.dtype)
    return ops.move_axis(result if bias is None else result + bias, -1, 1)


def _recurrent(
    gpu: Gpu, node: Node, x: Value, input_weights: Value, hidden_weights: Value, *rest: Value | None
) -> Sequence[Value]:
    bias, lengths, *first, peepholes = rest
    (time, batch, features), states = x.shape, node.outputs[1].shape
    shape = (states[0], GATES[node.attributes["cell"]], states[2])
    inputs = x @ ops.move_axis(ops.reshape(input_weights, shape=(product(shape), features)), 0, 1)
    inputs = ops.reshape(inputs, shape=(time, batch, *shape))
    if bias is not None:
        halves = ops.reshape(bias, shape=(shape[0], 2, *shape[1:]))
        input_bias, bias = (ops.squeeze(ops.slice_axis(halves, 1, half, half + 1), 1) for half in (0, 1))
        inputs = inputs + input_bias
    return time_steps(
        inputs,
        ops.reshape(hidden_weights, shape=(*shape, shape[2])),
        bias,
        lengths and checked_lengths(lengths, x),
        peepholes and ops.reshape(peepholes, shape=(shape[0], 3, shape[2])),
        *(state or ops.full(states, 0, x.dtype) for state in first[: len(node.outputs) - 1]),
        cells=tuple(cells(**node.attributes)),
    )[:-1]


def _concatenate(gpu: Gpu, node: Node, *parts: Value) -> Value:
    while len(parts) > MOST_PARTS:
        groups = (parts[start : start + MOST_PARTS] for start in range(0, len(parts), MOST_PARTS))
        parts = tuple(ops.concatenate(*group, **node.attributes) for group in groups)
    return node.with_inputs(parts).output


LOWERINGS: dict[Op, Lowering] = {
    ops.concatenate: _concatenate,
    ops.matmul: _matmul,
    ops.conv: _conv,
    ops.max_pool: lower_pool,
    ops.sum_pool: lower_pool,
    ops.recurrent: _recurrent,
}


def lower(source: Graph, gpu: Gpu, skip: frozenset[str] = frozenset()) -> Program:
    """Lowers a graph that is `spelled_out`, and of which no node `runs_on_host`."""
    passes = [
        Pass("restate_convolutions", by_op({ops.conv_transpose: conv_transpose_by_phases})),
        Pass("kernels", by_op(LOWERINGS, gpu)),
        Pass("arrange_weights", partial(fold_constants, always=(ops.pad,))),
        Pass("layouts", sink_transposes),
        Pass("fold_constants", fold_constants),
        Pass("tile_and_split", partial(tile_and_split, gpu=gpu)),
    ]
    graph = run_passes(source, passes, skip)
    steps = group(graph, KERNELS, fuse="lower.fusion" not in skip)
    for step in steps:
        # Several threads may hold one element, so one could overwrite it before another has read it.
        step.overwritable = []
    stated = (*source.requirements, *(item for node in source.nodes for item in node.requirements))
    return Program(
        graph, steps, tuple(dict.fromkeys(stated)), plan(steps, lambda value: True, {*graph.outputs.values()})
    )
