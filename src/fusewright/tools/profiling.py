"""Where a compiled model's time goes, kernel by kernel, against what the machine can do."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Unpack

from fusewright.errors import Error
from fusewright.evaluate import prepare_inputs
from fusewright.files import PathLike, write_text
from fusewright.ir import Symbol, is_integer
from fusewright.tools import stages
from fusewright.tools.costs import bytes_of, evaluated
from fusewright.tools.inputs import Feed, InputsUsed, inputs_for
from fusewright.tools.labels import labelled
from fusewright.tools.size_names import type_in_numbers
from fusewright.tools.stateful import session_arguments

if TYPE_CHECKING:
    from fusewright.lower import Step
    from fusewright.tools.peaks import Peaks


@dataclass(frozen=True)
class KernelTime:
    """The figures are for all its `calls` in one run. Those of a branch or a loop are followed by its bodies'.

    `limit_seconds` is the least time that it could take. `limit` says what sets that: "arithmetic", or the level
    of memory that its data fits in. A branch or a loop has none.
    """

    index: int
    kind: str
    variants: list[str]
    nodes: list[str]
    outputs: list[str]
    layout: str
    depth: int
    body: str
    calls: int
    start_seconds: float
    seconds: float
    operations: int
    bytes: int
    limit: str | None
    limit_seconds: float


@dataclass(frozen=True)
class Profile:
    """`peak_bytes_per_second` is the main memory's, and `level_bytes_per_second` has each cache's too."""

    peak_operations_per_second: float
    peak_bytes_per_second: float
    level_bytes_per_second: dict[str, float]
    seconds: float
    kernels: list[KernelTime]
    inputs: InputsUsed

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
            if kernel.calls
        ]
        write_text(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))


def profile(
    source: object, feed: Feed | None = None, *, repeats: int = 20, seed: int = 0, **options: Unpack[stages.Options]
) -> Profile:
    """Time each CPU kernel over `repeats` runs, on `feed` or on random inputs. `options` are compile's."""
    from fusewright.targets import cpu
    from fusewright.tools.peaks import measure_peaks

    if repeats < 1:
        raise Error(f"cannot time {repeats} runs")
    graph, threads = labelled(stages.loaded(source, options)), options.get("threads")
    feed, used = inputs_for(graph, feed, seed)
    graph, feed = session_arguments(stages.optimised(graph, options), feed, in_place=True)
    sizes, skip = prepare_inputs(graph, feed)[1], frozenset(options.get("skip", ()))
    times = cpu.profile(graph, feed, threads=threads, skip=skip, repeats=repeats)
    peaks, kernels = measure_peaks(threads), list[KernelTime]()
    all_weights = sum(_weight_bytes(step, sizes) for step, _, _, calls in times if calls)
    variants = stages.variants(step for step, *_ in times)
    places: dict[Step, tuple[int, str]] = {}
    for step, start, seconds, calls in times:
        depth, body = places.get(step, (0, ""))
        for name, program in step.bodies.items():
            places |= dict.fromkeys(program.steps, (depth + 1, stages.BODY_NAMES[name]))
        limit, least = (None, 0.0) if step.bodies else _limit(step, sizes, peaks, all_weights)
        kernels.append(
            KernelTime(
                index=len(kernels),
                kind=step.kind,
                variants=variants.get(step, []),
                nodes=list(step.origins),
                outputs=[type_in_numbers(value, sizes) for value in step.outputs],
                layout=step.layout,
                depth=depth,
                body=body,
                calls=calls,
                start_seconds=start,
                seconds=seconds,
                operations=evaluated(step.flops, sizes) * calls,
                bytes=evaluated(step.bytes, sizes) * calls,
                limit=limit,
                # A kernel that reads only part of an operand can beat the estimate. It has nothing left to gain.
                limit_seconds=min(least * calls, seconds),
            )
        )
    speeds = {level.name: level.bytes_per_second for level in peaks.levels}
    total = sum(kernel.seconds for kernel in kernels if not kernel.depth)
    return Profile(peaks.operations_per_second, speeds["memory"], speeds, total, kernels, used)


def _weight_bytes(step: Step, sizes: Mapping[Symbol, int]) -> int:
    """A lookup reads only some rows of its table."""
    stored = bytes_of((value for value in step.inputs if value.constant is not None), sizes)
    return 0 if step.bodies else min(stored, evaluated(step.bytes, sizes))


def _limit(step: Step, sizes: Mapping[Symbol, int], peaks: Peaks, all_weights: int) -> tuple[str, float]:
    """What bounds one call's time from below, and that bound.

    A kernel's other operands were written just before it. Its weights were last read a whole run ago, so they are in
    a cache only as far as all the model's weights are.
    """
    dtype = step.anchor.inputs[0].dtype if step.anchor and step.anchor.operands else None
    speedup = max(peaks.byte_speedup // dtype.itemsize, 1) if dtype is not None and is_integer(dtype) else 1
    moved, weights_share = evaluated(step.bytes, sizes), _weight_bytes(step, sizes) / max(all_weights, 1)
    bounds = [
        ("arithmetic", evaluated(step.flops, sizes) / (peaks.operations_per_second * speedup)),
        (peaks.level_of(moved).name, peaks.seconds_to_read(moved)),
        (peaks.level_of(all_weights).name, peaks.seconds_to_read(all_weights) * weights_share),
    ]
    return max(bounds, key=lambda bound: bound[1])
