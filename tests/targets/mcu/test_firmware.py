"""The firmware example, and the work that the Cortex-M4 kernels save."""

import re

import numpy as np
import pytest
from c_support import need_board, on_board
from tflite_models import RELU, SAME, Builder

from examples.firmware import digits


def test_the_example_classifies_digits_it_was_not_trained_on(tmp_path):
    need_board()
    printed, labels = digits.main(tmp_path)
    guesses = [int(digit) for digit in re.findall(r"is a (\d)", printed)]
    assert np.mean(guesses == labels) >= 0.9
    assert "float" not in (tmp_path / "digits.c").read_text()


@pytest.mark.parametrize("level", ["-O3", "-Os"])
def test_a_separable_block_matches_tflite_micro_in_few_instructions(level, tmp_path):
    b, options = Builder("int8"), {"strideH": 1, "strideW": 1, "padding": SAME, "fusedActivationFunction": RELU}
    x, window, matrix = b.input(1, 12, 12, 64), b.weights(1, 3, 3, 64, axis=3), b.weights(64, 1, 1, 64, axis=0)
    operands = [x, window, b.bias(64, x, window)]
    y = b.add("DEPTHWISE_CONV_2D", operands, b.tensor(x.shape), "DepthwiseConv2D", depthMultiplier=1, **options)
    b.add("CONV_2D", [y, matrix, b.bias(64, y, matrix)], b.tensor(x.shape, reach=10), "Conv2D", **options)
    model, feed = on_board(b.save(tmp_path), tmp_path, [level]), b.feed()
    np.testing.assert_array_equal(*model.run(feed).values(), *b.run_micro(feed))
    assert model.instructions < 1.25 * 12 * 12 * 64 * (9 + 64)
    assert model.stack_bytes < 512 and model.global_bytes == 0
