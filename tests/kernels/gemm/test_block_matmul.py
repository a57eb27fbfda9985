"""The block-scaled microkernel, against the rounding and the product written in NumPy."""

import ml_dtypes
import numpy as np
import pytest
from machines import MACHINES, integers
from support import assert_close, normal

import fusewright as fw
from fusewright import ops
from fusewright.codegen.checked import checking
from fusewright.codegen.llvm.objects import assembly
from fusewright.lower import lower
from fusewright.lower.generation import function_of
from fusewright.lower.quantised.operands import SIGNED_QUADS
from fusewright.machine import Machine
from fusewright.machine.variants import counting, overriding
from fusewright.targets.cpu import compile_for


def operands(depth, columns, bits, size):
    """Those of `block_matmul`, and the float64 matrix that they stand for."""
    count = -(-depth // size)
    scales, codes = np.exp(normal(count, columns)) / 2**bits / 8, integers(np.int8, depth, columns, seed=1)
    if bits == 8:
        return (codes, scales), codes * scales.repeat(size, 0)[:depth].astype(float)
    codes, zeros = codes & 15, integers(np.int8, count, columns, seed=2) & 15
    matrix = (codes - zeros.repeat(size, 0)[:depth]) * scales.repeat(size, 0)[:depth].astype(float)
    return (codes.astype(ml_dtypes.uint4), scales, zeros.astype(ml_dtypes.uint4)), matrix


def rounded(x, size, top=127):
    blocks = np.pad(x, ((0, 0), (0, -x.shape[1] % size))).reshape(len(x), -1, size)
    low, span = blocks.min(2, keepdims=True), np.ptp(blocks, 2, keepdims=True)
    steps = np.rint((blocks - low) * (np.float32(top) / np.where(span > 0, span, 1)))
    return (steps * span.astype(float) / top + low).reshape(len(x), -1)[:, : x.shape[1]]


def multiplied(x, weights, size, machine, symbolic=False, avoid=(), activation_bits=7):
    value = ops.input("x", ["rows" if symbolic else len(x), x.shape[1]])
    graph = fw.Graph([value], ops.block_matmul(value, *weights, block_size=size, activation_bits=activation_bits))
    with counting() as counts, checking(), overriding(avoid=avoid):
        result = compile_for(MACHINES[machine], graph, threads=2)(x)
    assert counts["block_scaled"] or not x.size
    return result


@pytest.mark.parametrize(("machine", "avoid"), [("avx2", ["int8_quads"]), ("avx512", ()), ("neon", ())])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "bits", "size", "symbolic"),
    [(1, 96, 200, 4, 32, False), (23, 77, 50, 8, 16, True), (70, 300, 130, 4, 128, False)],
)
def test_products(machine, avoid, rows, depth, columns, bits, size, symbolic):
    weights, matrix = operands(depth, columns, bits, size)
    x = normal(rows, depth) + np.float32(np.arange(depth) // 40)
    x[0, :size], x[-1, size : 2 * size], x[:, 70] = 0, 3, 40
    got = multiplied(x, weights, size, machine, symbolic, avoid, 8 if bits == 4 else 7)
    assert_close(got, np.float32(rounded(x, size, 255 if bits == 4 else 127) @ matrix))


@pytest.mark.parametrize(("pair", "activation_bits"), [((128, 128), 7), ((1, 127), 8), ((2, 127), 8), ((127, 127), 8)])
def test_the_largest_codes_do_not_saturate(pair, activation_bits):
    x, codes = np.float32([[0] + [1] * 31]), np.outer(pair * 16, [-1, 1] * 16).clip(max=127).astype(np.int8)
    got = multiplied(x, (codes, np.ones((1, 32), np.float32)), 32, "avx2", False, ["int8_quads"], activation_bits)
    assert_close(got, x @ codes)


def test_signed_quads():
    (weights, matrix), x = operands(64, 40, 8, 32), normal(9, 64)
    with overriding(force=[SIGNED_QUADS.name]):
        got = multiplied(x, weights, 32, "neon", activation_bits=8)
    assert_close(got, np.float32(rounded(x, 32, 255) @ matrix))


@pytest.mark.parametrize(
    ("machine", "instruction"),
    [
        (Machine(32, 16, triple="x86_64-unknown-linux-gnu", features="+avx2,+ssse3,+fma"), "vpmaddubsw"),
        (Machine(16, 32, triple="aarch64-unknown-linux-gnu", features="+neon,+dotprod"), "sdot"),
    ],
)
def test_quantised_weights_are_multiplied_as_bytes(machine, instruction):
    x = ops.input("x", [8, 64])
    (step,) = lower(fw.quantize(fw.Graph([x], x @ normal(64, 64))), machine).steps
    assert assembly([function_of(step, machine, "step")], machine).count(instruction) >= 16


@pytest.mark.parametrize("bits", [8, 4])
def test_what_is_not_finite_reaches_its_own_row(bits):
    (weights, matrix), x = operands(64, 40, bits, 32), normal(9, 64)
    expected = rounded(x, 32)
    for array in x, expected:
        array[1, 3], array[2, 63], array[8, 32], array[4, :32] = np.nan, np.inf, -np.inf, np.inf
    with np.errstate(invalid="ignore"):
        expected = (expected[:, :, None] * matrix).sum(1)
    np.testing.assert_allclose(multiplied(x, weights, 32, "host"), expected, atol=1e-5)
    value = ops.input("x", x.shape)
    interpreter = fw.compile(
        fw.Graph([value], ops.block_matmul(value, *weights, block_size=32, activation_bits=7)), target="interpreter"
    )
    np.testing.assert_allclose(interpreter(x), expected, atol=1e-5)


@pytest.mark.parametrize("symbolic", [False, True])
def test_no_rows(symbolic):
    assert multiplied(normal(0, 40), operands(40, 33, 8, 32)[0], 32, "host", symbolic).shape == (0, 33)
