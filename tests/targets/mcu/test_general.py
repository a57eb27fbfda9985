"""Ops that reach C through the general kernels."""

import numpy as np
import pytest
from c_support import on_board, on_host
from support import assert_close, normal, run

import fusewright as fw
from fusewright import ops


def check(folder, function, *arrays, build=on_host):
    inputs = [ops.input(f"x{number}", array.shape, array.dtype) for number, array in enumerate(arrays)]
    graph, feed = fw.Graph(inputs, function(*inputs)), {f"x{number}": x for number, x in enumerate(arrays)}
    model = build(graph, folder)
    for got, want in zip(model.run(feed).values(), run(graph, feed, "interpreter"), strict=True):
        assert_close(got, want, 1e-4)
    return model


def test_floats_keep_nan_and_infinity(tmp_path):
    x = np.float32([np.nan, np.inf, -np.inf, -0.0, 0.5, -2.5, 3e38, 1e-40])
    functions = ops.exp, ops.log, ops.tanh, ops.erf, ops.sqrt, ops.round, ops.relu, ops.sigmoid, ops.atan, ops.sign
    check(tmp_path, lambda x: [*(each(x) for each in functions), x + np.inf, x * -1.5], x)


@pytest.mark.parametrize("build", [on_host, on_board])
def test_integers_wrap_without_undefined_behaviour(build, tmp_path):
    def results(*values):
        functions = ops.add, ops.multiply, ops.divide, ops.modulo, ops.shift_left, ops.shift_right, ops.less
        pairs = [(ops.unsqueeze(x, 1), x) for x in values]
        return [*(each(*pair) for pair in pairs for each in functions), ops.iota(size=4) * 2**31 + values[0].size]

    extremes = [[np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 7, 40, -1] for dtype in ("i1", "u2", "i4", "i8")]
    arrays = [
        np.array(numbers).astype(dtype) for numbers, dtype in zip(extremes, ("i1", "u2", "i4", "i8"), strict=True)
    ]
    check(tmp_path, results, *arrays, build=build)


def test_products_reductions_and_movement(tmp_path):
    def results(x, y):
        heads = ops.reshape(x, shape=(1, 4, 6, 5))
        return [
            ops.softmax(x @ y),
            ops.layer_norm(x, axes=-1),
            ops.attention(heads, heads, heads, scale=0.5),
            ops.conv(x, normal(6, 2, 3), groups=3),
            ops.conv_transpose(heads, normal(4, 3, 3, 3), strides=2),
            ops.pad(ops.concatenate(x, x, axis=1), low=(0, 1, 2), high=(1, 0, 0), mode="reflect"),
            ops.argsort(x, axis=1),
            ops.cast(x, dtype=np.float16),
            x,
            ops.constant(normal(3)),
        ]

    check(tmp_path, results, normal(4, 6, 5), normal(4, 5, 7))


@pytest.mark.parametrize("flag", [True, False])
def test_branches_and_loops(flag, tmp_path):
    def results(flag, image):
        def step(number, state):
            changed = ops.tanh(ops.conv(state, normal(2, 2, 3, 3) / 4, low=1, high=1) + image)
            return True, changed, ops.reduce_sum(changed, axes=(2, 3)) * ops.cast(number, dtype=np.float32)

        return ops.if_else(
            flag, lambda: ops.while_loop(step, [image], 3), lambda: [-image, ops.full((3, 1, 2), 1, "f4")]
        )

    check(tmp_path, results, np.array(flag), normal(1, 2, 5, 4))


def test_an_index_out_of_range_sets_the_status(tmp_path):
    model = check(tmp_path, lambda indices: ops.gather(ops.constant(normal(5, 2)), indices), np.array([4, -5]))
    status = model.emitted.status_offset
    assert model.arena[status] == 0 and f"MODEL_STATUS_OFFSET {status}" in model.emitted.header
    model.run({"x0": np.array([1, 2**32])})
    assert model.arena[status] == 1


