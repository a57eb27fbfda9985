"""Chooses how a matrix product is cut among programs, and which units multiply, from its sizes and the card."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from fusewright.codegen.triton.tiles import tile_size
from fusewright.ir import Dimension, DType
from fusewright.ir.dimensions import ceil_divide, substitute, symbols_of
from fusewright.targets.cuda.kernels.context import Gpu

Method = Literal["matrix_vector", "multiply_add", "bfloat16x6", "tf32", "float16", "bfloat16"]
"""The first two use the ordinary arithmetic units, and the others tensor cores. The first three are true float32."""

SMALLEST_SIDE = 16
"""That of a tensor core's tile."""
WARP_LOAD = 128
"""The float32 elements that one warp loads at once."""
FEW_ROWS = 8
STAGES = 3
OPEN_SIZE = 64
"""What an open size is taken to be. Any tiling is right for any size."""


class Cost(NamedTuple):
    weight_bytes: int
    products_per_cycle: int


COSTS: dict[Method, Cost] = {
    "multiply_add": Cost(4, 90),
    "bfloat16x6": Cost(6, 240),
    "tf32": Cost(4, 720),
    "float16": Cost(2, 1440),
    "bfloat16": Cost(2, 1440),
}
"""The rates are 70% of those in the data sheet of one H100 multiprocessor. No cost here has been measured."""
FULL_RATE_RESULTS = 64 * 64
BYTES_PER_CYCLE = 32
"""From the level-2 cache to one multiprocessor."""
STEP_CYCLES = 300
"""For the barriers and waits of one step along the depth."""
LAUNCH_CYCLES = 2500
"""For the kernel that adds the splits."""


class Tiling(NamedTuple):
    """A program computes `rows` by `columns` results, going along one of `splits` parts of the depth by `step`."""

    method: Method
    rows: int
    columns: int
    step: int
    splits: int = 1
    warps: int = 4
    stages: int = STAGES


def likely(size: Dimension) -> int:
    return max(int(substitute(size, dict.fromkeys(symbols_of(size), OPEN_SIZE))), 1)


def tile_method(gpu: Gpu, dtype: DType) -> Method:
    if dtype != np.float32 or gpu.precision == "float32":
        return "multiply_add"
    return next(method for method in COSTS if method == gpu.precision)


def matrix_vector_tiling(gpu: Gpu, count: int, rows: int, columns: int, depth: int) -> Tiling:
    """A warp takes a column, or several if they are short or there are plenty."""
    step, width = tile_size(depth, WARP_LOAD), 4
    while width < tile_size(columns, 32) and (
        width * step < 4 * WARP_LOAD or count * columns > 8 * gpu.multiprocessors * width
    ):
        width *= 2
    return Tiling("matrix_vector", tile_size(rows, FEW_ROWS), width, step)


def _step_bytes(method: Method, height: int, width: int, step: int) -> int:
    return step * (4 * height + COSTS[method].weight_bytes * width)


def _candidates(gpu: Gpu, method: Method, rows: int, columns: int, depth: int, most_splits: int) -> Iterator[Tiling]:
    sides = [{tile_size(size, most, SMALLEST_SIDE) for most in (16, 32, 64, 128)} for size in (rows, columns)]
    steps = {tile_size(depth, most, SMALLEST_SIDE) for most in (16, 32, 64)}
    for height, width, step in itertools.product(*map(sorted, (*sides, steps))):
        # Half of the shared memory is left, so that a second program can work while this one waits.
        if STAGES * _step_bytes(method, height, width, step) <= gpu.shared_bytes // 2:
            for splits in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128):
                if splits == 1 or splits <= min(most_splits, depth // step // 2):
                    yield Tiling(method, height, width, step, splits, 8 if height > 64 else 4)


def _cycles(gpu: Gpu, tiling: Tiling, count: int, rows: int, columns: int, depth: int) -> float:
    method, height, width, step, splits, *_ = tiling
    programs = count * ceil_divide(rows, height) * ceil_divide(columns, width) * splits
    waves, steps = ceil_divide(programs, gpu.multiprocessors), ceil_divide(depth, step * splits)
    # A thread with few results reads more operands from shared memory for each of them.
    efficiency = min(height * width / FULL_RATE_RESULTS, 1) ** 0.5
    arithmetic = height * width * step / (COSTS[method].products_per_cycle * efficiency)
    loads = _step_bytes(method, height, width, step) / BYTES_PER_CYCLE
    stores = 4 * height * width / BYTES_PER_CYCLE
    total = waves * (steps * (max(arithmetic, loads) + STEP_CYCLES) + stores)
    return total + (splits > 1) * (LAUNCH_CYCLES + waves * stores)


def choose_tiling(
    gpu: Gpu, dtype: DType, count: Dimension, rows: Dimension, columns: Dimension, depth: Dimension
) -> Tiling:
    """For `count` products. The depth is split only if all sizes are fixed, as the parts' results take memory."""
    fixed = all(isinstance(size, int) for size in (count, rows, columns, depth))
    few_rows = isinstance(rows, int) and rows <= FEW_ROWS
    count, rows, columns, depth = map(likely, (count, rows, columns, depth))
    if few_rows:
        tiling = matrix_vector_tiling(gpu, count, rows, columns, depth)
        wanted = 2 * gpu.multiprocessors // (count * ceil_divide(columns, tiling.columns))
        return tiling._replace(splits=max(min(wanted, depth // 4096), 1) if fixed else 1)
    if dtype != np.float32:  # Only float32 has `tl.dot`. Other dtypes hold all the terms of a step at once.
        return Tiling("multiply_add", SMALLEST_SIDE, SMALLEST_SIDE, SMALLEST_SIDE)
    candidates = _candidates(gpu, tile_method(gpu, dtype), rows, columns, depth, gpu.multiprocessors if fixed else 1)
    return min(candidates, key=lambda tiling: _cycles(gpu, tiling, count, rows, columns, depth))


def attention_tiling(gpu: Gpu, heads: Dimension, queries: Dimension, keys: Dimension, width: int) -> Tiling:
    """`rows` counts queries, and `step` keys."""
    height = tile_size(queries, min(FULL_RATE_RESULTS // width, 64), SMALLEST_SIDE)
    while height > SMALLEST_SIDE and 2 * likely(heads) * ceil_divide(likely(queries), height) <= gpu.multiprocessors:
        height //= 2
    step = tile_size(keys, 32, SMALLEST_SIDE)
    return Tiling(tile_method(gpu, np.dtype(np.float32)), height, width, step, stages=2)


def recurrent_tiling(gpu: Gpu, dtype: DType, batch: Dimension, width: Dimension) -> Tiling:
    """For one step of a layer whose units are shared among programs. Each has a tile of every gate."""
    rows, units = likely(batch), likely(width)
    if rows * units > 32 * 512 and dtype == np.float32:
        return Tiling(tile_method(gpu, dtype), tile_size(rows, 64, SMALLEST_SIDE), SMALLEST_SIDE, 32)
    return Tiling("matrix_vector", tile_size(batch, 4), 4, tile_size(units, WARP_LOAD))
