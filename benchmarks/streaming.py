"""Times a streamed model's calls beside tract's pulsed form of it, on one thread, and checks both.

python -m benchmarks.streaming      (needs `pip install tract`)
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import tract

import fusewright as fw
from fusewright import ops

POSITIONS = 4096
random = np.random.default_rng(0)


def weights(*shape):
    return random.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:])))


def layer(x, filters, taps=1, *, gap=1, stride=1, groups=1, ahead=0):
    behind = (taps - 1) * gap + 1 - stride - ahead
    settings = {"dilations": gap, "strides": stride, "groups": groups, "low": behind, "high": ahead}
    return ops.conv(x, weights(filters, x.shape[1] // groups, taps), weights(filters) / 4, **settings)


def gated_dilations(x):
    x = layer(x, 64)
    for gap in 1, 2, 4, 8, 16, 32, 64:
        x = x + layer(ops.tanh(layer(x, 64, 2, gap=gap)) * ops.sigmoid(layer(x, 64, 2, gap=gap)), 64)
    return layer(x, 4)


def strides_and_gru(x):
    x = ops.relu(layer(ops.relu(layer(x, 64, 4, stride=2)), 64, 4, stride=2))
    matrices = weights(384, 64)[None], weights(384, 128)[None]
    hidden, _ = ops.recurrent(ops.move_axis(x, 2, 0), *matrices, cell="gru", reset_after=True)
    return layer(ops.move_axis(hidden, 0, 2), 8)


def centred_depthwise(x):
    x = layer(x, 128)
    for gap in 1, 2, 4, 8:
        x = x + layer(ops.relu(layer(x, 128, 5, gap=gap, groups=128, ahead=2 * gap)), 128)
    return layer(x, 8)


def with_fusewright(path, step):
    graph = fw.streaming(fw.load(path), axis=2, step=step)
    return fw.compile(graph, threads=1).session(), graph.metadata["delay"]


def with_tract(path, step):
    model = tract.onnx().load(path).into_model()
    model.transform(tract.Pulse(step, symbol="time"))
    delay = model.property("pulse.delay").to_numpy().item()
    state = model.into_runnable().spawn_state()
    return lambda chunk: state.run([chunk])[0].to_numpy(), delay


def microseconds(run, delay, chunks, whole):
    results, stamps = [], [time.perf_counter()]
    for chunk in chunks:
        results.append(run(chunk))
        stamps.append(time.perf_counter())
    joined = np.concatenate(results, 2)[..., delay:]
    np.testing.assert_allclose(joined, whole[..., : joined.shape[2]], atol=1e-4 * whole.std())
    return 1e6 * np.median(np.diff(stamps))


def main(path):
    signal, ratios = random.standard_normal((1, 16, POSITIONS), np.float32), []
    print("| model | step | Fusewright | tract | speed-up |\n|---|--:|--:|--:|--:|")
    for network, steps in (gated_dilations, (1, 32)), (strides_and_gru, (4, 32)), (centred_depthwise, (1, 16)):
        x = ops.input("x", [1, 16, "time"])
        fw.save(fw.Graph([x], network(x)), path, opset=17)
        (whole,) = onnxruntime.InferenceSession(path).run(None, {"x": signal})
        for step in steps:
            chunks = [np.ascontiguousarray(chunk) for chunk in np.split(signal, POSITIONS // step, 2)]
            own, peer = (
                min(microseconds(*engine(path, step), chunks, whole) for _ in range(2))
                for engine in (with_fusewright, with_tract)
            )
            ratios.append(peer / own)
            print(f"| {network.__name__} | {step} | {own:.1f} us | {peer:.1f} us | {peer / own:.1f}x |", flush=True)
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.1f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "model.onnx"))
