"""What a fixed shape does not show: the cost of a bare call, and a stream of calls that all differ in shape.

python -m benchmarks.calls FOLDER/minilm/model.onnx
"""

import statistics
import sys
import time
import timeit

import numpy as np

import fusewright as fw
from fusewright.machine import available_cores
from fusewright.tools.engines import ENGINES, Job

SHAPES, ROUNDS = 100, 3


def bare_call():
    x = fw.ops.input("x", ["batch", 4])
    model, array = fw.compile(fw.Graph([x], fw.ops.relu(x))), np.ones((1, 4), np.float32)
    feed = {"x": array}
    for name, call in (("model.run(feed)", lambda: model.run(feed)), ("model(x)", lambda: model(array))):
        print(f"{name}: {min(timeit.repeat(call, number=100_000)) * 10:.2f} us")


def sentences():
    """Lengths from 4 to 256, evenly on a logarithmic scale, in batches of 1 to 8 with at most 512 tokens."""
    random, shapes = np.random.default_rng(0), {}
    while len(shapes) < SHAPES:
        length = int(2 ** random.uniform(2, 8))
        shapes[int(random.integers(1, min(8, 512 // length) + 1)), length] = None
    for shape in shapes:
        tokens = random.integers(1000, 30000, shape)
        yield {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}


def varying_shapes(path):
    ours, theirs = (
        ENGINES[name].load(Job(path=path, threads=available_cores())).run for name in ("fusewright", "onnxruntime")
    )
    feeds, times = list(sentences()), {ours: [], theirs: []}
    for feed in feeds:
        np.testing.assert_allclose(next(iter(ours(feed).values())), theirs(feed)[0], atol=1e-4)
    for run in (ours, theirs) * ROUNDS:
        time.sleep(0.2)  # The other engine's threads stop spinning.
        times[run].append([timeit.timeit(lambda run=run, feed=feed: run(feed), number=1) for feed in feeds])
    own, peer = (np.median(times[run], axis=0) for run in (ours, theirs))
    ratios = peer / own
    print(f"{SHAPES} shapes: {own.sum():.2f} s, ONNX Runtime {peer.sum():.2f} s, {peer.sum() / own.sum():.2f}x")
    print(f"By shape: {statistics.geometric_mean(ratios):.2f}x, from {ratios.min():.2f}x to {ratios.max():.2f}x")


if __name__ == "__main__":
    bare_call()
    varying_shapes(sys.argv[1])
