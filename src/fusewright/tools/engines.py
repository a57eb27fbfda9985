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
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

Runner = Callable[[Mapping[str, Any]], Any]


def fusewright(path: str, shapes: Any, threads: int, rule_files: Any = (), **options: Any) -> Runner:
    import fusewright as fw

    if rule_files:
        from fusewright.tools.stages import read_rules

        options["rules"] = read_rules(rule_files)
    return fw.compile(path, shapes=shapes, threads=threads, **options).run


def onnxruntime(path: str, shapes: Any, threads: int, **ours: Any) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def openvino(path: str, shapes: Any, threads: int, **ours: Any) -> Runner:
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if shapes:
        model.reshape({name: [size if isinstance(size, int) else -1 for size in shapes[name]] for name in shapes})
    # Left alone, it would compute in bfloat16 on processors that have it.
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)


ENGINES: dict[str, Callable[..., Runner]] = {engine.__name__: engine for engine in (fusewright, onnxruntime, openvino)}


def time_calls(call: Callable[[], Any], seconds: float) -> float:
    """The median time of a call, over at least three."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _peak_memory() -> int | None:
    """Known on Linux only. `getrusage` would not do: a child inherits its parent's peak."""
    status = Path("/proc/self/status")
    found = status.exists() and re.search(r"VmHWM:\s*(\d+)", status.read_text())
    return int(found[1]) * 1024 if found else None


def _serve() -> None:
    """Answer a job with the time to its first result, then each number of seconds with a round of timing."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever an engine prints must not get among the replies.

    def reply(message: Any) -> None:
        pickle.dump(message, replies)
        replies.flush()

    try:
        engine, feed, options = pickle.load(sys.stdin.buffer)
        start = time.perf_counter()
        run = ENGINES[engine](**options)
        run(feed)
        reply((time.perf_counter() - start, _peak_memory()))
        while True:  # The parent ends this process.
            median = time_calls(lambda: run(feed), pickle.load(sys.stdin.buffer))
            results = run(feed)
            outputs = results if isinstance(results, list) else results.values()
            reply((median, [np.array(item) if isinstance(item, np.ndarray) else item for item in outputs]))
    except Exception as problem:  # Any failure of one engine is a line in the table, and the others go on.
        reply(" ".join(str(problem).split()) or type(problem).__name__)


if __name__ == "__main__":
    _serve()
