"""The cost model: the constants by which lowering and kernels choose algorithms, tiles and splits.

Costs are in cycles of one core. No constant here changes whether a result is right. Each says where it comes from:
the processor's design, or timing the benchmark's models and single layers on two Zen 3 or Zen 5 cores ("tuned").
"""

from __future__ import annotations

import math

from fusewright.ir import Dimension, Shape
from fusewright.ir.dimensions import ceil_divide, maximum, minimum

# Sizes that stand in for open ones, where a choice must be made before the run. They are those of common models.
USUAL_BATCH, USUAL_CHANNELS, USUAL_SIDE, USUAL_LENGTH = 1, 64, 48, 256
"""A side is an axis of an image. A length is any other axis: of a signal, a matrix or a sequence."""
USUAL_FEW_ROWS = 32
"""For the tile of a product whose rows are open. Its choice hardly matters when they turn out to be many."""

# The arithmetic units.
CHAINS = 8
"""The independent multiply-adds that keep a core busy: it has two units, each with a latency of four cycles."""
LOAD_COST = 0.3
"""Of a load in a microkernel's inner loop, against a multiply-add. Tuned."""
FLOAT_PACE, QUAD_PACE, FUSED_PAIR_PACE = 0.5, 0.125, 0.25
"""The cycles that a vector of sums takes for one element of the depth, at two instructions a cycle: for float32, for
bytes with VNNI, and for int16 with VNNI.
"""
PAIR_PACE, PORTABLE_PAIR_PACE = 0.31, 1.0
"""The same for int16 on other x86 (measured in a bare loop), and elsewhere (four instructions for a pair)."""
TRIPLE_SHARES, TRIPLE_ROW_LOAD, TRIPLE_PANEL_LOAD = (0.34, 0.65), 0.45, 1.6
"""Fitted to the float inner product on Zen 5, against a multiply-add: the cost of a sum in a full tile and in the plain
last one, of loading an element of a row, and of loading a vector of a panel from the second cache.
"""

# Memory.
MEMORY_BYTES_PER_CYCLE = 6
"""What one core can stream: about 17 GB/s was measured. Weights come from memory, as a model's seldom fit the cache."""
PREFETCH_BYTES = 2048
"""How far ahead to fetch a stream of compressed weights. Tuned."""
FEWEST_TILES = 8
"""However long its rows are, a block of a product has so many tiles to pay for fetching each panel. Tuned."""
SHORTEST_DEPTH_BLOCK, DEEPEST_UNBLOCKED, MOST_UNFINISHED_COLUMNS = 192, 768, 1024
"""A deeper product goes by blocks of its depth, and keeps the sums of so many columns between them. Tuned."""

# Sharing work among threads. All are tuned.
NEAR_CYCLES, FAR_CYCLES = 3000, 30_000
"""Below this much work, handing a part to another core costs more than it saves: with a shared cache, and without."""
STAYING_CYCLES = 12_000
"""The same without a shared cache, for work whose data would move between cores only if it were not shared."""
TASK_CYCLES = 40_000
"""Tasks of about this length are cheap to hand out, and let an idle thread relieve a slow one."""
ROWS_IN_A_BAND = 4
"""With fewer rows of an image for each thread, much of what a window reads belongs to another thread."""
ROWS_FOR_A_WEIGHT_BYTE = 12
"""With so many rows of a product for each byte of a weight, a thread hardly notices reading all the weights."""
MOST_REPEATED_TRANSFORMS = 4
"""Up to so many threads each transform the same Winograd patches, which beats passing them between caches."""
RECURRENT_UNITS, RECURRENT_ROWS = 32, 8
"""The fewest units of a recurrent layer, and the fewest rows of its batch, that a thread takes."""
SMALLEST_SHARED_REDUCTION, REDUCTION_PARTS = 1 << 15, 16
"""A reduction of so many elements along its outermost axis is cut into at most so many parts."""

# Epilogues and loop shapes. All are tuned.
LONG_EPILOGUE, INTERLEAVED_REGISTERS = 6, 8
"""An epilogue of so many ops waits for its own results, unless it takes so many registers at a time."""
LONG_OP_COST, WIDE_REGISTERS = 12, 4
"""An op such as `tanh` costs as much as so many simple ones. A loop over it takes so many registers at a time."""
LONGEST_INTERLEAVED_AXIS = 4
"""An axis of up to so many elements is moved last by shuffles, whose number grows with its square."""
SHORT_ROW, TRANSPOSE_BLOCK = 64, 64
"""Below this many elements a row does not pay for finding its index. A transpose goes by blocks of this side."""
LONGEST_SOFTMAX_COLUMN = 512
"""A softmax along an outer axis reads its lines three times, so they must stay in the second cache."""
LONGEST_ROW_IN_LANES = 8
"""Rows of up to so many elements are reduced side by side, unrolled."""
PLANAR_UNROLLED_ROWS, PLANAR_PIXELS = 16, 512
"""On NCHW images: the tallest window whose rows share their loads, and the pixels that are convolved at a time."""
LONGEST_UNROLLED_WINDOW, KEY_BLOCK = 7, 96
"""The taps of a depthwise window that are unrolled, and the keys that attention takes at a time."""
DIRECT_PATCH_ROWS = 4
"""The windows that a patch takes at a time when Winograd's guard refuses it. Fewer wait for the weights."""
LONGEST_HEAD = 1024
"""Past this depth, a block of keys no longer stays in the cache."""
CACHED_KEYS, KEYS_OF_A_TASK = 32, 640
"""In decoding: the keys that stay in the first cache while every query reads them, and the most keys of a task."""

