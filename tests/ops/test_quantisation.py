"""The description of a quantised tensor, against NumPy and Python's integers."""

from fractions import Fraction
from math import floor

import ml_dtypes
import numpy as np
import pytest
from support import normal, run

import fusewright as fw
from fusewright import ops
from fusewright.ops.fixed_point import rescale
from fusewright.ops.quantisation import Blocks, Quantisation

SCALES, ZEROS = np.exp(normal(3, 4)) / 9, np.arange(-6, 6, dtype=np.int8).reshape(3, 4)
FORMS = {
    "tensor": (Quantisation.by_axis(SCALES[0, :1], ZEROS[0, :1], 1, 2), lambda item: item[0, 0]),
    "axis": (Quantisation.by_axis(SCALES[:, 0], ZEROS[:, 0], 0, 2), lambda item: item[:, :1]),
    "blocks": (Quantisation(SCALES, ZEROS, blocks=Blocks(1, 3)), lambda item: item.repeat(3, 1)[:, :10]),
    "4 bits": (
        Quantisation(SCALES, ZEROS.astype(ml_dtypes.int4), blocks=Blocks(1, 3)),
        lambda item: item.repeat(3, 1)[:, :10],
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_arrays_and_graphs_round_alike(name, target):
    (form, spread), reals, x = FORMS[name], normal(3, 10, seed=1) * 9, ops.input("x", [3, 10])
    codes = np.clip(np.rint(reals / spread(SCALES)) + spread(ZEROS), *((-8, 7) if name == "4 bits" else (-128, 127)))
    expected, rounded = (codes - spread(ZEROS)) * spread(SCALES), form.dequantize(form.quantize(x))
    np.testing.assert_array_equal(form.decode(form.encode(reals)), expected)
    np.testing.assert_array_equal(run(fw.Graph([x], rounded), {"x": reals}, target)[0], expected)
    np.testing.assert_array_equal(Quantisation.of(rounded.node).encode(reals).astype(int), codes)


def test_scales_must_match_the_blocks():
    with pytest.raises(fw.Error, match="dequantize_blocks"):
        ops.dequantize_blocks(np.zeros((3, 13), np.int8), SCALES, axis=1, block_size=3)


def test_the_code_of_a_half():
    form = Quantisation(np.array(2, np.float32), np.array(127, np.int8))
    assert [form.code_of(real) for real in (-5, np.inf, -1e300)] == [125, 127, -128]
    assert form.code_of(-5, half_away=True) == 124


@pytest.mark.parametrize("factor", [Fraction(3, 2**20), Fraction(1, 2), Fraction(5, 4)])
def test_int64_sums_are_rounded_once_with_halves_up(factor, target):
    sums, x = np.int64([-(2**19), -3, -2, -1, 1, 2, 2**19, 2**30 + 1]), ops.input("x", [8], np.int64)
    (got,) = run(fw.Graph([x], rescale(x, float(factor))), {"x": sums}, target)
    assert got.tolist() == [floor(item * factor + Fraction(1, 2)) for item in sums.tolist()]
