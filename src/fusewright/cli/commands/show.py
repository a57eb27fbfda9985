from pathlib import Path
from typing import Annotated

from typer import Option

from fusewright import tools
from fusewright.cli import options
from fusewright.cli.feeds import given_feed
from fusewright.cli.outputs import writes_file
from fusewright.cli.terminal import print_json, print_table, say
from fusewright.errors import Error
from fusewright.files import write_text
from fusewright.tools import tables, units
from fusewright.tools.summary import Summary


@writes_file(".html", ".dot")
def show(
    source: options.ForCpu,
    inputs: options.Inputs = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Write an .html report or a .dot graph.")] = None,
    json: options.Json = False,
    nodes: Annotated[bool, Option("--nodes", help="One line a node, in place of one a layer.")] = False,
    profile: Annotated[bool, Option("--profile", help="Time the kernels for the .html report.")] = False,
) -> None:
    """Describe a model's shapes and costs, or draw how it compiles."""
    is_report = output is not None and output.suffix.lower() == ".html"
    if not is_report and (profile or source.no_optimize or source.rules or source.skip):
        raise Error("--profile, --no-optimize, --rules and --skip concern the report; add -o report.html")
    feed, settings = given_feed(source, inputs), source.options()
    if output and is_report:
        write_text(output, tools.report_html(source.model, feed=feed, profile=profile, **settings))
    elif output:
        write_text(output, tools.to_dot(source.model, **settings))
    if output and not json:
        return say(f"Wrote {output}")
    summary = tools.summarise(source.model, feed=feed, **settings)
    print_json(summary) if json else _print_summary(summary, nodes, sizes_given=feed is not None)


def _print_summary(summary: Summary, by_node: bool, sizes_given: bool) -> None:
    print_table(tables.interface_table(summary))
    say()
    print_table(table := tables.cost_table(summary, by_node))
    if legend := tables.legend_table(summary, tables.interface_table(summary), table):
        say()
        print_table(legend)
    say("\nOps: " + ", ".join(f"{count} {name}" for name, count in summary.op_counts.items()))
    weights = f"{units.count(summary.parameters)} parameters in {units.size(summary.parameter_bytes)}"
    say(f"{sum(summary.op_counts.values())} nodes, {weights}, {units.count(summary.operations)} operations", "bold")
    if summary.sizes:
        say(summary.sizes_note(sizes_given))
    if unsupported := [f"{row.name} ({', '.join(row.ops)})" for row in summary.nodes if row.runs == "unsupported"]:
        say(f"Unsupported: {', '.join(unsupported)}", "red")
