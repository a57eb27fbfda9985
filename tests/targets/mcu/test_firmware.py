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


def separable_block(side, channels):
    b, options = Builder("int8"), {"strideH": 1, "strideW": 1, "padding": SAME, "fusedActivationFunction": RELU}
    x, window, matrix = (
        b.input(1, side, side, channels),
        b.weights(1, 3, 3, channels, axis=3),
        b.weights(channels, 1, 1, channels, axis=0),
    )
    operands = [x, window, b.bias(channels, x, window)]
    y = b.add("DEPTHWISE_CONV_2D", operands, b.tensor(x.shape), "DepthwiseConv2D", depthMultiplier=1, **options)
    b.add("CONV_2D", [y, matrix, b.bias(channels, y, matrix)], b.tensor(x.shape, reach=10), "Conv2D", **options)
    return b


@pytest.mark.parametrize("level", ["-O3", "-Os"])
def test_a_separable_block_matches_tflite_micro_in_few_instructions(level, tmp_path):
    b = separable_block(12, 64)
    model, feed = on_board(b.save(tmp_path), tmp_path, [level]), b.feed()
    np.testing.assert_array_equal(*model.run(feed).values(), *b.run_micro(feed))
    assert model.instructions < 1.25 * 12 * 12 * 64 * (9 + 64)
    assert model.stack_bytes < 512 and model.global_bytes == 0


HOOKS = """
#define HOOK __attribute__((no_instrument_function, used))
unsigned long __stack_chk_guard = 0x5A5A1234;
HOOK void __stack_chk_fail(void) { __builtin_trap(); }
HOOK static void clobber(void) { __asm__ volatile("mov r0, #1; mov r1, #1" ::: "r0", "r1"); }
HOOK void __cyg_profile_func_enter(void *f, void *caller) { (void)f, (void)caller, clobber(); }
HOOK void __cyg_profile_func_exit(void *f, void *caller) { (void)f, (void)caller, clobber(); }
HOOK void __sanitizer_cov_trace_pc(void) { clobber(); }
"""


@pytest.mark.parametrize(
    "flags", ["-O2 -fstack-protector-all -finstrument-functions -fsanitize-coverage=trace-pc", "-O0", "-Os -flto"]
)
def test_the_assembly_survives_flags_that_add_code_to_functions(flags, tmp_path):
    builder = separable_block(4, 8)
    (hooks := tmp_path / "hooks.c").write_text(HOOKS)
    model, feed = on_board(builder.save(tmp_path), tmp_path, flags.split(), linked=[hooks]), builder.feed()
    assert "multiply_tile" in model.emitted.source and "slide_three" in model.emitted.source
    np.testing.assert_array_equal(*model.run(feed).values(), *builder.run_micro(feed))
