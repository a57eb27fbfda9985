"""The process in which `bench` times one engine.

It runs as a script and talks in pickles over its standard streams, so that a peer's process holds none of Fusewright.
"""

from __future__ import annotations

import os
import pickle
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

Arrays = Mapping[str, np.ndarray]
Results = Arrays | list[np.ndarray]
"""The outputs, by name or in the order of `Job.outputs`."""


class Job(SimpleNamespace):
    """What an engine is to load. It arrives as a dict, since this module has another name in the parent."""

    path: str
    threads: int
    outputs: Sequence[str] | None = None
    shapes: Mapping[str, Sequence[int | str | None]] | None = None
    signature: str | None = None
    fed_back: Mapping[str, tuple[str, np.ndarray]] = {}
    """For each input of the file that is state: the output that feeds it, and its initial value."""
    options: Mapping[str, object] = {}
    """Further options of `fusewright.compile`."""
    rule_files: Sequence[str] = ()


class Runner(NamedTuple):
    run: Callable[[Arrays], Results]
    reset: Callable[[], object] = lambda: None


def fusewright(job: Job) -> Runner:
    from fusewright.api import compile

    options: dict[str, Any] = {"shapes": job.shapes, "signature": job.signature, "threads": job.threads, **job.options}
    if job.rule_files:
        from fusewright.tools.stages import read_rules

        options["rules"] = read_rules(job.rule_files)
    model = compile(job.path, **options)
    return Runner(model.run, getattr(model, "reset", lambda: None))


def onnxruntime(job: Job) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = job.threads, 4
    session = onnxruntime.InferenceSession(job.path, options, providers=["CPUExecutionProvider"])
    if not job.fed_back:
        return Runner(lambda feed: session.run(None, feed))
    names = [output.name for output in session.get_outputs()]
    return _feeding_back(job, lambda feed: dict(zip(names, session.run(names, feed), strict=True)))


def openvino(job: Job) -> Runner:
    import openvino

    core = openvino.Core()
    model = core.read_model(job.path)
    if shapes := job.shapes:
        model.reshape({name: [size if isinstance(size, int) else -1 for size in shapes[name]] for name in shapes})
    # Left alone, it would compute in bfloat16 on processors that have it.
    settings = {"INFERENCE_NUM_THREADS": job.threads, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    if job.fed_back:
        return _feeding_back(job, lambda feed: request.infer(feed, share_inputs=True))
    return Runner(lambda feed: request.infer(feed, share_inputs=True, share_outputs=True))


def litert(job: Job) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(job.path, num_threads=job.threads)
    if job.signature:
        call = interpreter.get_signature_runner(job.signature)
        return Runner(lambda feed: _picked(call(**feed), job.outputs), interpreter.reset_all_variables)
    inputs = interpreter.get_input_details()
    outputs = [output["index"] for output in interpreter.get_output_details()]
    is_allocated = False

    def run(feed: Arrays) -> Results:
        nonlocal is_allocated
        if not is_allocated:
            for port, array in zip(inputs, feed.values(), strict=True):
                interpreter.resize_tensor_input(port["index"], array.shape)
            interpreter.allocate_tensors()
            is_allocated = True
        for port, array in zip(inputs, feed.values(), strict=True):
            interpreter.set_tensor(port["index"], array)
        interpreter.invoke()
        return list(map(interpreter.get_tensor, outputs))

    return Runner(run, interpreter.reset_all_variables)


class Engine(NamedTuple):
    """`package` is what must be installed, and `suffixes` are those of the files that it reads."""

    load: Callable[[Job], Runner]
    package: str
    suffixes: tuple[str, ...]


ENGINES = {
    "fusewright": Engine(fusewright, "fusewright", (".onnx", ".tflite", ".pb", ".pbtxt")),
    "onnxruntime": Engine(onnxruntime, "onnxruntime", (".onnx",)),
    "openvino": Engine(openvino, "openvino", (".onnx", ".tflite", ".pb", ".pbtxt")),
    "litert": Engine(litert, "ai_edge_litert", (".tflite",)),
}


def _picked(results: Arrays, names: Iterable[str] | None) -> list[np.ndarray]:
    return [results[name] for name in names or results]


def _feeding_back(job: Job, call: Callable[[Arrays], Arrays]) -> Runner:
    """For an engine that keeps no state: each call gets the last one's, as its users' programs do."""
    initial = {name: array for name, (_, array) in job.fed_back.items()}
    state = dict(initial)

    def run(feed: Arrays) -> Results:
        results = call({**feed, **state})
        # A merged decoder gives an empty tensor for a cache that stays as it is.
        state.update({name: results[output] for name, (output, _) in job.fed_back.items() if results[output].size})
        return _picked(results, job.outputs)

    return Runner(run, lambda: state.update(initial))


def _time_steps(runner: Runner, steps: Sequence[Arrays], seconds: float) -> float:
    """The median, over at least three passes from a fresh state, of the mean time of a step."""
    run, times = runner.run, list[float]()
    end = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        runner.reset()
        start = time.perf_counter()
        for feed in steps:
            run(feed)
        times.append(time.perf_counter() - start)
    return statistics.median(times) / len(steps)


def _copied(results: Results) -> list[object]:
    outputs = results if isinstance(results, list) else results.values()
    return [np.array(item) if isinstance(item, np.ndarray) else item for item in outputs]


def _peak_memory() -> int | None:
    """Known on Linux only. `getrusage` would not do: a child inherits its parent's peak."""
    status = Path("/proc/self/status")
    found = status.exists() and re.search(r"VmHWM:\s*(\d+)", status.read_text())
    return int(found[1]) * 1024 if found else None


def _serve() -> None:
    """Answer a job with the time to its first result, then each number of seconds with a round of timing."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever an engine prints must not get among the replies.

    def reply(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    try:
        engine, job, steps, has_state = pickle.load(sys.stdin.buffer)
        start = time.perf_counter()
        runner = ENGINES[engine].load(Job(**job))
        results = runner.run(steps[0])
        reply((time.perf_counter() - start, _peak_memory()))
        for feed in steps[1:]:
            results = runner.run(feed)
        # LiteRT cannot reset every kind of state, so a stateful model is judged by its first pass.
        first_pass = _copied(results)
        while True:  # The parent ends this process.
            median = _time_steps(runner, steps, pickle.load(sys.stdin.buffer))
            reply((median, first_pass if has_state else _copied(runner.run(steps[0]))))
    except Exception as problem:  # Any failure of one engine is a line in the table, and the others go on.
        reply(" ".join(str(problem).split()) or type(problem).__name__)


if __name__ == "__main__":
    _serve()
