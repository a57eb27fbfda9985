"""Examples of the variants of selection, running sums, sampling and Fourier transforms."""

import numpy as np
from support import normal
from variant_examples import example

from fusewright import ops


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
