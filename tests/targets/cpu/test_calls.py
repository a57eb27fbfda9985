import gc
import multiprocessing
import os
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, normal

import fusewright as fw
from fusewright import ops
from fusewright.codegen.llvm import functions as llvm_functions
from fusewright.runtime.output_memory import USES_BEFORE_HUGE_PAGES

WEIGHTS = normal(96, 200)


def build(target="cpu", **options):
    x, y = ops.input("x", ["batch", 96]), ops.input("y", ["batch", 200])
    return fw.compile(fw.Graph([x, y], {"sum": ops.relu(x @ WEIGHTS) + y, "same": y}), target=target, **options)


def expected(x, y):
    return np.maximum(x @ WEIGHTS, 0) + y


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"x": normal(2, 96)}, "'y'.*missing"),
        ({"x": normal(2, 96), "y": normal(2, 200), "z": 1}, "no input 'z'"),
        (
            {"x": normal(2, 96, dtype=np.float64), "y": normal(2, 200)},
            r"'x' must be float32\[batch, 96\], got float64\[2, 96\]",
        ),
        ({"x": normal(96), "y": normal(2, 200)}, r"'x' must be float32\[batch, 96\], got float32\[96\]"),
        ({"x": normal(2, 95), "y": normal(2, 200)}, r"'x' must be .*\[2, 95\]"),
        ({"x": normal(2, 96), "y": normal(3, 200)}, r"'y' must be .*\[3, 200\], but 'x' makes batch = 2"),
        ({"x": None, "y": normal(3, 200)}, "'x' must be"),
        ([normal(2, 96)], "expected a dict"),
    ],
)
def test_bad_inputs_are_named(feed, message, target):
    with pytest.raises(fw.Error, match=message):
        build(target).run(feed)


def test_arrays_of_any_layout(target):
    model, x, y = build(target), normal(5, 96), normal(5, 200)
    frozen, unaligned = x.copy(), np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    frozen.flags.writeable = False
    for variant in (
        np.asfortranarray(x),
        x.repeat(2, 0)[::2],
        x[::-1].copy()[::-1],
        frozen,
        unaligned,
        x.astype(">f4"),
        x.tolist(),
    ):
        assert_close(model(variant, y)[0], expected(x, y))


def test_outputs_are_new_plain_arrays(target):
    model, x, y = build(target), normal(5, 96), normal(5, 200)
    first = model.run({"y": y, "x": x})
    model(x * 2, y * 2)
    assert list(first) == ["sum", "same"] and not np.shares_memory(first["same"], y)
    assert all(array.flags.c_contiguous and array.flags.writeable for array in first.values())
    assert_close(first["sum"], expected(x, y))


def test_calls_leave_no_references():
    model, x, y = build(), normal(5, 96), normal(5, 200)
    model(x, y)
    before = sys.getrefcount(x), sys.getrefcount(y)
    for _ in range(50):
        result = weakref.ref(model.run({"x": x, "y": y})["sum"])
        with pytest.raises(fw.Error):
            model(x, y[:2])
    gc.collect()
    assert (sys.getrefcount(x), sys.getrefcount(y)) == before and result() is None


def test_a_thousand_shapes_from_several_threads_need_no_compile_and_bounded_memory(monkeypatch):
    model, x, y = build(), normal(1000, 96), normal(1000, 200)
    monkeypatch.setattr(llvm_functions.FunctionPrinter, "block", None)
    whole = expected(x, y)
    with ThreadPoolExecutor(4) as executor:
        errors = executor.map(
            lambda rows: np.abs(model(x[:rows], y[:rows])[0] - whole[:rows]).max(initial=0), range(1000)
        )
        assert max(errors) < 1e-4
    assert model.workspace_count <= 4


def test_dropped_models_leave_nothing_behind():
    build()(normal(900, 96), normal(900, 200))
    threads, model = threading.active_count(), build()
    model(normal(900, 96), normal(900, 200))
    weights = weakref.ref(model.executable.weights)
    del model
    assert weights() is None and threading.active_count() == threads


def _run_in_child(model, connection):
    connection.send(model(normal(900, 96), normal(900, 200))[0])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform cannot fork")
def test_a_model_works_after_a_fork():
    model, context = build(), multiprocessing.get_context("fork")
    here = model(normal(900, 96), normal(900, 200))[0]
    ours, theirs = context.Pipe()
    child = context.Process(target=_run_in_child, args=(model, theirs))
    child.start()
    assert ours.poll(60)
    np.testing.assert_array_equal(ours.recv(), here)
    child.join()


def test_a_model_pickles():
    model = pickle.loads(pickle.dumps(build()))
    assert_close(model(normal(3, 96), normal(3, 200))[0], expected(normal(3, 96), normal(3, 200)))
    with pytest.raises(fw.Error, match="batch = 3"):
        model(normal(3, 96), normal(4, 200))


@pytest.mark.parametrize("index", [5, -6, 2**62])
def test_an_index_out_of_range_is_an_error(index, target):
    indices = ops.input("indices", ["n"], np.int64)
    with fw.ir.originating_from(["embed"]):
        model = fw.compile(fw.Graph([indices], ops.gather(normal(5, 64), indices)), target=target)
    with pytest.raises(fw.Error, match=f"embed.*{index} is out of range for an axis of length 5"):
        model(np.array([0] * 50_000 + [index]))
    assert_close(model(np.array([-1])), normal(5, 64)[-1:])


def test_an_image_too_small_for_its_window_is_an_error(target):
    x = ops.input("image", [1, 1, "height", "width"])
    model = fw.compile(fw.Graph([x], ops.conv(x, normal(2, 1, 5, 5))), target=target)
    with pytest.raises(fw.Error, match=r"window must fit.*'image' of shape \[1, 1, 9, 4\]"):
        model(normal(1, 1, 9, 4))


def test_sizes_that_overflow_are_refused():
    x = ops.input("x", ["n", 0])
    size = x.shape[0]
    model = fw.compile(fw.Graph([x], ops.reduce_sum(ops.iota(size=size * size * size * size))))
    assert model(np.zeros((2, 0), np.float32)) == 120
    with pytest.raises(fw.Error, match="past the limit"):
        model(np.zeros((2**16, 0), np.float32))


def test_a_large_output_is_reused_only_once_nothing_views_it():
    model, x, y = build(), normal(500, 96), normal(500, 200)
    view = model(x, y)[1][3:].T
    address = view.ctypes.data - 3 * 200 * 4
    for _ in range(5):
        assert address not in [result.ctypes.data for result in model(x, -y)]
    np.testing.assert_array_equal(view, y[3:].T)
    del view
    results = model(x, y)
    assert address in [result.ctypes.data for result in results]
    assert all(
        type(result) is np.ndarray and result.flags.writeable and result.flags.c_contiguous for result in results
    )


def test_outputs_stay_apart_when_their_memory_moves_to_huge_pages():
    x = fw.ops.input("x", [400_000])
    model, kept = fw.compile(fw.Graph([x], -x)), []
    for number in range(6):
        for _ in range(USES_BEFORE_HUGE_PAGES - 2 + number):
            model(np.zeros(400_000, np.float32))  # Its memory comes back.
        kept.append(model(np.full(400_000, number, np.float32)))
    np.testing.assert_array_equal(kept, np.broadcast_to(-np.arange(6)[:, None], (6, 400_000)))
