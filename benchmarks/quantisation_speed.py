"""Times quantised models on the CPU target.

    python benchmarks/quantisation_speed.py PATH ...

A folder holds a float model.onnx and inputs.npz; the model is timed beside its `fw.quantize` form, on two threads.
A .tflite file is timed beside LiteRT with XNNPACK, on one thread. Each figure is a median in milliseconds.
"""

import sys
import time
from pathlib import Path

import numpy as np

import fusewright as fw
from fusewright.evaluate.samples import sample_inputs

TURNS, TURN_SECONDS = 6, 0.15


def medians(*functions):
    """The functions take turns, so that they meet the same noise."""
    times = [[] for _ in functions]
    for _ in range(TURNS):
        for function, own in zip(functions, times, strict=True):
            function()
            end = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < end:
                function()
                own.append(time.perf_counter() - start)
    return [1000 * np.median(own) for own in times]


def beside_float(folder):
    feed = dict(np.load(folder / "inputs.npz"))
    graph = fw.load(folder / "model.onnx", shapes={name: array.shape for name, array in feed.items()})
    ours, other = (fw.compile(item, threads=2) for item in (fw.quantize(graph, [feed]), graph))
    return medians(lambda: ours.run(feed), lambda: other.run(feed))


def beside_litert(path):
    from ai_edge_litert.interpreter import Interpreter

    graph, other = fw.load(path), Interpreter(str(path), num_threads=1)
    ours, (x,) = fw.compile(graph, threads=1), sample_inputs(graph).values()
    other.allocate_tensors()
    source, result = other.get_input_details()[0]["index"], other.get_output_details()[0]["index"]

    def invoke():
        other.set_tensor(source, x)
        other.invoke()
        return other.get_tensor(result)

    return medians(lambda: ours(x), invoke)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        ours, other = beside_float(path) if path.is_dir() else beside_litert(path)
        print(f"{path}: {ours:.4f} beside {other:.4f}, {other / ours:.2f}x", flush=True)
