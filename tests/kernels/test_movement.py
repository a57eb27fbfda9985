import numpy as np
import pytest
from machines import check, integers
from support import normal

from fusewright import ops

ALL = range(4)


@pytest.mark.parametrize("axes", [(0,), (2,), (0, 2), (1,), (0, 1), (0, 1, 2)])
@pytest.mark.parametrize("shape", [(3, 700, 41), (5, 0, 96), (2, 9, 1)])
def test_reductions(axes, shape, symbolic):
    check(
        lambda x: [ops.reduce_sum(x * x, axes=axes), ops.reduce_max(x, axes=axes) + 1],
        shape,
        symbolic=ALL if symbolic else (),
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_long_sums_do_not_drift(axis):
    check(lambda x: ops.reduce_mean(x, axes=axis), np.full((3_000_000, 2)[:: 1 - 2 * axis], 0.1, np.float32))


@pytest.mark.parametrize("shape", [(5, 3, 77), (2, 4, 1), (1, 2, 512)])
def test_softmax_and_norms(shape, machine, symbolic):
    def rows(x):
        scale = ops.slice_axis(x, 0, 0, 1)
        return [
            ops.softmax(x * 30),
            ops.log_softmax(x, axis=1),
            ops.layer_norm(x + 10, scale, axes=(1, 2)),
            ops.rms_norm(x, scale),
        ]

    check(rows, shape, machine=machine, symbolic=ALL if symbolic else ())


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_padding(mode, symbolic):
    check(lambda x: ops.pad(-x, low=(1, 8), high=(7, 21), mode=mode) * 2, (3, 13), symbolic=ALL if symbolic else ())


@pytest.mark.parametrize("widths", [(16, 8, 3), (5, 1, 20), (0, 9, 0)])
def test_concatenation_under_other_ops(widths, machine, symbolic):
    def joined(*parts):
        return [ops.concatenate(*parts, axis=1), ops.relu(ops.concatenate(*(part * 2 for part in parts), axis=1))]

    check(joined, *((4, width) for width in widths), machine=machine, symbolic=ALL if symbolic else ())


def test_views_of_views(machine, symbolic):
    def views(x):
        turned = ops.transpose(x + 1, permutation=(2, 0, 1))
        flat = ops.reshape(turned, shape=(x.shape[2] * x.shape[0], x.shape[1]))
        return [ops.flip(flat, [0, 1]), ops.reshape(flat, shape=(-1,)) * 2, ops.slice_axis(turned, 2, 1, x.shape[1], 3)]

    check(views, (3, 70, 81), machine=machine, symbolic=ALL if symbolic else ())


@pytest.mark.parametrize("axis", [0, 1])
def test_indexing(axis, symbolic):
    def indexed(x, indices):
        row = ops.reshape(indices, shape=(-1,))
        return [
            ops.gather(x, indices, axis=axis),
            ops.gather_elements(x, indices, axis=axis),
            ops.scatter(x, row, ops.gather(x, row) * 2, reduction="add"),
        ]

    check(indexed, (11, 19), integers(np.int32, 5, 13) % 22 - 11, symbolic=ALL if symbolic else ())


@pytest.mark.parametrize("axis", [0, 1])
def test_ties_and_nan_in_sorting(axis):
    x = np.round(normal(37, 21))
    x[3, 4] = x[9, 4] = x[3, 7] = np.nan

    def ordered(x):
        extremes = [find(x, axis=axis, last=last) for find in (ops.argmax, ops.argmin) for last in (False, True)]
        return [
            *extremes,
            ops.argsort(x, axis=axis),
            ops.argsort(x, axis=axis, descending=True),
            ops.cumulative(x, axis=axis),
        ]

    check(ordered, x)


def test_nothing_is_gathered_from_an_empty_axis(machine):
    check(ops.gather, (0, 5), np.zeros(0, np.int64), machine=machine)
