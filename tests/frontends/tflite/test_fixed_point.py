"""The fixed-point ops against Python's exact arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest
from support import run

import fusewright as fw
from fusewright.ops import fixed_point

HALF = Fraction(1, 2)


def twice(x, multiplier, shift):
    high = Fraction(math.floor(Fraction(x * multiplier, 2**31) + HALF), 2**shift)
    return math.floor(abs(high) + HALF) * (-1 if high < 0 else 1)


def even(x, multiplier, shift):
    return round(Fraction(x * multiplier, 2 ** (31 + shift)))


@pytest.mark.parametrize(("rounding", "oracle"), [("twice", twice), ("even", even), ("exact", even)])
def test_requantize(rounding, oracle, target):
    random = np.random.default_rng(0)
    ties = [(x, 2**30, shift) for x in range(-13, 14) for shift in (0, 1, 2)]
    extremes = [(x, m, shift) for x in (-(2**31), 2**31 - 1) for m in (0, 2**31 - 1) for shift in (0, 1, 31)]
    drawn = random.integers([-(2**31), 2**30, 0], [2**31, 2**31, 32], (500, 3)).tolist()
    rows = [*ties, *extremes, *drawn]
    if rounding == "exact":
        rows += [(x, 2**30 + near, shift) for x, _, shift in ties for near in (-1, 1)]
    inputs = [fw.ops.input(name, [len(rows)], np.int32) for name in "xms"]
    graph = fw.Graph(inputs, fixed_point.requantize(*inputs, rounding=rounding))
    (got,) = run(graph, dict(zip("xms", np.array(rows, np.int32).T, strict=True)), target)
    assert got.tolist() == [oracle(*row) for row in rows]


def test_leading_zeros(target):
    numbers = [n for bit in range(31) for n in (2**bit, 2 ** (bit + 1) - 1)]
    x = fw.ops.input("x", [len(numbers)], np.int32)
    (got,) = run(fw.Graph([x], fixed_point.leading_zeros(x)), {"x": numbers}, target)
    assert got.tolist() == [32 - n.bit_length() for n in numbers]


@pytest.mark.parametrize(
    ("factor", "parts"), [(0.75, (3 * 2**29, 0)), (3, (3 * 2**29, 2)), (1 - 2**-40, (2**30, 1)), (2**-40, (0, 0))]
)
def test_split_factor(factor, parts):
    assert fixed_point.split_factor(factor) == parts
