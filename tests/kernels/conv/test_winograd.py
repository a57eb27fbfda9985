"""Winograd's convolution is as right as the direct form, element by element."""

import re

import numpy as np
import pytest
from fuzzing import estimates
from fuzzing.estimates import Estimate
from machines import MACHINES, THREADS, check, integers, kinds, variants
from support import normal

import fusewright as fw
from fusewright import ops
from fusewright.codegen.checked import checking
from fusewright.codegen.llvm.objects import assembly
from fusewright.lower import lower
from fusewright.lower.generation import function_of
from fusewright.machine import Machine
from fusewright.machine.variants import counting, overriding
from fusewright.targets.cpu import compile_for


def placed(rank, strides=1, dilations=1, low=0, high=0):
    given = {"strides": strides, "dilations": dilations, "low": low, "high": high}
    return {name: tuple(np.broadcast_to(item, rank).tolist()) for name, item in given.items()}


LAYERS = {
    "square": ((2, 35, 22, 27), (37, 35, 3, 3), placed(2, low=1, high=1)),
    "few patches": ((1, 64, 9, 9), (64, 64, 3, 3), placed(2, low=(0, 2), high=1)),
    "stem": ((1, 3, 70, 77), (64, 3, 7, 7), placed(2, strides=2, low=3, high=3)),
    "strided": ((3, 32, 40, 31), (96, 32, 5, 3), placed(2, strides=(2, 1), low=1)),
    "dilated": ((2, 40, 31, 35), (48, 40, 3, 3), placed(2, dilations=(2, 3), low=2, high=3)),
    "long line": ((2, 40, 333), (64, 40, 11), placed(1, dilations=5, low=25, high=20)),
    "causal": ((2, 40, 203), (48, 40, 5), placed(1, low=4)),
}


def judged(weights, where, samples, machine="avx2", symbolic=False):
    """Runs the layer on each sample, and gives the variants that it used."""
    shape = [f"n{axis}" if symbolic and axis != 1 else size for axis, size in enumerate(samples[0].shape)]
    x = ops.input("x", shape)
    with counting() as counts, checking(), np.errstate(invalid="ignore"):
        model = compile_for(MACHINES[machine], fw.Graph([x], ops.conv(x, weights, **where)), threads=THREADS[machine])
        for sample in samples:
            estimates.conv(Estimate.of(sample), weights, **where).judge(model(sample))
    return counts


def spoilt(x):
    """The same image with each of the things that must stay within their windows."""
    places = [0, -1, *np.random.default_rng(0).integers(x.size, size=4)]
    for odd_ones in ([np.inf, np.nan, -np.inf] * 2, -9999, -3e37):
        np.put(copy := x.copy(), places, odd_ones)
        yield copy
    later = np.arange(x.shape[-1]) > x.shape[-1] // 2
    yield np.where(later, np.float32(0), x)
    yield np.where(later, np.float32(-1e9), x)
    copy = np.where(later, np.float32(0), x)
    copy[:, 0] = 1000
    yield copy


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("machine", "symbolic"), [("avx2", False), ("avx512", True), ("neon", False)])
def test_no_result_notices_what_its_window_does_not_hold(name, machine, symbolic):
    shape, filters, where = LAYERS[name]
    weights = normal(*filters, seed=1)
    weights[::3, 0] = 0
    with overriding(force=["winograd"], avoid=["planar_conv"]):
        counts = judged(weights, where, [normal(*shape), *spoilt(normal(*shape))], machine, symbolic)
    assert counts["winograd"] and counts["winograd_direct_patch"]


@pytest.mark.parametrize(
    ("channels", "window", "space"),
    [(64, (3, 3), (56, 56)), (640, (3, 3), (30, 30)), (96, (5, 5), (32, 32)), (512, (5,), (400,))],
)
def test_ordinary_activations_pass_the_guard(channels, window, space):
    x = np.maximum(normal(1, channels, *space), 0)
    counts = judged(normal(32, channels, *window), placed(len(space), low=1, high=1), [x])
    assert counts["winograd"] and not counts["winograd_direct_patch"]


