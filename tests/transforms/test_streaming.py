"""The oracle is the whole model, on the whole signal."""

import numpy as np
import pytest
from c_support import on_host
from onnx_text import parse
from stateful_models import FedBack
from support import assert_close, normal, run_onnxruntime

import fusewright as fw
from fusewright import ops
from fusewright.ir.state import initial_value, state_pairs

CHANNELS = 4


def joined(run, signal, step, axis=2, out_axis=2):
    chunks = np.split(signal, signal.shape[axis] // step, axis)
    return np.concatenate([run(np.ascontiguousarray(chunk)) for chunk in chunks], out_axis)


def assert_streams(graph, signal, step, axis=2, out_axis=2, target="interpreter", whole=None):
    """Returns the delay."""
    whole = fw.compile(graph, target="interpreter", optimize=False)(signal) if whole is None else whole
    streamed = fw.streaming(graph, axis=axis, step=step)
    session, delay = fw.compile(streamed, target=target).session(), streamed.metadata["delay"]
    got = np.moveaxis(joined(session, signal, step, axis, out_axis), out_axis, 0)[delay:]
    count = min(len(got), whole.shape[out_axis])
    assert count >= whole.shape[out_axis] // 4
    assert_close(got[:count], np.moveaxis(whole, out_axis, 0)[:count], 1e-4)
    return delay


class RandomNetwork:
    """Layers on [batch, channels, time]. `rate` is the product of the strides, and so a step that they divide."""

    def __init__(self, seed):
        self.random, self.rate = np.random.default_rng(seed), 1

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def weights(self, *shape):
        return (self.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)

    def stride(self):
        self.rate *= (stride := self.pick(1, 1, 2, 3) if self.rate < 4 else 1)
        return stride

    def conv(self, x, same=False):
        taps, gap, groups = self.pick(1, 2, 3, 5), self.pick(1, 1, 2, 7), self.pick(1, 2, CHANNELS)
        low = int(self.random.integers((taps - 1) * gap + (1 if same else 3)))
        settings = {"high": (taps - 1) * gap - low} if same else {"strides": self.stride(), "high": self.pick(0, 2)}
        filters = self.weights(CHANNELS, CHANNELS // groups, taps)
        return ops.conv(x, filters, self.weights(CHANNELS), dilations=gap, groups=groups, low=low, **settings)

    def branches(self, x):
        return ops.tanh(self.conv(self.conv(x, same=True), same=True)) * self.conv(x, same=True) + x

    def transposed(self, x):
        groups = self.pick(1, 2)
        filters = self.weights(CHANNELS, CHANNELS // groups, self.pick(1, 2, 4))
        settings = {"strides": self.pick(1, 2, 3), "dilations": self.pick(1, 2), "low": self.pick(0, 1, 2)}
        return ops.conv_transpose(x, filters, self.weights(CHANNELS), groups=groups, **settings)

    def pool(self, x):
        settings = {"window": 3, "strides": self.stride(), "low": self.pick(0, 1, 2), "dilations": self.pick(1, 2)}
        counted = {"count_padding": self.pick(False, True)}
        return ops.max_pool(x, **settings) if self.pick(0, 1) else ops.average_pool(x, **settings, **counted)

    def pad(self, x):
        mode, edges = self.pick("constant", "edge", "reflect"), {"low": (0, 0, self.pick(1, 2, 9)), "high": (0, 0, 1)}
        return ops.sigmoid(
            ops.pad(x, np.float32(self.pick(0, 1.5)) if mode == "constant" else None, mode=mode, **edges)
        )

    def prefix(self, x):
        return ops.concatenate(ops.broadcast_to(self.weights(CHANNELS, 3), shape=(*x.shape[:2], 3)), x, axis=2)

    def crop(self, x):
        return ops.slice_axis(x, 2, self.pick(0, 1, 4), x.shape[2], self.stride())

    def running(self, x):
        if self.pick(0, 1):
            return ops.cumulative(1 + ops.tanh(x) / 64, axis=2, combiner="multiply")
        return ops.cumulative(x, axis=2) / 16

    def recurrent(self, x):
        cell, gates = self.pick(("lstm", 4), ("gru", 3), ("rnn", 1))
        weights = [self.weights(1, gates * CHANNELS, CHANNELS) for _ in range(2)]
        first = self.pick(None, ops.broadcast_to(self.weights(CHANNELS), shape=(1, x.shape[0], CHANNELS)))
        bias, x = self.weights(1, 2 * gates * CHANNELS), ops.transpose(x, permutation=(2, 0, 1))
        return ops.transpose(ops.recurrent(x, *weights, bias, None, first, cell=cell)[0], permutation=(1, 2, 0))

    def dense(self, x):
        rows = ops.transpose(x, permutation=self.pick((0, 2, 1), (2, 0, 1)))
        mixed = ops.layer_norm(ops.reshape(rows, shape=(-1, CHANNELS)) @ self.weights(CHANNELS, CHANNELS), epsilon=0.1)
        return ops.transpose(
            ops.reshape(mixed, shape=rows.shape), permutation=np.argsort(rows.node.attributes["permutation"]).tolist()
        )

    def upsample(self, x):
        if self.pick(0, 0, 1):
            return ops.reshape(ops.stack([x, -x], 3), shape=(*x.shape[:2], 2 * x.shape[2]))
        settings = {
            "mode": self.pick("nearest", "linear", "cubic"),
            "coordinate_transformation_mode": self.pick("half_pixel", "asymmetric"),
            "nearest_mode": self.pick("floor", "round_prefer_floor", "ceil"),
        }
        return ops.resize(x, axes=(2,), sizes=(x.shape[2] * self.pick(2, 3),), **settings)

    def graph(self, length):
        layers = [self.conv, self.branches, self.transposed, self.pool, self.pad, self.prefix, self.crop]
        layers += [self.running, self.recurrent, self.dense, self.upsample]
        x = y = ops.input("x", [self.pick(2, "batch"), CHANNELS, self.pick(length, "time")])
        for _ in range(self.random.integers(2, 5)):
            y = self.pick(*layers)(y)
        return fw.Graph([x], y)


@pytest.mark.parametrize("seed", range(48))
def test_random_networks(seed):
    network = RandomNetwork(seed)
    graph, target = network.graph(216), "cpu" if seed % 8 == 0 else "interpreter"
    assert_streams(graph, normal(2, CHANNELS, 216), network.rate * network.pick(1, 2, 6), target=target)


def test_a_stream_matches_a_signal_that_goes_on_past_the_gaps_of_a_transposed_convolution():
    x, signal = ops.input("x", [1, CHANNELS, "time"]), normal(1, CHANNELS, 24)
    spread = ops.conv_transpose(x, normal(CHANNELS, CHANNELS, 1), normal(CHANNELS), strides=3)
    graph = fw.Graph([x], ops.conv(spread, normal(2, CHANNELS, 3), low=1, high=1))
    assert_streams(graph, signal[:, :, :20], 2, whole=fw.compile(graph, target="interpreter")(signal))


def tcn(causal=True):
    x = y = ops.input("x", [1, CHANNELS, "time"])
    for gap in 1, 2, 4:
        padded = ops.pad(y, low=(0, 0, 2 * gap if causal else gap), high=(0, 0, 0 if causal else gap))
        y = y + ops.relu(
            ops.conv(padded * 0.5, normal(CHANNELS, CHANNELS, 3, seed=gap) / 2, normal(CHANNELS), dilations=gap)
        )
    return fw.Graph([x], y)


@pytest.mark.parametrize("step", [1, 5])
def test_the_delay_is_how_far_the_model_looks_ahead(step):
    signal = normal(1, CHANNELS, 40)
    assert [assert_streams(tcn(causal), signal, step) for causal in (True, False)] == [0, 7]


def test_reflected_padding_adds_no_delay_of_its_own():
    x = ops.input("x", [1, CHANNELS, "time"])
    y = ops.conv(ops.relu(ops.pad(x, low=(0, 0, 3), high=(0, 0, 3), mode="reflect")), normal(2, CHANNELS, 7))
    assert assert_streams(fw.Graph([x], y), normal(1, CHANNELS, 20), 1) == 3


@pytest.mark.parametrize("length", ["time", 960])
def test_a_centred_stft_streams(length):
    model = parse(
        f"""(float[2, {length}] x) => (y) {{
            padded = Pad<mode = "reflect">(x, pads)  signal = Unsqueeze(padded, last)
            spectrum = STFT(signal, hop, window)  y = ReduceL2<keepdims = 0>(spectrum, last) }}""",
        pads=[0, 48, 0, 48],
        last=[-1],
        hop=24,
        window=np.hanning(96).astype(np.float32),
    )
    (whole,) = run_onnxruntime(model, {"x": (signal := normal(2, 960))})
    assert assert_streams(fw.load(model), signal, 96, axis=1, out_axis=1, whole=whole) == 1


def test_positions_can_be_counted_and_other_axes_can_be_convolved():
    x = ops.input("x", [1, 2, 5, "time"])
    mean = ops.cumulative(x, axis=3) / ops.as_dtype(ops.iota(size=x.shape[3]) + 1, np.float32)
    y = ops.softmax(ops.conv(x - mean, normal(3, 2, 3, 2), strides=(2, 1), low=(1, 1), high=(1, 0)), axis=2)
    assert assert_streams(fw.Graph([x], y), normal(1, 2, 5, 12), 3, axis=-1, out_axis=3, target="cpu") == 0


def test_inputs_have_their_own_axes_and_outputs_share_one_delay():
    a, b, gain = ops.input("a", [1, 2, "time"]), ops.input("b", ["time", 2]), ops.input("gain", [2, 1])
    total = (a + ops.transpose(b, permutation=(1, 0))) * gain
    graph = fw.Graph([a, b, gain], {"total": total, "peak": ops.max_pool(total, window=3, low=1, high=1)})
    feed = {"a": normal(1, 2, 8), "b": normal(8, 2), "gain": normal(2, 1)}
    model = fw.compile(fw.streaming(graph, axis={"a": 2, "b": 0}, step=4), target="interpreter")
    calls = [model(feed["a"][..., at : at + 4], feed["b"][at : at + 4], feed["gain"]) for at in (0, 4)]
    assert model.metadata["delay"] == 1
    for chunks, whole in zip(
        zip(*calls, strict=True), fw.compile(graph, target="interpreter")(*feed.values()), strict=True
    ):
        assert_close(np.concatenate(chunks, 2)[..., 1:], whole[..., :-1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y = GlobalAveragePool(x)", "needs the whole signal"),
        ("y = Softmax<axis = 2>(x)", "needs the whole signal"),
        ("y = Gather<axis = 2>(x, last)", "whole signal"),
        ("y = CumSum<reverse = 1>(x, time)", "needs the whole signal"),
        ('y = RNN<hidden_size = 4, direction = "reverse">(t, w, w)', "needs the whole signal"),
        ("y = MatMul(swapped, x)", "needs the whole signal"),
        ("y = MaxPool<kernel_shape = [3], strides = [3]>(x)", "stride of 3, which does not divide the 4 positions"),
    ],
)
def test_what_cannot_be_streamed_is_named(text, message):
    model = parse(
        f"""(float[1, 4, time] x) => (y) {{
            t = Transpose<perm = [2, 0, 1]>(x)  swapped = Transpose<perm = [0, 2, 1]>(x)  [culprit] {text} }}""",
        last=-1,
        time=2,
        w=normal(1, 4, 4),
    )
    with pytest.raises(fw.Error, match=f"'culprit'.*{message}"):
        fw.streaming(fw.load(model), axis=2, step=4)


@pytest.mark.parametrize(
    ("axis", "step", "message"),
    [
        (3, 1, "no input has"),
        ({"z": 0}, 1, "names 'z'"),
        ({"x": 5}, 1, "no axis 5"),
        (2, 0, "positive"),
        (2, 1.5, "integer"),
    ],
)
def test_bad_options_are_refused(axis, step, message):
    with pytest.raises(fw.Error, match=message):
        fw.streaming(tcn(), axis=axis, step=step)


def test_a_saved_streaming_model_runs_here_and_under_onnxruntime(tmp_path):
    signal, path = normal(1, CHANNELS, 40), tmp_path / "model.onnx"
    whole = fw.compile(tcn(causal=False), target="interpreter")(signal)
    fw.save(fw.streaming(tcn(causal=False), axis=2, step=4), path)
    graph = fw.load(path)
    pairs, delay = state_pairs(graph), graph.metadata["delay"]
    oracle = FedBack(path, pairs, {x.name: initial_value(graph, x) for x in graph.inputs if x.name in pairs})
    for run in fw.compile(path), lambda x: oracle.run({"x": x})["output"]:
        assert_close(joined(run, signal, 4)[..., delay:], whole[..., :-delay])


@pytest.mark.parametrize("order", ["stream first", "quantise first"])
def test_streaming_works_with_quantisation(order, target):
    graph, signal = tcn(causal=False), normal(1, CHANNELS, 160)
    if order == "stream first":
        chunks = [{"x": chunk} for chunk in np.split(signal, 40, 2)]
        streamed = fw.quantize(fw.streaming(graph, axis=2, step=4), chunks)
    else:
        streamed = fw.streaming(fw.quantize(graph, [{"x": signal}]), axis=2, step=4)
    assert any(node.op is ops.quantize for node in streamed.nodes)
    got = joined(fw.compile(streamed, target=target), signal, 4)[..., streamed.metadata["delay"] :]
    assert_close(got, fw.compile(graph, target="interpreter")(signal)[..., :-7], 0.04)


@pytest.mark.parametrize("quantised", [False, True])
def test_streaming_works_in_c(quantised, tmp_path):
    network, x = RandomNetwork(1), ops.input("x", [1, CHANNELS, "time"])
    graph, signal = fw.Graph([x], network.recurrent(network.branches(network.pad(x)))), normal(1, CHANNELS, 48)
    graph = fw.streaming(graph, axis=2, step=4)
    graph = fw.quantize(graph, [{"x": chunk} for chunk in np.split(signal, 12, 2)]) if quantised else graph
    host = on_host(graph, tmp_path, float_io=True)
    got = joined(lambda chunk: host.run({"x": chunk})["output"], signal, 4)
    assert_close(got, joined(fw.compile(graph, target="interpreter"), signal, 4), 0.03 if quantised else 1e-5)
