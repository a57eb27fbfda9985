from pathlib import Path
from typing import Annotated

from typer import Option

from fusewright import api, tools
from fusewright.cli import options
from fusewright.cli.feeds import feed_for
from fusewright.cli.outputs import writes_file
from fusewright.cli.terminal import print_json, print_table
from fusewright.tools import tables


@writes_file(".json")
def profile(
    model: options.ModelFile,
    inputs: options.Inputs = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Write a Chrome trace to this .json file.")] = None,
    json: options.Json = False,
    top: Annotated[int | None, Option(min=1, help="List only this many kernels: those that lose most time.")] = None,
    repeats: Annotated[int, Option(min=1, help="The number of runs to time.")] = 20,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    shape: options.Shape = None,
    no_optimize: options.NoOptimize = False,
    rules: options.Rules = None,
    skip: options.Skip = None,
) -> None:
    """Time each CPU kernel against this machine's peaks."""
    graph = api.load(model, shapes=options.parse_shapes(shape))
    rule_options = options.rule_options(no_optimize, rules, skip)
    result = tools.profile(graph, feed_for(graph, inputs, seed), threads=threads, repeats=repeats, **rule_options)
    if output:
        result.save_trace(output)
    if json:
        return print_json(result)
    losers = sorted(result.kernels, key=lambda kernel: kernel.limit_seconds - kernel.seconds)
    print_table(tables.profile_table(result, losers[:top] if top else None))