FILTERS = normal(32, 32, 3, 3)
EXACT_KINDS = {
    "whole numbers": np.rint(FILTERS * 3),
    "sixteenths": np.rint(FILTERS * 4) / 16,
    "positive": np.abs(FILTERS),
    "mostly zeros": FILTERS * (normal(32, 32, 3, 3, seed=1) > 0.5),
    "masked": FILTERS * np.float32([[1, 1, 1], [1, 1, 1], [1, 0, 0]]),
    "one that counts": np.concatenate([FILTERS[1:], np.ones_like(FILTERS[:1])]),
}


@pytest.mark.parametrize("kind", [*EXACT_KINDS, None])
def test_filters_whose_sums_should_be_exact_stay_direct(kind):
    x = ops.input("x", (1, 32, 48, 48))
    assert ("winograd" in variants(fw.Graph([x], ops.conv(x, EXACT_KINDS.get(kind, FILTERS))))) == (kind is None)


@pytest.mark.parametrize("dtype", ["f4", "i1"])
def test_a_patch_without_results_writes_none(dtype, machine, symbolic):
    """A long filter's segments need patches past the last result. The residual overwrites its own operand."""
    first, weights = normal(64, 8, 1), integers(np.int8, 64, 64, 7) if dtype == "i1" else normal(64, 64, 7) / 20

    def block(x):
        x = ops.conv(x, first)
        if dtype == "i1":
            y = ops.cast(ops.integer_conv(ops.cast(x > 0, dtype=np.int8), weights, low=3, high=3), dtype=np.float32)
        else:
            y = ops.conv(x, weights, low=3, high=3)
        return ops.conv(ops.relu(x + ops.relu(y) * 2 + 1) * 3 - 1, first.swapaxes(0, 1))

    with counting() as counts, overriding(force=["winograd", "integer_winograd", "winograd_segments"]):
        check(block, np.rint(normal(1, 8, 100)), machine=machine, symbolic=(0, 2) * symbolic)
    assert counts["winograd_segments"]


@pytest.mark.parametrize("dtype", ["f4", "i1"])
def test_an_empty_batch(dtype):
    weights, convolve = (normal(48, 32, 7) * 20).astype(dtype), ops.conv if dtype == "f4" else ops.integer_conv
    with overriding(force=["winograd", "integer_winograd", "winograd_segments"]):
        (result,) = check(lambda x: convolve(x, weights, low=3, high=3), np.zeros((0, 32, 13), dtype), symbolic=(0, 2))
    assert result.shape == (0, 48, 13)


@pytest.mark.parametrize("dtype", ["f4", "i1"])
def test_skip_stops_both_forms(dtype):
    x, weights = ops.input("x", (1, 64, 56, 56), dtype), (normal(64, 64, 3, 3) * 20).astype(dtype)
    graph = fw.Graph([x], (ops.conv if dtype == "f4" else ops.integer_conv)(x, weights))
    with overriding(force=["winograd", "integer_winograd"]):
        assert "winograd_conv" in kinds(graph)
        assert all("winograd" not in step.kind for step in lower(graph, MACHINES["avx2"], {"lower.winograd"}).steps)


def test_open_sizes_choose_the_algorithm_at_run_time():
    weights, where = normal(128, 128, 3), placed(1, low=1, high=1)
    assert not judged(weights, where, [normal(1, 128, 2)], symbolic=True)["winograd"]
    assert judged(weights, where, [normal(1, 128, 300)], symbolic=True)["winograd"]


@pytest.mark.parametrize("dtype", ["f4", "i1"])
@pytest.mark.parametrize("shape", [(1, 64, 56, 56), (1, 256, 14, 14)])
def test_the_products_of_winograd_keep_their_sums_in_registers(dtype, shape):
    """Code elsewhere in a kernel can push them out, which halves its speed."""
    machine = Machine(32, 16, triple="x86_64-unknown-linux-gnu", processor="znver3", features="+avx2,+fma,+sse2")
    x, weights = ops.input("x", shape, dtype), (normal(shape[1], shape[1], 3, 3) * 20).astype(dtype)
    graph = fw.Graph([x], (ops.conv if dtype == "f4" else ops.integer_conv)(x, weights, low=1, high=1))
    (step,) = (step for step in lower(graph, machine).steps if step.kind == "winograd_conv")
    blocks = re.split(r"\n\.LBB|\n\tj", assembly([function_of(step, machine, "step")], machine))
    products = max(blocks, key=lambda block: len(re.findall(r"vfmadd231ps|vpmaddwd", block)))
    assert "broadcast" in products and "%rsp" not in products
