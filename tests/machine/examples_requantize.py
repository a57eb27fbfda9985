"""Layers for the variants of requantisation and of tables. Their inputs reach every code, and past both limits."""

import numpy as np
from variant_examples import example

from fusewright import ops
from fusewright.ops.fixed_point import every_byte, look_up, rescale
from fusewright.ops.quantisation import Quantisation

SUMS = np.arange(-3000, 3000, dtype=np.int16).reshape(2, 3, 25, 40)
FACTORS = np.float32([0.25, 0.0913, 0.4]).reshape(3, 1, 1)
CODES = Quantisation(np.array(0.05, np.float32), np.array(-9, np.int8))
TABLE = np.random.default_rng(0).permutation(every_byte(np.uint8))


def codes(sums, rounding="exact"):
    return CODES.requantize(ops.cast(sums, dtype=np.int32), FACTORS, rounding, low=-100)


@example("requantize_in_32_bits")
def _():
    return lambda x: rescale(ops.cast(x, dtype=np.int32), FACTORS, "twice"), SUMS


@example("requantize_by_fma")
def _():
    return codes, SUMS


@example("requantize_by_estimate")
def _():
    return lambda x: codes(x, "twice"), SUMS


@example("requantize_by_estimate", "pool_before_requantize")
def _():
    return lambda x: ops.max_pool(codes(x), window=3, strides=2, low=1), SUMS


@example("table_in_epilogue")
@example("table_in_epilogue", "table_by_shuffles")
def _():
    return lambda x: look_up(TABLE, x), SUMS


@example("requantize_by_fma", "table_in_epilogue", "hard_swish_by_arithmetic")
def _():
    reals, result = CODES.decode(every_byte(np.int8)), Quantisation.covering(-0.375, 6.1, np.int8)
    return lambda x: look_up(result.encode(reals * np.clip(reals / 6 + 0.5, 0, 1)), codes(x)), SUMS
