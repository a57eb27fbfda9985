from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from fusewright import tools
from fusewright.cli import options
from fusewright.cli.feeds import given_feed
from fusewright.cli.outputs import writes_folder
from fusewright.cli.terminal import DIFFERENCE_FOUND, fields_of, print_json, print_rows, say
from fusewright.tools import units
from fusewright.tools.agreement import TOLERANCE
from fusewright.tools.comparison.findings import REPRODUCER_FILES, Comparison

MOST_FORGIVEN_LINES = 10


@dataclass
class Testing(options.Compiling):
    target: Annotated[
        str, Option(help="What to test. By default cpu; OTHER is interpreted as it is.", show_default=False)
    ] = ""


@writes_folder(*REPRODUCER_FILES)
def compare(
    source: Testing,
    other: Annotated[Path | None, Argument(metavar="[OTHER]", help="A model to test against MODEL.")] = None,
    inputs: options.Inputs = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Save a reproducer in this folder.")] = None,
    json: options.Json = False,
    against: Annotated[str, Option(help="The reference: interpreter, cpu or onnxruntime.")] = "interpreter",
    tolerance: Annotated[
        float, Option(help="The error let pass, as a share of a value's largest element.")
    ] = TOLERANCE,
    seed: options.Seed = 0,
) -> None:
    """Find the first node that really differs, or makes a NaN."""
    feed = given_feed(source, inputs)
    result = tools.compare(
        source.model, other, feed=feed, against=against, tolerance=tolerance, seed=seed, **source.options()
    )
    print_json({"agrees": result.agrees, **fields_of(result)}) if json else _print_comparison(result)
    if result.finding:
        if output:
            result.finding.save(output)
            if not json:
                say(f"Saved a reproducer in {output}")
        raise Exit(DIFFERENCE_FOUND)


def _print_comparison(result: Comparison) -> None:
    print_rows(["output", "error"], [[name, f"{error:.2g}"] for name, error in result.output_errors.items()], ["error"])
    say(f"\n{result.inputs}")
    for item in result.forgiven[:MOST_FORGIVEN_LINES]:
        place = f" in {units.listed([*map(repr, item.nodes)])} alone" if item.nodes else ""
        say(f"Forgiven: {item.value!r} is off by {units.error(item.error)}{place}, but {item.evidence}.", "yellow")
    if (more := len(result.forgiven) - MOST_FORGIVEN_LINES) > 0:
        say(f"{more} more values were forgiven; --json lists them all.", "yellow")
    if (finding := result.finding) is None:
        return say(f"No real difference. Regions checked on their own: {result.regions}.", "green")
    headline = "The first NaN" if finding.kind == "nan" else "The first real difference"
    say(f"{headline} is in {units.listed([*map(repr, finding.nodes)], 12)} ({units.listed(finding.ops, 12)}).", "red")
    error = "" if finding.error is None else f" is off by {units.error(finding.error)}"
    say(f"Its result {finding.value!r}{error}: {finding.detail}.")