# When a variant pays. All are tuned.
WINOGRAD_SHARE = 0.9
"""Winograd's estimate must be below this share of the direct form's, as it also takes more memory and code."""
STRIDED_WINOGRAD_SHARE = 0.7
"""The same for floats under a stride of 2 by 2, whose large patches and filters took 1.5 times their estimate."""
INPUT_TRANSFORM, OUTPUT_TRANSFORM, PHASE_COPY = 4, 3, 8
"""Winograd's cycles for one vector: to transform it along an axis, to transform it back, and to sort it by phase."""
SEPARABLE_SAVING, LEAST_PLANAR_FILL = 2, 0.6
"""A pool goes axis by axis if that has so many times fewer taps. NCHW rows must fill this share of their vectors."""
FEW_ROWS = 2
"""Up to here, decoding compressed weights again for each row costs less than unpacking them once."""
FEWEST_FOR_CORRECTIONS = 32
"""The depth and columns that pay for the norms of 16-bit sums, or for the corrections of the inner-product trick."""
FEWEST_FOR_TRIPLES = 14, 96, 96
"""The rows, depth and columns that pay for the float inner product's copy of each row and pass over each result."""
LEAST_EVEN_PANELS = 0.4
"""The share of a matrix's panels that must suit it, since the others go plainly after the same copies."""
SHALLOWEST_SPLIT, LARGEST_SPLIT_RESULT = 2048, 128 * 128
"""Threads split the depth of a product that is so deep, and has at most so many results."""
TAPS_SHARE, MOST_SEPARATE_TAPS, TAP_CYCLES, TAP_SUM_CYCLES = 0.55, 27, 3000, 2
"""A convolution goes tap by tap below this share of the direct form's cycles, which is about Winograd's. Each tap is a
kernel, with so many cycles to start it, and to add each vector of its result.
"""
MOST_PADDING = 0.2
"""Past this share of padding along the depth, 16-bit sums gain nothing over 32-bit ones."""
MOST_OVERLAP = 2.5
"""How many windows may read a pixel, on average, if im2col is to copy each window into a row."""

# Selection, scans and sampling. These were estimated from the instructions in each loop.
SHORTEST_ARGMAX_LINE = 12
"""From this length on, combining the lanes at the end of a line costs less than gathering a lane from each line."""
RANK_SORT_VECTORS, SHORTEST_RADIX_SORT = 12, 32
"""Comparing all pairs beats a radix sort up to so many vectors of keys, and always below so many keys."""
GROUPS_FOR_A_WINNER = 4
"""With so many groups for each element that top-k wants, about 15% more than it wants pass the bound."""
SCAN_LINES, SCAN_COLUMNS = 8, 1024
"""The lines that a running sum transposes at a time, and the most totals that it keeps in the first cache."""
SMALLEST_PREFETCHED_GATHER, LONGEST_PREFETCHED_ROW = 1 << 17, 4096
"""In elements: a smaller operand is probably cached already, and a longer row would not stay in the first cache."""
FEWEST_SAMPLED_CHANNELS, PIXELS_FOR_A_SAMPLE = 3, 8
"""Moving an image's channels last pays with so many channels, and with a sample for every so many pixels."""
LARGEST_COPIED_IMAGE = 1 << 20
"""Up to so many elements, each thread that samples an image of few channels makes its own NHWC copy."""
FEWEST_INTERLEAVED = 4096
"""So many elements pay for a kernel that stacks pairs, in place of fusing them one at a time."""
LONGEST_FFT, LONGEST_LONE_FFT = 4096, 512
"""A longer transform is split in two steps: to fit the second cache, or because its few rows would leave lanes idle."""

# Decision trees. All are tuned on Zen 5.
WALK_CYCLES = 16
"""Of one row through one tree of the usual depth."""
TREE_BLOCK_ROWS = 512
"""With so many rows for each, fetching the trees from memory no longer shows."""
WALK_LIST_BITS = 9
"""The nodes that a list of 2**9 walks prefetches fit the first cache."""


def size_hint(size: Dimension, usual: int = USUAL_LENGTH) -> int:
    """A size for choosing tiles and algorithms. The code is right for any size."""
    return size if isinstance(size, int) else usual


def image_hint(shape: Shape) -> tuple[int, ...]:
    """`size_hint` for [batch, *space, channels]."""
    space = (size_hint(size, USUAL_SIDE if len(shape) > 3 else USUAL_LENGTH) for size in shape[1:-1])
    return size_hint(shape[0], USUAL_BATCH), *space, size_hint(shape[-1], USUAL_CHANNELS)


def gemm_cycles(lanes: int, rows: Dimension, steps: Dimension, columns: Dimension) -> Dimension:
    """For sharing: two multiply-adds a cycle, plus reading the weights and writing the results."""
    return ((rows + 2) * steps // 2 + 4 * rows) * ceil_divide(columns, lanes)


def streamed_gemm_cycles(
    lanes: int, rows: Dimension, depth: int, columns: int, pace: float, itemsize: int
) -> Dimension:
    """For comparing algorithms: arithmetic and the weights' way from memory, which overlap by about three quarters."""
    vectors = math.ceil(columns / lanes)
    computing = rows * math.ceil((depth * pace + 1) * vectors)
    streaming = depth * vectors * lanes * itemsize // MEMORY_BYTES_PER_CYCLE
    return maximum(computing, streaming) + minimum(computing, streaming) // 4
