"""Branches, loops and sizes that depend on data, under ONNX Runtime."""

import numpy as np
import onnx
import pytest
from support import assert_close, normal, run, run_onnxruntime

import fusewright as fw
from fusewright import ops
from fusewright.frontends.onnx_export import to_proto
from fusewright.ir import TensorType

X, FLAG, COUNT = ops.input("x", ["n", 3]), ops.input("flag", [], bool), ops.input("count", [], np.int64)
ROWS = normal(4, 3)


def runner(outputs, opset):
    model = to_proto(fw.Graph([X, FLAG, COUNT], list(outputs)), opset=opset)
    onnx.checker.check_model(model, full_check=True)
    return lambda flag=True, count=0: run_onnxruntime(
        model, {"x": ROWS, "flag": np.array(flag), "count": np.array(count, np.int64)}
    )


@pytest.mark.parametrize("opset", [11, 21])
def test_branches_use_outer_values_and_differ_in_shape(opset):
    outer = ops.exp(X)
    results = ops.if_else(
        FLAG,
        lambda: [ops.concatenate(outer, X, axis=0), outer, outer],
        lambda: [ops.constant(normal(2, 3)), X * X.shape[0], X],
    )
    go = runner([*results, ops.iota(size=results[0].shape[0])], opset)
    taken = np.concatenate([np.exp(ROWS), ROWS]), np.exp(ROWS), np.exp(ROWS), np.arange(8)
    other = normal(2, 3), ROWS * 4, ROWS, np.arange(2)
    for got, want in zip(go(True) + go(False), taken + other, strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("opset", [9, 21])
def test_a_loop_whose_state_grows(opset):
    def step(iteration, state):
        (added,) = ops.if_else(iteration < 1, lambda: [X], lambda: [-X])
        return ops.constant(True), ops.concatenate(state, added, axis=0), ops.as_value(state.shape[0])

    state, lengths = runner(ops.while_loop(step, [X], COUNT), opset)(count=3)
    assert_close(state, np.concatenate([ROWS, ROWS, -ROWS, -ROWS]))
    assert lengths.tolist() == [4, 8, 12]


@pytest.mark.parametrize("opset", [9, 21])
def test_a_loop_without_states(opset):
    results = ops.while_loop(lambda iteration: [iteration < 1, ops.gather(X, iteration)], [], COUNT, FLAG)
    go = runner(results, opset)
    assert_close(go(count=4)[0], ROWS[:2])
    assert go(False, 4)[0].shape == (0, 3)


def test_a_failing_branch_fails_only_when_taken():
    types = [TensorType(np.float32, (0, 0))]
    results = ops.if_else(FLAG, lambda: [X + 1], lambda: ops.fail(message="the shapes clash", types=types))
    go = runner(results, 13)
    assert_close(go(True)[0], ROWS + 1)
    with pytest.raises(Exception, match="the shapes clash"):
        go(False)
    model, feed = to_proto(fw.Graph([X, FLAG], list(results))), {"x": ROWS}
    assert_close(run(model, {**feed, "flag": np.array(True)}, "interpreter")[0], ROWS + 1)
    with pytest.raises(fw.Error):
        run(model, {**feed, "flag": np.array(False)}, "interpreter")


@pytest.mark.parametrize("opset", [10, 11, 21])
@pytest.mark.parametrize("count", [-(2**63), -7, 0, 5, 2**63 - 1])
def test_sizes_from_data(opset, count):
    size = ops.as_size(COUNT, signed=True)
    clamped = min(max(count, 1 - 2**31), 2**31 - 1)
    functions = [
        lambda size, n: size // 3,
        lambda size, n: (size + n) // (n - 6),
        lambda size, n: size * n - 2 * size + 1,
        lambda size, n: fw.ir.dimensions.maximum(size, n) + fw.ir.dimensions.scaled(size, 0.3),
    ]
    sizes = ops.dimensions(values=[function(size, X.shape[0]) for function in functions], shape=(4,))
    assert runner([sizes], opset)(count=count)[0].tolist() == [function(clamped, 4) for function in functions]


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize("step", [-1, 1])
@pytest.mark.parametrize("count", [0, 1, 4])
def test_slices_whose_length_is_data(opset, step, count):
    size = ops.as_size(COUNT)
    part = ops.slice(X, starts=[size - 1 if step < 0 else X.shape[0] - size, 0], sizes=[size, 3], steps=[step, 1])
    assert_close(runner([part], opset)(count=count)[0], ROWS[:count][::-1] if step < 0 else ROWS[4 - count :])


@pytest.mark.parametrize("opset", [11, 14])
@pytest.mark.parametrize("count", [0, 2])
def test_a_reshape_of_what_data_left_empty(opset, count):
    size = ops.as_size(COUNT)
    result = ops.reshape(ops.slice_axis(X, 0, 0, size), shape=[3, size, X.shape[0] // 4])
    assert_close(runner([result], opset)(count=count)[0], ROWS[:count].reshape(3, count, 1))
