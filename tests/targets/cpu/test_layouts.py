import numpy as np
import pytest
import torch
from machines import MACHINES, kinds
from support import assert_close, normal, run

import fusewright as fw
from fusewright import ops
from fusewright.lower import lower
from fusewright.lower.generation import function_of, structure
from fusewright.targets.cpu import driver


def convolved(x, weights):
    return getattr(torch, f"conv{x.ndim - 2}d")(torch.from_numpy(x), torch.from_numpy(weights)).numpy()


def test_flatten_and_slice_after_a_convolution(target):
    data, weights, x = normal(2, 16, 16, 16), normal(64, 16, 3, 3), ops.input("x", (2, 16, 16, 16))
    rows = ops.slice_axis(ops.reshape(ops.conv(x, weights), shape=(2, -1)), 0, 0, 1)
    (result,) = run(fw.Graph([x], rows), {"x": data}, target)
    assert_close(result, convolved(data, weights).reshape(2, 12544)[:1])


@pytest.mark.parametrize("channels", [3, 8, 17, 45, 64])
def test_reshapes_keep_the_logical_order(channels):
    data, weights, x = normal(1, 4, 5, 8), normal(channels, 4, 2, 3), ops.input("x", (1, 4, 5, 8))
    shapes = [
        (-1,),
        (channels, 24),
        (channels, 4, 6),
        (1, 2 * channels, 2, 6),
        (1, channels, 1, 4, 6),
        (4, channels, 6),
    ]
    results = run(
        fw.Graph([x], [ops.relu(ops.reshape(ops.conv(x, weights), shape=shape)) for shape in shapes]), {"x": data}
    )
    for result, shape in zip(results, shapes, strict=True):
        assert result.flags.c_contiguous
        assert_close(result, np.maximum(convolved(data, weights), 0).reshape(shape))


def test_a_convolution_feeds_a_dense_layer_and_another_convolution(target):
    data, first, second, dense = normal(2, 3, 7, 6), normal(5, 3, 3, 3), normal(4, 5, 2, 2), normal(100, 9)
    x = ops.input("x", ("batch", 3, 7, 6))
    shared, middle = ops.conv(x, first), convolved(data, first)
    results = run(
        fw.Graph([x], [ops.reshape(shared, shape=(-1, 100)) @ dense, ops.conv(shared, second)]), {"x": data}, target
    )
    assert_close(results[0], middle.reshape(2, 100) @ dense)
    assert_close(results[1], convolved(middle, second))


def test_a_dense_layer_on_each_frame_of_an_image_takes_it_as_it_lies(target):
    data, filters, dense = normal(2, 3, 9, 6), normal(5, 3, 3, 3), normal(20, 9)
    x = ops.input("x", (2, 3, 9, 6))
    frames = ops.reshape(ops.move_axis(ops.conv(x, filters), 1, 2), shape=(2, 7, 20))
    (result,) = run(fw.Graph([x], frames @ dense), {"x": data}, target)
    assert_close(result, convolved(data, filters).swapaxes(1, 2).reshape(2, 7, 20) @ dense)


def test_a_network_changes_its_layout_once_each_way():
    x = ops.input("x", ("batch", 3, "height", "width"))
    first = ops.relu(ops.conv(x, normal(16, 3, 3, 3)))
    gate = ops.sigmoid(ops.conv(ops.reduce_mean(first, axes=(2, 3), keepdims=True), normal(16, 16, 1, 1)))
    joined = ops.concatenate(first * gate, ops.max_pool(first, window=3, low=1, high=1), axis=1)
    last = ops.softmax(ops.conv(ops.slice_axis(joined, 1, 4, 28), normal(5, 24, 1, 1)), axis=1)
    steps = lower(fw.optimize(fw.Graph([x], last)), MACHINES["avx2"]).steps
    assert [number for number, step in enumerate(steps) for node in step.nodes if node.op is ops.transpose] == [
        0,
        len(steps) - 1,
    ]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("bias", [(), (1,), (3,), (2, 1), (2, 3)])
def test_a_dense_layer_is_one_kernel(bias, transposed):
    x = ops.input("x", (4, 2) if transposed else (2, 4))
    product = (ops.move_axis(x, 0, 1) if transposed else x) @ ops.move_axis(ops.constant(normal(3, 4)), 0, 1)
    assert kinds(fw.Graph([x], ops.relu(product * 2 + normal(*bias) * 3))) == ["gemm"]


