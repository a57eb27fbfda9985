"""Where a compiled model's time goes, kernel by kernel, against what the machine can do."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from fusewright import api
from fusewright.errors import Error
from fusewright.evaluate import prepare_inputs
from fusewright.evaluate.samples import sample_inputs
from fusewright.tools.costs import evaluated, type_text
from fusewright.tools.files import PathLike, write_text
from fusewright.tools.labels import labelled
from fusewright.tools.stages import optimised


@dataclass(frozen=True)
class KernelTime:
    """`limit_seconds` is what its arithmetic or its bytes would take at the machine's peak, whichever is more."""

    index: int
    kind: str
    nodes: list[str]
    outputs: list[str]
    layout: str
    start_seconds: float
    seconds: float
    operations: int
    bytes: int
    limit_seconds: float


@dataclass(frozen=True)
class Profile:
    peak_operations_per_second: float
    peak_bytes_per_second: float
    seconds: float
    kernels: list[KernelTime]

    def save_trace(self, path: PathLike) -> None:
        """Write Chrome's trace format, which Perfetto and chrome://tracing open."""
        events = [
            {
                "name": kernel.kind,
                "ph": "X",
                "ts": kernel.start_seconds * 1e6,
                "dur": kernel.seconds * 1e6,
                "pid": 0,
                "tid": 0,
                "args": asdict(kernel),
            }
            for kernel in self.kernels
        ]
        write_text(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))


def profile(
    source: Any,
    feed: Mapping[str, Any] | None = None,
    *,
    threads: int | None = None,
    shapes: api.Shapes | None = None,
    repeats: int = 20,
    **options: Any,
) -> Profile:
    """Time each CPU kernel over `repeats` runs. `options` are compile's `optimize`, `rules` and `skip`."""
    from fusewright.targets import cpu

    if repeats < 1:
        raise Error(f"cannot time {repeats} runs")
    graph = labelled(api.load(source, shapes=shapes))
    feed = sample_inputs(graph) if feed is None else feed
    _, sizes = prepare_inputs(graph, feed)
    skip = frozenset(options.get("skip", ()))
    times = cpu.profile(optimised(graph, **options), feed, threads=threads, skip=skip, repeats=repeats)
    peak_operations, peak_bytes = cpu.peaks(threads)
    inner = [step for row in times for body in row[0].bodies.values() for step in body.steps]
    kernels = []
    for index, (step, start, seconds, _) in enumerate(row for row in times if row[0] not in inner):
        operations, moved = evaluated(step.flops, sizes), evaluated(step.bytes, sizes)
        outputs, limit = (
            [type_text(value, sizes) for value in step.outputs],
            max(operations / peak_operations, moved / peak_bytes),
        )
        kernels.append(
            KernelTime(
                index, step.kind, list(step.origins), outputs, step.layout, start, seconds, operations, moved, limit
            )
        )
    return Profile(peak_operations, peak_bytes, sum(kernel.seconds for kernel in kernels), kernels)
