"""Build a small CNN as an ONNX file, compile it, and show its result and its speed. Nothing is downloaded."""

import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

import fusewright as fw
from fusewright import ops

random = np.random.default_rng(0)


def weights(*shape):
    return (random.standard_normal(shape) * np.sqrt(2 / np.prod(shape[1:]))).astype(np.float32)


def small_cnn():
    """Three convolution blocks and a dense layer, for any number of 32x32 colour images."""
    x = image = ops.input("image", ["batch", 3, 32, 32])
    for filters in (16, 32, 64):
        x = ops.conv(x, weights(filters, x.shape[1], 3, 3), low=1, high=1)
        x = ops.max_pool(ops.relu(x), window=2, strides=2)
    scores = ops.reduce_mean(x, axes=(2, 3)) @ weights(10, 64).T
    return fw.Graph([image], {"probabilities": ops.softmax(scores)})


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "cnn.onnx")
    fw.save(small_cnn(), path)  # Any ONNX file of your own would do from here on.
    start = time.perf_counter()
    model = fw.compile(path)
    print(f"Compiled in {time.perf_counter() - start:.2f} s: {model}")
    reference = fw.compile(path, target="interpreter")

image = random.standard_normal((1, 3, 32, 32), dtype=np.float32)
probabilities = model(image)
print(f"Class {probabilities.argmax()}, with probability {probabilities.max():.3f}")
print(f"Largest difference from the NumPy interpreter: {np.abs(probabilities - reference(image)).max():.1e}")

for name, engine in {"Compiled": model, "NumPy": reference}.items():
    seconds = np.median(timeit.repeat(lambda engine=engine: engine(image), number=1, repeat=200))
    print(f"{name:>8}: {seconds * 1e6:7.1f} us a call")
