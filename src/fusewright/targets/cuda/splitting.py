"""The pass that gives each product its tiling, and splits deep sums among programs where few would have work."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cache, reduce

from fusewright import ops
from fusewright.ir import Graph, Node, Value, rebuild
from fusewright.ir.dimensions import product
from fusewright.ops.reductions import COMBINERS
from fusewright.targets.cuda.kernels.context import Gpu
from fusewright.targets.cuda.kernels.products import gemm, matmul_rows, pack
from fusewright.targets.cuda.kernels.reductions import partial_reduction, split_count
from fusewright.targets.cuda.kernels.tiling import Tiling, choose_tiling
from fusewright.targets.cuda.kernels.windows import implicit_conv

MOST_FUSED_SPLITS = 16
"""Up to so many partial results are added by whichever kernel reads their sum."""


def _sum_of_splits(parts: Value, splits: int) -> Value:
    if splits == 1:
        return parts
    if splits > MOST_FUSED_SPLITS:
        return ops.reduce_sum(parts, axes=(0,), keepdims=False)
    return reduce(operator.add, (ops.squeeze(ops.slice_axis(parts, 0, n, n + 1), 0) for n in range(splits)))


def _split_reduction(gpu: Gpu, node: Node, x: Value) -> Value | None:
    axes = node.attributes["axes"]
    if (splits := split_count(gpu, x.shape, axes)) == 1:
        return None
    parts = partial_reduction(x, axes=axes, combiner=COMBINERS[node.op], splits=splits)
    return ops.reshape(node.op(parts, axes=(0,), keepdims=False), shape=node.output.shape)


def tile_and_split(graph: Graph, gpu: Gpu) -> Graph:
    @cache
    def packed_once(weights: Value, tiling: Tiling) -> Value:
        assert weights.constant is not None
        return ops.constant(pack(weights.constant, tiling))

    def lowered(node: Node, inputs: Sequence[Value]) -> Value | None:
        if node.op in COMBINERS:
            return _split_reduction(gpu, node, inputs[0])
        if node.op not in (ops.matmul, implicit_conv):
            return None
        (a, b), shape = inputs, node.output.shape
        depth = b.shape[-2] if isinstance(b.shape[-2], int) or node.op is implicit_conv else a.shape[-1]
        batch, rows = matmul_rows(shape, b.shape[:-2]) if node.op is ops.matmul else (b.shape[:1], shape[:-1])
        tiling = choose_tiling(gpu, a.dtype, product(batch), product(rows), b.shape[-1], depth)
        packed = b.constant is not None and b.size != 0
        b = packed_once(b, tiling) if packed else b
        if node.op is ops.matmul:
            return _sum_of_splits(gemm(a, b, shape=shape, depth=depth, tiling=tiling, packed=packed), tiling.splits)
        return _sum_of_splits(node.with_inputs([a, b], tiling=tiling, packed=packed).output, tiling.splits)

    return rebuild(graph, lowered)
