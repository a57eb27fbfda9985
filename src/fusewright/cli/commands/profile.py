from pathlib import Path
from typing import Annotated

from typer import Option

from fusewright import tools
from fusewright.cli import options
from fusewright.cli.feeds import given_feed
from fusewright.cli.outputs import writes_file
from fusewright.cli.terminal import print_json, print_table, say
from fusewright.tools import tables


@writes_file(".json")
def profile(
    source: options.ForCpu,
    inputs: options.Inputs = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Write a Chrome trace to this .json file.")] = None,
    json: options.Json = False,
    top: Annotated[int | None, Option(min=1, help="List only this many kernels: those with most to gain.")] = None,
    repeats: Annotated[int, Option(min=1, help="The number of runs to time.")] = 20,
    seed: options.Seed = 0,
) -> None:
    """Time each CPU kernel against this machine's peaks."""
    result = tools.profile(source.model, given_feed(source, inputs), repeats=repeats, seed=seed, **source.options())
    if output:
        result.save_trace(output)
    if json:
        return print_json(result)
    print_table(tables.profile_table(result, top))
    say(f"\n{result.inputs}")
