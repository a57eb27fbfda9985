import math

import numpy as np
import pytest
from support import normal
from tool_models import decoder

import fusewright as fw
from fusewright import ops
from fusewright.tools import peaks, profile
from fusewright.tools.peaks import Level, Peaks

# So fast that no real kernel comes near, which would cap its limit.
MACHINE = Peaks(1e20, 4, [Level("L1", 1000, 1e16), Level("L2", 100_000, 1e15), Level("memory", math.inf, 1e14)])


@pytest.fixture(autouse=True)
def known_machine(monkeypatch):
    monkeypatch.setattr(peaks, "measure_peaks", lambda threads: MACHINE)


@pytest.mark.parametrize(
    ("length", "level", "seconds"),
    [(100, "L1", 800 / 1e16), (1000, "L2", 1e-13 + 7000 / 1e15), (25_000, "memory", 1e-13 + 99e-12 + 1e5 / 1e14)],
)
def test_a_kernel_is_measured_against_the_level_that_its_data_fits_in(length, level, seconds):
    x = ops.input("x", [length])
    (kernel,) = profile(fw.Graph([x], -x), repeats=1).kernels
    assert (kernel.limit, kernel.limit_seconds) == (level, pytest.approx(seconds, abs=0, rel=1e-6))


def test_weights_come_from_where_the_whole_models_fit():
    x = y = ops.input("x", [1, 64])
    for layer in range(10):
        y = ops.tanh(y @ (normal(64, 64) + layer))
    assert {kernel.limit for kernel in profile(fw.Graph([x], y), repeats=1).kernels} == {"memory"}


def test_a_decoders_step_is_profiled_as_sessions_run_it():
    result = profile(decoder(1), state="auto", repeats=1)
    assert result.inputs.types["attention_mask"] == "float32[1, 17]"
    assert "float32[1, 2, 17, 4]" not in [type for kernel in result.kernels for type in kernel.outputs]


def test_state_that_a_feed_leaves_out_starts_empty():
    feed = {"x0": normal(1, 3, 8), "attention_mask": normal(1, 3)}
    assert profile(decoder(1), feed, state="auto", repeats=1).inputs.types["past_0_key"] == "float32[1, 2, 0, 4]"


def test_a_loops_kernels_count_every_pass():
    x = ops.input("x", [8], np.float32)
    result = profile(fw.Graph([x], ops.while_loop(lambda step, h: [True, ops.sin(h)], [x], 5)), repeats=1)
    (sine,) = [kernel for kernel in result.kernels if kernel.operations and kernel.depth]
    assert (sine.body, sine.calls, sine.operations) == ("loop body", 5, 40)
    assert result.seconds == sum(kernel.seconds for kernel in result.kernels if not kernel.depth)
