from typing import Annotated

from typer import Exit, Option

from fusewright import tools
from fusewright.cli import options
from fusewright.cli.feeds import feed_for
from fusewright.cli.terminal import DIFFERENCE_FOUND, plain, print_json, print_rows, say
from fusewright.errors import Error
from fusewright.tools import units
from fusewright.tools.benchmark import OURS, Timing


def bench(
    model: options.ModelFile,
    inputs: options.Inputs = None,
    json: options.Json = False,
    engines: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="Of fusewright, onnxruntime and openvino. All installed by default."),
    ] = None,
    dynamic: Annotated[bool, Option("--dynamic", help="Do not tell the engines the inputs' shapes.")] = False,
    rounds: Annotated[int, Option(min=1, help="The turns that each engine gets.")] = 5,
    seconds: Annotated[float, Option(min=0, help="The length of a turn.")] = 0.3,
    seed: options.Seed = 0,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    shape: options.Shape = None,
    strict: options.Strict = False,
    precision: options.Precision = "float32",
    no_optimize: options.NoOptimize = False,
    rules: options.Rules = None,
    skip: options.Skip = None,
) -> None:
    """Time a model beside ONNX Runtime and OpenVINO."""
    shapes = options.parse_shapes(shape)
    race = tools.bench(
        model,
        feed_for(model, inputs, seed, shapes) if inputs or seed else None,
        engines=options.split_names(engines) or None,
        dynamic=dynamic,
        rounds=rounds,
        seconds=seconds,
        target=target,
        threads=threads,
        shapes=shapes,
        strict=strict,
        precision=precision,
        optimize=not no_optimize,
        rule_files=rules or (),
        skip=options.split_names(skip),
    )
    ours = race.engines.get(OURS, Timing())
    if ours.problem and ours.error is None:
        raise Error(ours.problem)
    if json:
        print_json({**plain(race), "speedup": race.speedup})
    else:
        figures = ["a call", "first result", "peak memory", "error"]
        print_rows(["engine", *figures, ""], [[name, *_cells(item)] for name, item in race.engines.items()], figures)
        verdict = f" Fusewright is {race.speedup:.2f}x as fast as the best peer." if race.speedup else ""
        say(f"\nThreads: {race.threads}.{verdict}")
    if ours.problem:
        raise Exit(DIFFERENCE_FOUND)


def _cells(timing: Timing) -> list[str]:
    return [
        units.duration(timing.seconds) if timing.seconds else "",
        units.duration(timing.first_result_seconds) if timing.first_result_seconds else "",
        units.size(timing.peak_bytes) if timing.peak_bytes else "",
        "" if timing.error is None else f"{timing.error:.0e}",
        (timing.problem or "")[:200],
    ]
