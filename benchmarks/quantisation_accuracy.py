"""Compares the error of `fw.quantize` with that of ONNX Runtime's per-channel static quantiser.

    python benchmarks/quantisation_accuracy.py FOLDER ...

Each folder holds model.onnx and inputs.npz. Samples are seeded variations of those inputs: 8 calibrate both
quantisers, and 64 others measure them. ONNX Runtime runs all three models.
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


def relative_errors(folder, scratch):
    inputs, random = dict(np.load(folder / "inputs.npz")), np.random.default_rng(0)
    seen, unseen = (
        [{name: varied(array, random) for name, array in inputs.items()} for _ in range(count)]
        for count in SAMPLE_COUNTS
    )
    graph = fw.optimize(fw.load(folder / "model.onnx", shapes={name: array.shape for name, array in inputs.items()}))
    real, ours, theirs = (scratch / f"{name}.onnx" for name in ("real", "ours", "theirs"))
    fw.save(graph, real, opset=19)
    fw.save(fw.quantize(graph, seen), ours)
    quantization.quantize_static(real, theirs, Reader(seen), per_channel=True)
    want = first_outputs(real, unseen)
    return [np.linalg.norm(first_outputs(path, unseen) - want) / np.linalg.norm(want) for path in (ours, theirs)]


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print("| model | Fusewright | ONNX Runtime |\n|---|--:|--:|")
    for folder in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as scratch:
            ours, theirs = relative_errors(folder, Path(scratch))
        print(f"| {folder.name} | {ours:.1%} | {theirs:.1%} |", flush=True)
