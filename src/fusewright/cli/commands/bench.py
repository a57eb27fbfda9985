from dataclasses import replace
from typing import Annotated

from typer import Exit, Option

from fusewright import tools
from fusewright.cli import options
from fusewright.cli.feeds import given_feed
from fusewright.cli.terminal import DIFFERENCE_FOUND, fields_of, print_json, print_rows, say
from fusewright.errors import Error
from fusewright.tools import units
from fusewright.tools.benchmark import OURS, Timing


def bench(
    source: options.Compiling,
    inputs: options.Inputs = None,
    json: options.Json = False,
    engines: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="Of fusewright, onnxruntime, openvino and litert. By default all that can."),
    ] = None,
    dynamic: Annotated[bool, Option("--dynamic", help="Do not tell the engines the inputs' shapes.")] = False,
    rounds: Annotated[int, Option(min=1, help="The turns that each engine gets.")] = 5,
    seconds: Annotated[float, Option(min=0, help="The length of a turn.")] = 0.3,
    steps: Annotated[int, Option(min=1, help="For a model with state: the calls in a row to time.")] = 16,
    seed: options.Seed = 0,
) -> None:
    """Time a model beside ONNX Runtime, OpenVINO and LiteRT."""
    race = tools.bench(
        source.model,
        given_feed(source, inputs),
        engines=options.split_names(engines) or None,
        dynamic=dynamic,
        rounds=rounds,
        seconds=seconds,
        steps=steps,
        seed=seed,
        rule_files=source.rules or (),
        **replace(source, rules=None).options(),
    )
    ours = race.engines.get(OURS, Timing())
    if ours.problem and ours.error is None:
        raise Error(ours.problem)
    if json:
        print_json({**fields_of(race), "speedup": race.speedup})
    else:
        figures = ["a step" if race.steps else "a call", "first result", "peak memory", "error"]
        print_rows(["engine", *figures, ""], [[name, *_cells(item)] for name, item in race.engines.items()], figures)
        verdict = f" Fusewright is {race.speedup:.2f}x as fast as the best peer." if race.speedup else ""
        say(f"\nThreads: {race.threads}.{verdict}\n{race.inputs}")
        if race.steps:
            say(f"The model has state, so each time is the mean of {race.steps} steps from a fresh state.")
        for name, timing in race.engines.items():
            for note in timing.forgiven:
                say(f"Forgiven for {name}: {note}.", "yellow")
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
