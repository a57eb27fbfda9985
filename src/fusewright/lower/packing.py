"""Choosing the microkernel of a dense product, and packing the right operand for it."""

from __future__ import annotations

import math
import operator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple, cast

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Dimension, Graph, Node, Value
from fusewright.ir.dimensions import product
from fusewright.kernels.fusion.views import moves_last_axis
from fusewright.kernels.gemm.blocks import DEPTH_BLOCKS
from fusewright.kernels.gemm.float_inner_product import IS_EVEN, FloatInnerProduct
from fusewright.kernels.gemm.inner_product import FLOAT_INNER_PRODUCT
from fusewright.kernels.gemm.microkernel import Microkernel
from fusewright.kernels.gemm.product import LONGEST_SUM, MOST_PARTIAL_SUMS
from fusewright.kernels.gemm.tiles import Tile, choose_tile, choose_tile_for_triples, pack
from fusewright.kernels.gemm.unpacked import PANELS_IN_TASKS, Packing
from fusewright.kernels.gemm.weight_formats import (
    BFLOAT16,
    FLOAT16,
    HALF_FORMATS,
    SIXTEEN_BITS,
    Decoding,
    half_words,
    holds,
)
from fusewright.lower.balancing import balance, reciprocals
from fusewright.lower.grouping import LARGEST_STEP, is_fusible
from fusewright.lower.simplify import fold_constants
from fusewright.machine import Machine
from fusewright.machine.costs import (
    CHAINS,
    DEEPEST_UNBLOCKED,
    FEWEST_FOR_TRIPLES,
    LEAST_EVEN_PANELS,
    SHORTEST_DEPTH_BLOCK,
    size_hint,
)


class Packed(NamedTuple):
    operands: tuple[Value, ...]
    microkernel: Microkernel


def packed_operands(machine: Machine, b: Value, rows: Dimension, is_constant: bool, runs: Dimension = 1) -> Packed:
    """`b` is [..., depth, columns]. It `is_constant` if it rearranges a constant.

    A row of the left operand lies in so many equal `runs`, as a convolution's window does.
    """
    tile = choose_tile(machine, b.dtype, b.shape[-1], rows)
    if not (b.rank == 2 and b.dtype == np.float32 and isinstance(b.size, int) and b.size and machine.lanes > 1):
        return Packed((pack(b, tile.width),), Microkernel(tile))
    depth, columns = cast("tuple[int, int]", b.shape)
    count = _depth_blocks(depth, cast(int, runs), rows)
    blocks, packed = ops.reshape(b, shape=(count, depth // count, columns)), None
    pays = all(map(operator.ge, (size_hint(rows), depth, columns), FEWEST_FOR_TRIPLES))
    if is_constant and FLOAT_INNER_PRODUCT.wanted(pays and machine.adds_beside_multiplying):
        packed = _for_inner_product(machine, blocks, rows)
    may_decode = is_constant and (runs == 1 or count > 1)
    operands, microkernel = packed or _in_fewest_bits(machine, blocks, tile, may_decode=may_decode)
    return Packed(operands, replace(microkernel, depth_blocks=count))


def packed_in_tasks(machine: Machine, b: Value, rows: Dimension) -> Packed | None:
    """For a `b` that is not a constant, if its rows can be read as vectors."""
    *batch, depth, columns = b.shape
    if b.dtype != np.float32 or machine.lanes == 1 or _is_read_transposed(b):
        return None
    if not PANELS_IN_TASKS.wanted(size_hint(b.tensor.bytes, 1 << 30) > machine.level1_bytes):
        return None
    count = _depth_blocks(depth, 1, rows) if isinstance(depth, int) and depth else 1
    blocks = ops.reshape(b, shape=(*batch, count, depth // count, columns))
    return Packed((blocks,), Packing(choose_tile(machine, b.dtype, columns, rows), depth_blocks=count))


def _is_read_transposed(value: Value) -> bool:
    """Whether the last axis moves in one of the nodes that a kernel would compute as it reads the value."""
    pending, seen = [value], set[Node]()
    while pending and len(seen) < LARGEST_STEP:
        if (node := pending.pop().node) and node not in seen and is_fusible(node):
            seen.add(node)
            pending += node.operands
    return any(map(moves_last_axis, seen))


def _depth_blocks(depth: int, runs: int, rows: Dimension) -> int:
    """The fewest parts that are each one sum, and lie within a run."""
    lengths = (length for length in range(LONGEST_SUM, SHORTEST_DEPTH_BLOCK - 1, -16) if depth // runs % length == 0)
    count = depth // next(lengths, depth)
    pays = depth > DEEPEST_UNBLOCKED and size_hint(rows) > CHAINS
    return count if count <= MOST_PARTIAL_SUMS and DEPTH_BLOCKS.wanted(pays) else 1


def _array(x: Value) -> Array:
    (result,) = fold_constants(Graph([], x)).outputs.values()
    return np.asarray(result.constant)


def _in_fewest_bits(
    machine: Machine, blocks: Value, tile: Tile, scales: tuple[Array, ...] = (), may_decode: bool = True
) -> Packed:
    """The panels of [blocks, depth, columns] times the `scales`, one block after another."""
    depth, scaled = cast(int, blocks.shape[1]), reduce(operator.mul, scales, blocks)
    panels = pack(scaled, tile.width)
    panels = ops.reshape(panels, shape=(product(panels.shape[:2]), *panels.shape[2:]))
    streams = size_hint(blocks.tensor.bytes) > machine.level2_bytes // 4
    suits = may_decode and depth % 16 == 0 and SIXTEEN_BITS.wanted(streams)
    for dtype in [BFLOAT16, *[FLOAT16] * machine.converts_halves] if suits else []:
        if holds(dtype, _array(blocks)) and (not scales or holds(dtype, _array(scaled))):
            words = half_words(panels, dtype=dtype, lanes=tile.lanes)
            return Packed((words,), Decoding(tile, HALF_FORMATS[dtype], math.gcd(depth, 128)))
    return Packed((panels,), Microkernel(tile))


def _for_inner_product(machine: Machine, blocks: Value, rows: Dimension) -> Packed | None:
    with np.errstate(all="ignore"):
        balances = [balanced for block in _array(blocks) if (balanced := balance(block))]
    if len(balances) < cast(int, blocks.shape[0]):
        return None
    channels, columns, surpluses, is_even = map(np.stack, zip(*balances, strict=True))
    tile = choose_tile_for_triples(machine, blocks.shape[2], rows)
    terms = np.stack([columns, -surpluses, is_even], dtype=np.float32)
    terms = np.pad(terms, [(0, 0), (0, 0), (0, -terms.shape[2] % tile.width)], "edge").reshape(3, -1, tile.width)
    terms[IS_EVEN] = terms[IS_EVEN].min(1, keepdims=True)
    if not FLOAT_INNER_PRODUCT.wanted(terms[IS_EVEN].mean() >= LEAST_EVEN_PANELS):
        return None
    scales = reciprocals(channels)[:, :, None], reciprocals(columns)[:, None]
    (panels,), plain = _in_fewest_bits(machine, blocks, tile, scales)
    constants = ops.constant(terms.swapaxes(0, 1).copy()), ops.constant(channels.ravel())
    return Packed((panels, *constants), FloatInnerProduct(tile, plain))