def test_only_equal_kernels_share_their_code():
    def key(function, *shapes, dtype=np.float32):
        inputs = [ops.input(f"x{number}", shape, dtype) for number, shape in enumerate(shapes)]
        (step,) = lower(fw.Graph(inputs, function(*inputs)), MACHINES["avx2"]).steps
        return structure(step)

    def join(*parts):
        return ops.concatenate(*(ops.reshape(part, shape=(-1,)) for part in parts), axis=0)

    keys = [
        key(join, (2, 3), (4,)),
        key(join, (2,), (3, 4)),
        key(join, (2, 3), (4,), dtype=np.int32),
        key(lambda x: x + 0.0, (3, 3)),
        key(lambda x: x + -0.0, (3, 3)),
        key(lambda x: ops.move_axis(x, 0, 1) + 0.0, (3, 3)),
        key(lambda x: x + x, (3, 3)),
    ]
    assert len(set(keys)) == len(keys) and key(join, (2, 3), (4,)) == keys[0]


def test_steps_that_differ_only_in_their_open_sizes_share_a_kernel(monkeypatch):
    traced = []
    monkeypatch.setattr(driver, "function_of", lambda *arguments: traced.append(1) or function_of(*arguments))
    shapes = {"a": ["m", "n"], "b": ["p", "q"], "swapped": ["q", "p"], "square": ["r", "r"]}
    inputs = [ops.input(name, shape) for name, shape in shapes.items()]
    graph = fw.Graph(inputs, {f"{x.name}_out": ops.softmax(x, axis=1) for x in inputs})
    feed = {"a": normal(3, 5), "b": normal(7, 33), "swapped": normal(33, 7), "square": normal(4, 4)}
    results = fw.compile(graph, cache=False).run(feed)
    assert len(traced) == 3
    for name, x in feed.items():
        assert_close(results[f"{name}_out"], np.exp(x) / np.exp(x).sum(1, keepdims=True))


def test_the_arena_is_reused():
    y = x = ops.input("x", (64, 64))
    for seed in range(12):
        y = ops.tanh(y @ normal(64, 64, seed=seed)) @ normal(64, 64) + y
    blocks = lower(fw.Graph([x], y), MACHINES["avx2"]).arena({})
    assert max(block.offset + block.bytes for block in blocks) == 2 * 64 * 64 * 4


@pytest.mark.parametrize("size", [36, "size"])
@pytest.mark.parametrize(("grouped", "factor"), [((4, -1), (4, 1)), ((4, 8, -1), (4, 8, 1)), ((4, 8, -1), (8, 1))])
def test_a_group_norm_keeps_the_layout(size, grouped, factor):
    data, weights, x = normal(1, 3, 36, 36), normal(32, 3, 1, 1), ops.input("x", (1, 3, size, size))
    image = ops.conv(x, weights)
    axes = tuple(range(2, len(grouped) + 1))
    normed = ops.layer_norm(
        ops.reshape(image, shape=(1, *grouped)), normal(*factor), normal(*factor, seed=1), axes=axes
    )
    graph = fw.Graph([x], ops.conv(ops.relu(ops.reshape(normed, shape=image.shape)), normal(3, 32, 1, 1)))
    groups = convolved(data, weights).reshape(1, *grouped).astype(np.float64)
    expected = (groups - groups.mean(axes, keepdims=True)) / np.sqrt(groups.var(axes, keepdims=True) + 1e-5)
    expected = (expected * normal(*factor) + normal(*factor, seed=1)).reshape(1, 32, 36, 36).astype(np.float32)
    assert_close(run(graph, {"x": data})[0], convolved(np.maximum(expected, 0), normal(3, 32, 1, 1)))
    assert "layer_norm" not in kinds(graph)


@pytest.mark.parametrize("side", [9, "side"])
def test_a_channel_shuffle_stays_channels_last(side):
    data, first, second = normal(2, 12, 9, 9), normal(20, 12, 1, 1), normal(24, 40, 1, 1)
    x = ops.input("x", (2, 12, side, 9))
    half = ops.conv(x, first)
    halves = ops.reshape(ops.concatenate(half, ops.relu(half), axis=1), shape=(2, 2, 20, *x.shape[2:]))
    shuffled = ops.reshape(ops.move_axis(halves, 1, 2), shape=(2, 40, *x.shape[2:]))
    graph = fw.Graph([x], ops.conv(ops.relu(shuffled), second))
    results = [step.outputs[0] for step in lower(graph, MACHINES["avx2"]).steps]
    assert all(value.shape[1] == x.shape[2] for value in results[:-1])
    half = convolved(data, first)
    mixed = torch.channel_shuffle(torch.from_numpy(np.concatenate([half, half.clip(0)], 1)), 2).relu()
    assert_close(fw.compile(graph)(data), convolved(mixed.numpy(), second))
