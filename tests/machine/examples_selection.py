"""Examples of the variants of selection, running sums, sampling and Fourier transforms."""

import numpy as np
from support import normal
from variant_examples import example

from fusewright import ops
from fusewright.ops.sampling import align_regions


def with_ties(*shape):
    return np.rint(normal(*shape) * 20)


example("argmax_along_lines")(lambda: (lambda x: ops.argmax(x, axis=1), with_ties(5, 117)))
example("rank_sort")(lambda: (ops.argsort, with_ties(3, 75)))
example("partial_selection")(lambda: (lambda x: ops.top_k(x, count=7)[1], with_ties(3, 421)))
example("compaction")(lambda: (ops.true_positions, normal(211) > 0.5))
example("scan_by_columns")(lambda: (lambda x: ops.cumulative(x, axis=1), normal(2, 70, 37)))
example("transposed_scan")(lambda: (lambda x: ops.cumulative(x, axis=1), normal(11, 75)))


@example("greedy_suppression")
def crowded_boxes():
    limit, overlap, threshold = ops.constant(20), ops.constant(np.float32(0.2)), ops.constant(np.float32(-9))
    return (
        lambda boxes, scores: ops.non_max_suppression(boxes, scores, limit, overlap, threshold),
        normal(2, 90, 4),
        with_ties(2, 3, 90),
    )


@example("prefetched_gather")
def gathered_elements():
    indices = np.random.default_rng(0).integers(-50, 50, (2, 3, 21))
    return lambda x, indices: ops.gather_elements(x, indices, axis=2), normal(3, 4, 50), indices


@example("sampling")
@example("sampling", "nhwc_sampling")
def grid():
    return ops.grid_sample, normal(2, 19, 6, 7), normal(2, 5, 7, 2)


@example("roi_align")
@example("roi_align", "roi_align_by_bins")
def regions():
    def pooled(x, *edges):
        return align_regions(x, np.int64([0, 1, 1, 0, 1]), *edges, bins=(2, 3), samples=0, mode="avg")

    return pooled, normal(2, 19, 9, 8), *(normal(4, 5) * 5 + 3)


@example("fft")
def spectrum():
    return lambda *parts: ops.stack(ops.fourier_transform(*parts), 0), *normal(2, 11, 120)


example("interleaved_pairs")(lambda: (lambda *parts: ops.stack(parts, -1), *normal(2, 3, 37)))


@example("transposed_filter")
def antialiased_resize():
    return lambda x: ops.resize(x, axes=(1, 2), sizes=(19, 11), mode="cubic", antialias=True), normal(2, 40, 50)


@example("shared_scatter")
def scattered_rows():
    indices = np.random.default_rng(0).integers(-30, 30, 5000)
    return lambda x, *updates: ops.scatter(x, *updates), normal(30, 70), indices, normal(5000, 70)


example("copied_image", "sampling", "nhwc_sampling")(lambda: (ops.grid_sample, normal(3, 3, 9, 7), normal(3, 15, 7, 2)))
