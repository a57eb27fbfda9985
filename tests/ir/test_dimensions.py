"""The algebra of sizes, against integer arithmetic on random expressions."""

import math
import operator
import random

import pytest

from fusewright.ir import Requirement, Symbol, symbol, unknown
from fusewright.ir.dimensions import (
    as_symbol,
    at_most,
    bounds,
    broadcast,
    ceil_divide,
    maximum,
    minimum,
    scaled,
    substitute,
)

N, M = symbol("N"), symbol("M")
SIGNED = Symbol("signed", low=-20, high=20)
ROW = Symbol("row", limit=N + 1)
COLUMN = Symbol("column", limit=M + 1)
LANE = Symbol("lane", limit=4)
SYMBOLS = [as_symbol(N), as_symbol(M), SIGNED, ROW, COLUMN, LANE]
OPERATIONS = [
    *((function, function) for function in (operator.add, operator.add, operator.sub, operator.mul, operator.mul)),
    *((function, function) for function in (operator.floordiv, operator.floordiv, operator.mod)),
    (minimum, min),
    (maximum, max),
]


def assignments(rng, count=12):
    for _ in range(count):
        n, m = (rng.choice([0, 1, 2, 3, 4, 7, 12, 100]) for _ in range(2))
        values = [
            n,
            m,
            rng.randint(-20, 20),
            rng.choice([0, n, rng.randint(0, n)]),
            rng.randint(0, m),
            rng.randrange(4),
        ]
        yield dict(zip(SYMBOLS, values, strict=True))


def expression(rng, depth):
    """A size, and a function that computes it from the symbols' values with Python's integers."""
    if depth == 0 or rng.random() < 0.15:
        if rng.random() < 0.4:
            number = rng.choice([-3, -1, 1, 1, 2, 2, 3, 4, 6, 8])
            return number, lambda values: number
        chosen = rng.choice(SYMBOLS)
        return chosen.dimension, operator.itemgetter(chosen)
    (left, first), (right, second) = expression(rng, depth - 1), expression(rng, rng.randrange(depth))
    symbolic, exact = rng.choice(OPERATIONS[:5] if right == 0 else OPERATIONS)
    return symbolic(left, right), lambda values: exact(first(values), second(values))


def defined_values(rng, *functions):
    for values in assignments(rng):
        try:
            results = [function(values) for function in functions]
        except ZeroDivisionError:
            continue
        yield values, *results


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_the_value_and_bounds_hold(seed):
    rng = random.Random(seed)
    for _ in range(400):
        size, exact = expression(rng, 4)
        low, high = bounds(size)
        for values, want in defined_values(rng, exact):
            assert substitute(size, values) == want, (size, values)
            assert low <= want <= high, (size, values)


def test_substituting_in_stages():
    rng = random.Random(10)
    for _ in range(400):
        size, exact = expression(rng, 4)
        for values, want in defined_values(rng, exact):
            some = {chosen: values[chosen] for chosen in rng.sample(SYMBOLS, 3)}
            assert substitute(substitute(size, some), values) == want, (size, values, some)


def test_what_is_proved_is_true():
    rng, proofs = random.Random(11), 0
    for _ in range(3000):
        (small, first), (large, second) = expression(rng, 2), expression(rng, 2)
        verdicts = {relation: Requirement(small, relation, large, "").verdict() for relation in RELATIONS}
        proofs += at_most(small, large)
        for values, left, right in defined_values(rng, first, second):
            for relation, holds in RELATIONS.items():
                assert verdicts[relation] in (None, holds(left, right)), (small, relation, large, values)
    assert proofs > 300


RELATIONS = {"equal": operator.eq, "be at most": operator.le, "stretch to": lambda left, right: left in (1, right)}


def test_equal_sizes_compare_equal():
    assert (N + M) * (N - M) == N * N - M * M
    assert hash(N + M) == hash(M + N)
    assert N + 2 - N == 2
    assert (N * M * 6) // (M * 3) == N * 2
    assert (N * M + N) // (M + 1) == N
    assert N // 2 // 3 == N // 6
    assert ceil_divide(N * 4, 4) == N
    assert minimum(N, M) == minimum(M, N)
    assert (minimum(N, N + 1), maximum(N, 0)) == (N, N)
    assert symbol("N") == N
    assert unknown() != unknown()


def test_indices_below_their_limit_split_and_join():
    row, column = Symbol("row", limit=N).dimension, Symbol("column", limit=M).dimension
    assert ((row * M + column) // M, (row * M + column) % M) == (row, column)
    assert ((row * 4 + LANE.dimension) // 4, (row * 4 + LANE.dimension) % 4) == (row, LANE.dimension)
    assert at_most(row * M + column + 1, N * M)
    assert not at_most(row + 2, N)
    assert minimum(row, N - 1) == row


@pytest.mark.parametrize("sizes", [(N, M), (N, 1), (N, N * M), (N, N * N), (N, (N + 1) // 2), (N, broadcast(M, N), 1)])
def test_broadcast_gives_the_size_that_is_not_one(sizes):
    for values in assignments(random.Random(12), 200):
        others = {substitute(size, values) for size in sizes} - {1}
        if len(others) <= 1:
            assert substitute(broadcast(*sizes), values) == (others.pop() if others else 1)


@pytest.mark.parametrize("scale", [0.5, 1.5, 0.6, 1 / 3, 2.0])
def test_scaled_rounds_down(scale):
    for size in range(50):
        assert substitute(scaled(N, scale), {as_symbol(N): size}) == math.floor(size * scale)


def test_printing():
    assert repr(N * 2 - 1) == "2*N - 1"
    assert repr((N + 1) // 2) == "((N + 1) // 2)"
