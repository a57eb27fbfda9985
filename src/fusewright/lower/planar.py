"""Chooses the convolutions and pools that stay in NCHW, and restates them as the planar kernels."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from fusewright import ops
from fusewright.ir import Graph, Node, Value, rebuild
from fusewright.ir.dimensions import product
from fusewright.kernels.conv.input_bands import Placement
from fusewright.kernels.conv.planar import PLANAR_CONV, planar_conv
from fusewright.kernels.conv.planar_depthwise import PLANAR_DEPTHWISE, planar_depthwise
from fusewright.kernels.elementwise import stored
from fusewright.kernels.gemm.tiles import choose_tile
from fusewright.lower.layouts import largest_source
from fusewright.lower.windows import placement_of_pool
from fusewright.machine import Machine
from fusewright.machine.costs import LEAST_PLANAR_FILL, SHORT_ROW, USUAL_CHANNELS, USUAL_SIDE, size_hint

POOLS = (ops.max_pool, ops.sum_pool)
WINDOWS = (ops.conv, *POOLS)


def _is_depthwise(node: Node) -> bool:
    return node.op in POOLS or (
        node.op is ops.conv and node.attributes["groups"] == node.output.shape[1] == node.inputs[0].shape[1]
    )


def _standing_alone(graph: Graph) -> set[Node]:
    """The convolutions and pools around which nothing else wants NHWC.

    Nodes are around each other if images flow between them, as they would then pass a change of layout on. A dense
    convolution wants NHWC unless it is the only window there, and a transpose may mean that the data is NHWC already.
    """
    leaders: dict[Value, Value] = {}

    def leader(value: Value) -> Value:
        while (above := leaders.get(value, value)) is not value:
            leaders[value] = leaders.get(above, above)
            value = above
        return value

    for node in graph.nodes:
        for operand in node.operands if node.output.rank > 2 else ():
            if operand.rank > 2 and operand.constant is None:
                leaders[leader(operand)] = leader(node.output)
    regions: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op in (*WINDOWS, ops.integer_conv, ops.transpose) or "placement" in node.attributes:
            regions[leader(node.output)].append(node)
    return {node for nodes in regions.values() if len(nodes) == 1 or all(map(_is_depthwise, nodes)) for node in nodes}


def planar_windows(graph: Graph, machine: Machine) -> Graph:
    if machine.lanes == 1 or not any(node.op in WINDOWS for node in graph.nodes):
        return graph
    alone = _standing_alone(graph)

    def lower(node: Node, inputs: list[Value]) -> Value | None:
        if node.op not in WINDOWS or (node.op is ops.conv and node.output.dtype.kind != "f"):
            return None
        return (_depthwise if _is_depthwise(node) else _dense)(machine, node, node in alone, *inputs)

    return rebuild(graph, lower)


def _lies_planar(image: Value) -> bool:
    """Whether elementwise ops and reshapes make it from an input of the graph, or from a planar kernel's result."""
    image = largest_source(image, ops.reshape)
    return image.node is None or image.op in (planar_conv, planar_depthwise)


def _fill(machine: Machine, size: int) -> float:
    return size / (math.ceil(size / machine.lanes) * machine.lanes or 1)


def _depthwise(
    machine: Machine, node: Node, is_alone: bool, x: Value, weights: Value | None = None, bias: Value | None = None
) -> Value | None:
    shape = node.output.shape
    rows, channels = (
        _fill(machine, size_hint(shape[-1], USUAL_SIDE)),
        _fill(machine, size_hint(shape[1], USUAL_CHANNELS)),
    )
    least = LEAST_PLANAR_FILL if is_alone else 1.5 if _lies_planar(x) else 3
    if not PLANAR_DEPTHWISE.wanted(rows >= least * channels):
        return None
    placement = _placement(node) if weights else placement_of_pool(node)
    result = planar_depthwise(
        ops.reshape(x, shape=(shape[0] * shape[1], *x.shape[2:], 1)),
        weights and ops.squeeze(weights, 1),
        shape=shape,
        placement=placement,
        combiner="maximum" if node.op is ops.max_pool else "add",
    )
    return result + ops.along_axis(bias, 1, x.rank) if bias else result


def _placement(node: Node) -> Placement:
    return Placement(node.inputs[1].shape[2:], *(node.attributes[name] for name in Placement._fields[1:]))


def _dense(machine: Machine, node: Node, is_alone: bool, x: Value, weights: Value, bias: Value | None) -> Value | None:
    """Where Winograd would gain little: for one tap, or few channels or filters in a group."""
    shape, placement, groups = node.output.shape, _placement(node), node.attributes["groups"]
    if x.shape[1] != weights.shape[1] * groups or weights.size == 0:
        return None
    space = x.shape[2:]
    if placement.is_pointwise:  # All pixels make one row.
        space, shape = (product(space),), (*shape[:2], product(shape[2:]))
        placement = Placement((1,), (1,), (1,), (0,), (0,))
    is_thin = min(size_hint(weights.shape[1]), size_hint(shape[1] // groups)) <= machine.lanes // 2
    columns, step = size_hint(shape[-1], USUAL_SIDE), placement.strides[-1]
    dropped = size_hint((placement.window[-1] - 1) * placement.dilations[-1] // step)
    fills = min(_fill(machine, columns), columns / (columns + dropped or 1)) >= LEAST_PLANAR_FILL
    must_pack = weights.constant is None and step == 1  # For NHWC, in every call.
    # The weights are read again for every box of pixels.
    stays_cached = size_hint(weights.tensor.bytes) <= machine.level2_bytes // 2
    suits = fills and stays_cached and step <= machine.lanes // 2 and (is_thin or placement.is_pointwise or must_pack)
    # With so few filters in the lanes most would idle. In a deep layer that even repays a transpose.
    has_few, lies_planar = 2 * size_hint(shape[1]) <= machine.lanes, is_alone or _lies_planar(x)
    is_deep = step == 1 and not placement.is_pointwise and size_hint(product(weights.shape[1:])) >= SHORT_ROW
    if not PLANAR_CONV.wanted(suits and (is_alone or (has_few and (lies_planar or is_deep)))):
        return None
    x = x if lies_planar else stored(x)
    if len(space) == 1:
        space, shape = (1, *space), (*shape[:2], 1, shape[2])
        window, strides, gaps, low, high = placement
        placement = Placement((1, *window), (1, *strides), (1, *gaps), (0, *low), (0, *high))
    # LLVM spills the sums of a tile that takes every register, when its operands are found through a table.
    tile = choose_tile(
        replace(machine, registers=machine.registers - 1), x.dtype, product(shape[2:]), shape[1] // groups
    )
    result = planar_conv(
        ops.reshape(x, shape=(x.shape[0] * x.shape[1], *space, 1)),
        ops.reshape(weights, shape=(*weights.shape[:2], *placement.window)),
        shape=shape,
        placement=placement,
        groups=groups,
        tile=tile,
    )
    result = result + ops.along_axis(bias, 1, result.rank) if bias else result
    return ops.reshape(result, shape=node.output.shape)
