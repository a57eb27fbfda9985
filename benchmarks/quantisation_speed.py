"""Times quantised models on the CPU target.

    python benchmarks/quantisation_speed.py [--blocks] PATH ...

A folder holds a float model.onnx and inputs.npz. The model is timed on two threads beside its `fw.quantize` form,
which is calibrated on the samples of quantisation_accuracy.py. With --blocks it is quantised without samples, and
ONNX Runtime's dynamic int8 is timed too. A .tflite file is timed beside LiteRT with XNNPACK, on one thread.
Each figure is a median in milliseconds.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.quantization import quantize_dynamic
from quantisation_accuracy import model_and_samples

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
    graph, seen, _ = model_and_samples(folder)
    ours, other = (fw.compile(item, threads=2) for item in (fw.quantize(graph, seen), graph))
    return medians(lambda: ours.run(seen[0]), lambda: other.run(seen[0]))


def blockwise_row(folder):
    """The time in float, and then the time and the error by blocks and under ONNX Runtime's dynamic int8."""
    graph, feed = model_and_samples(folder)[0], dict(np.load(folder / "inputs.npz"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as scratch:
        quantize_dynamic(folder / "model.onnx", path := Path(scratch, "model.onnx"), ["MatMul", "Gather"])
        session = onnxruntime.InferenceSession(path, options)
    models = (fw.compile(item, threads=2) for item in (graph, fw.quantize(graph)))
    runs = [lambda model=model: next(iter(model.run(feed).values())) for model in models]
    runs.append(lambda: session.run(None, feed)[0])
    want, *results = (run() for run in runs)
    real, *times = medians(*runs)
    errors = (np.linalg.norm(result - want) / np.linalg.norm(want) for result in results)
    return f"| {folder.name} | {real:.3g} | " + "".join(map("{:.3g} | {:.1%} | ".format, times, errors))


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
    by_blocks = sys.argv[1:2] == ["--blocks"]
    for path in map(Path, sys.argv[1 + by_blocks :]):
        if by_blocks:
            print(blockwise_row(path), flush=True)
            continue
        ours, other = beside_float(path) if path.is_dir() else beside_litert(path)
        print(f"{path}: {ours:.4f} beside {other:.4f}, {other / ours:.2f}x", flush=True)
