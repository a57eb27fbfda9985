import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from fusewright import api
from fusewright.cli import options
from fusewright.cli.feeds import feed_for, read_feed
from fusewright.cli.outputs import writes_file
from fusewright.cli.terminal import print_json, print_rows, say
from fusewright.ir import STRING, Array, TensorType, is_float
from fusewright.tools import units
from fusewright.tools.files import flatten, write_arrays

SHOWN_ELEMENTS = 4


@writes_file(".npz")
def run(
    model: options.ModelFile,
    inputs: options.Inputs = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Save the outputs in this .npz file.")] = None,
    json: options.Json = False,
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
    """Compile a model, run it once, and describe its outputs."""
    shapes, rule_options = options.parse_shapes(shape), options.rule_options(no_optimize, rules, skip)
    start = time.perf_counter()
    compiled = api.compile(
        model, target=target, threads=threads, shapes=shapes, strict=strict, precision=precision, **rule_options
    )
    compile_seconds = time.perf_counter() - start
    # With files for inputs, a model that is in the cache need not be read at all.
    feed = read_feed(inputs, compiled.inputs, compiled.defaults) if inputs else feed_for(model, None, seed, shapes)
    start = time.perf_counter()
    results = compiled.run(feed)
    seconds = time.perf_counter() - start
    if output:
        write_arrays(output, results)
    described = {name: _described(array) for name, array in flatten(results).items()}
    if json:
        times = {"compile_seconds": compile_seconds, "run_seconds": seconds}
        return print_json({"outputs": described, "host_nodes": compiled.host_nodes, **times})
    figures = ["least", "mean", "greatest"]
    rows = [
        [name, item["type"], *(_text(item.get(key, "")) for key in figures), ", ".join(map(_text, item["first"]))]
        for name, item in described.items()
    ]
    print_rows(["output", "type", *figures, "first elements"], rows, figures)
    origin = "" if inputs else " on random inputs"
    say(f"\nCompiled in {units.duration(compile_seconds)}. The first call{origin} took {units.duration(seconds)}.")
    if compiled.host_nodes:
        say(f"Run on the host: {units.listed(compiled.host_nodes, 10)}")


def _described(array: Array) -> dict[str, Any]:
    is_text = array.dtype.kind in "OUST"
    facts: dict[str, Any] = {"type": str(TensorType(STRING if is_text else array.dtype, array.shape))}
    array = array.astype(np.float64) if is_float(array.dtype) else array
    if array.size and not is_text:
        with np.errstate(all="ignore"):
            facts |= {"least": array.min().item(), "mean": array.astype(float).mean(), "greatest": array.max().item()}
    return {**facts, "first": array.ravel()[:SHOWN_ELEMENTS].tolist()}


def _text(item: Any) -> str:
    return f"{item:.5g}" if isinstance(item, float) else str(item)
