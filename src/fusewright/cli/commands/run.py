import time
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from fusewright import api
from fusewright.cli import options
from fusewright.cli.feeds import read_feed
from fusewright.cli.outputs import writes_file
from fusewright.cli.terminal import print_json, print_rows, say
from fusewright.ir import Array, is_float
from fusewright.tools import units
from fusewright.tools.files import flatten, write_arrays
from fusewright.tools.inputs import InputsUsed, array_type, random_first_step

SHOWN_ELEMENTS = 4


@writes_file(".npz")
def run(
    source: options.Compiling,
    inputs: options.Inputs = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Save the outputs in this .npz file.")] = None,
    json: options.Json = False,
    seed: options.Seed = 0,
) -> None:
    """Compile a model, run it once, and describe its outputs."""
    settings, start = source.options(), time.perf_counter()
    compiled = api.compile(source.model, **settings)
    compile_seconds = time.perf_counter() - start
    # With files for inputs, a model that is in the cache need not be read at all.
    feed = read_feed(inputs, compiled.inputs, compiled.defaults) if inputs else random_first_step(source.load(), seed)
    used = InputsUsed.of(feed, random=not inputs)
    start = time.perf_counter()
    results = compiled.run(feed)
    seconds = time.perf_counter() - start
    if output:
        write_arrays(output, results)
    described = {name: _described(array) for name, array in flatten(results).items()}
    if json:
        times = {"compile_seconds": compile_seconds, "run_seconds": seconds}
        return print_json({"outputs": described, "inputs": used, "host_nodes": compiled.host_nodes, **times})
    figures = ["least", "mean", "greatest"]
    rows = [
        [name, *(_text(item.get(key, "")) for key in ("type", *figures, "first"))] for name, item in described.items()
    ]
    print_rows(["output", "type", *figures, "first elements"], rows, figures)
    say(f"\nCompiled in {units.duration(compile_seconds)}. The first call took {units.duration(seconds)}.")
    say(str(used))
    if compiled.host_nodes:
        say(f"Run on the host: {units.listed(compiled.host_nodes, 10)}")


def _described(array: Array) -> dict[str, object]:
    is_text = array.dtype.kind in "OUST"
    facts: dict[str, object] = {"type": array_type(array)}
    array = array.astype(np.float64) if is_float(array.dtype) else array
    if array.size and not is_text:
        with np.errstate(all="ignore"):
            facts |= {"least": array.min().item(), "mean": array.astype(float).mean(), "greatest": array.max().item()}
    return {**facts, "first": array.ravel()[:SHOWN_ELEMENTS].tolist()}


def _text(item: object) -> str:
    if isinstance(item, list):
        return ", ".join(map(_text, item))
    return f"{item:.5g}" if isinstance(item, float) else str(item)
