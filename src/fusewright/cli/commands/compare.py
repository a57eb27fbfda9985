from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from fusewright import tools
from fusewright.cli import options
from fusewright.cli.feeds import feed_for
from fusewright.cli.outputs import writes_folder
from fusewright.cli.terminal import DIFFERENCE_FOUND, plain, print_json, print_rows, say
from fusewright.tools import units
from fusewright.tools.agreement import TOLERANCE
from fusewright.tools.comparison.findings import REPRODUCER_FILES, Comparison


@writes_folder(*REPRODUCER_FILES)
def compare(
    model: options.ModelFile,
    other: Annotated[Path | None, Argument(metavar="[OTHER]", help="A model to test against MODEL.")] = None,
    inputs: options.Inputs = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Save a reproducer in this folder.")] = None,
    json: options.Json = False,
    against: Annotated[str, Option(help="The reference: interpreter, cpu or onnxruntime.")] = "interpreter",
    tolerance: Annotated[
        float, Option(help="The error let pass, as a share of a value's largest element.")
    ] = TOLERANCE,
    seed: options.Seed = 0,
    target: Annotated[str | None, Option(help="What to test. By default cpu; OTHER is interpreted as it is.")] = None,
    threads: options.Threads = None,
    shape: options.Shape = None,
    strict: options.Strict = False,
    precision: options.Precision = "float32",
    no_optimize: options.NoOptimize = False,
    rules: options.Rules = None,
    skip: options.Skip = None,
) -> None:
    """Find the first node that really differs, or makes a NaN."""
    shapes = options.parse_shapes(shape)
    result = tools.compare(
        model,
        other,
        feed=feed_for(model, inputs, seed, shapes) if inputs or seed else None,
        against=against,
        tolerance=tolerance,
        target=target,
        threads=threads,
        shapes=shapes,
        strict=strict,
        precision=precision,
        **options.rule_options(no_optimize, rules, skip),
    )
    print_json({"agrees": result.agrees, **plain(result)}) if json else _print_comparison(result)
    if result.finding:
        if output:
            result.finding.save(output)
            if not json:
                say(f"Saved a reproducer in {output}")
        raise Exit(DIFFERENCE_FOUND)


def _print_comparison(result: Comparison) -> None:
    print_rows(["output", "error"], [[name, f"{error:.2g}"] for name, error in result.output_errors.items()], ["error"])
    if (finding := result.finding) is None:
        return say(f"\nNo real difference. Regions checked on their own: {result.regions}.", "green")
    headline = "The first NaN" if finding.kind == "nan" else "The first real difference"
    say(f"\n{headline} is in {units.listed([*map(repr, finding.nodes)], 12)} ({units.listed(finding.ops, 12)}).", "red")
    error = "" if finding.error is None else f" is off by {finding.error:.2g}"
    say(f"Its result {finding.value!r}{error}: {finding.detail}.")