@pytest.mark.parametrize("build", [on_host, on_board])
def test_a_quantised_model_has_only_integers_and_the_answers_of_the_cpu(build, tmp_path):
    x = ops.input("x", (1, 3, 12, 12))
    y = ops.max_pool(ops.relu(ops.conv(x, normal(8, 3, 3, 3), normal(8), low=1, high=1)), window=2, strides=2)
    y = ops.relu(y + ops.conv(y, normal(8, 1, 3, 3), groups=8, low=1, high=1))
    y = ops.softmax(ops.reduce_mean(y, axes=(2, 3)) @ (normal(8, 5) / 20) + normal(5))
    samples = [{"x": normal(*x.shape, seed=seed)} for seed in range(4)]
    fw.save(fw.quantize(fw.Graph([x], y), samples, max_error=None), path := tmp_path / "int8.onnx")
    model, reference = build(path, tmp_path), fw.compile(path)
    (source,), (result,) = model.emitted.inputs, model.emitted.outputs
    assert "float" not in model.emitted.source
    for sample in samples:
        steps = np.clip(np.rint(sample["x"] / np.float32(source.scale)) + source.zero_point, -128, 127)
        got = model.run({"x": steps.astype(np.int8)})["output"]
        np.testing.assert_array_equal(
            (got.astype("f4") - result.zero_point) * np.float32(result.scale), reference(sample["x"])
        )
    assert fw.emit_c(path, float_io=True).inputs[0].dtype == np.float32


def dense(x):
    """Its columns differ in size, and two are dead."""
    sizes = np.float32([1, 0.3, 0.02, 0, 1e-9, 2, 0.7, 0.1, 1])
    return ops.reshape(x, shape=(1, 48)) @ (normal(48, 9) * sizes) + normal(9)


def conv(x):
    return ops.conv(x, normal(5, 3, 3, 3) * normal(5, 1, 1, 1), normal(5), low=1, high=1)


ENDINGS = {
    "dense": dense,
    "rectified": lambda x: ops.relu(dense(x)),
    "limited": lambda x: ops.clip(dense(x), 0, 6),
    "shifted": lambda x: ops.reshape(x, shape=(1, 48)) @ normal(48, 9) + 1,
    "sliced": lambda x: ops.slice_axis(dense(x), 1, 1, 4),
    "channels last": lambda x: ops.move_axis(conv(x), 1, -1),
    "upsampled": lambda x: ops.conv_transpose(
        ops.leaky_relu(conv(x), normal(5, 1, 1)), normal(5, 2, 3, 3), normal(2), strides=2
    ),
    "pooled": lambda x: ops.max_pool(ops.relu(conv(x)), window=2),
    "flattened sigmoid": lambda x: ops.reshape(ops.sigmoid(conv(x)), shape=(1, -1)),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_however_a_quantised_model_ends_its_integers_are_the_answers_of_the_cpu(name, tmp_path):
    x, sample = ops.input("x", (1, 3, 4, 4)), normal(1, 3, 4, 4)
    fw.save(
        fw.quantize(fw.Graph([x], ENDINGS[name](x)), [{"x": sample}], max_error=None), path := tmp_path / "int8.onnx"
    )
    model = on_host(path, tmp_path)
    (source,), (result,) = model.emitted.inputs, model.emitted.outputs
    steps = np.clip(np.rint(sample / np.float32(source.scale)) + source.zero_point, -128, 127).astype(np.int8)
    assert "float" not in model.emitted.source
    got = (model.run({"x": steps})["output"].astype("f4") - result.zero_point) * np.float32(result.scale)
    np.testing.assert_array_equal(got, fw.compile(path)(sample))


def test_hybrid_weights_stay_bytes(tmp_path):
    steps, scales = (normal(16, 32, 3, 3) * 30).astype(np.int8), np.abs(normal(16, 1, 1, 1))

    def results(x):
        y = ops.reshape(ops.conv(x, ops.dequantize(steps, scales), normal(16)), shape=(1, -1))
        return y @ ops.move_axis(ops.dequantize(steps.reshape(32, -1), np.array(0.1, "f4")), 0, 1)

    assert check(tmp_path, results, normal(1, 32, 5, 5)).emitted.constant_bytes < 2.2 * steps.size


def test_recurrent_layers(tmp_path):
    def results(x):
        layers = [("lstm", 4, 6), ("gru", 3, 5), ("rnn", 1, 4)]
        weights = {
            cell: (normal(1, gates * width, 3), normal(1, gates * width, width)) for cell, gates, width in layers
        }
        return [ops.recurrent(x, *pair, cell=cell)[0] for cell, pair in weights.items()]

    check(tmp_path, results, normal(5, 2, 3))
