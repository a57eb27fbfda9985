"""Compares the error of `fw.quantize` with that of ONNX Runtime's per-channel static quantiser.

    python benchmarks/quantisation_accuracy.py FOLDER ...

Each folder holds model.onnx and inputs.npz. Samples are seeded variations of those inputs: 8 calibrate both
quantisers, and 64 others measure them. Each engine runs its own quantised model.
"""

import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime import quantization

import fusewright as fw

SAMPLE_COUNTS = 8, 64


def varied(array, random):
    if array.dtype.kind != "f":
        return random.permutation(array, axis=-1)
    moved = np.roll(array, random.integers(array.shape[-1]), -1) * random.uniform(0.8, 1.1)
    return (moved + random.normal(0, 0.15 * array.std(), array.shape)).astype(array.dtype)


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def first_outputs(path, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return np.stack([session.run(None, feed)[0] for feed in feeds])


def model_and_samples(folder):
    """The float graph, the samples that calibrate it, and those that measure it."""
    inputs, random = dict(np.load(folder / "inputs.npz")), np.random.default_rng(0)
    seen, unseen = (
        [{name: varied(array, random) for name, array in inputs.items()} for _ in range(count)]
        for count in SAMPLE_COUNTS
    )
    shapes = {name: array.shape for name, array in inputs.items()}
    return fw.optimize(fw.load(folder / "model.onnx", shapes=shapes)), seen, unseen


def relative_errors(folder, scratch):
    graph, seen, unseen = model_and_samples(folder)
    fw.save(graph, real := scratch / "real.onnx", opset=19)
    quantization.quantize_static(real, theirs := scratch / "theirs.onnx", Reader(seen), per_channel=True)
    want, ours = (
        np.stack([next(iter(model.run(feed).values())) for feed in unseen])
        for model in map(fw.compile, (graph, fw.quantize(graph, seen)))
    )
    return [np.linalg.norm(got - want) / np.linalg.norm(want) for got in (ours, first_outputs(theirs, unseen))]


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print("| model | Fusewright | ONNX Runtime |\n|---|--:|--:|")
    for folder in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as scratch:
            ours, theirs = relative_errors(folder, Path(scratch))
        print(f"| {folder.name} | {ours:.1%} | {theirs:.1%} |", flush=True)
