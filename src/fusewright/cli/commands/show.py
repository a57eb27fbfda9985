from pathlib import Path
from typing import Annotated

from typer import Option

from fusewright import tools
from fusewright.cli import options
from fusewright.cli.feeds import feed_for
from fusewright.cli.outputs import writes_file
from fusewright.cli.terminal import print_json, print_rows, print_table, say
from fusewright.errors import Error
from fusewright.evaluate import prepare_inputs
from fusewright.frontends import read
from fusewright.tools import tables, units
from fusewright.tools.files import write_text
from fusewright.tools.summary import Summary


@writes_file(".html", ".dot")
def show(
    model: options.ModelFile,
    inputs: options.Inputs = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Write an .html report or a .dot graph.")] = None,
    json: options.Json = False,
    nodes: Annotated[bool, Option("--nodes", help="One line a node, in place of one a layer.")] = False,
    profile: Annotated[bool, Option("--profile", help="Time the kernels for the .html report.")] = False,
    threads: options.Threads = None,
    shape: options.Shape = None,
    no_optimize: options.NoOptimize = False,
    rules: options.Rules = None,
    skip: options.Skip = None,
) -> None:
    """Describe a model's shapes and costs, or draw how it compiles."""
    is_report = output is not None and output.suffix.lower() == ".html"
    if not is_report and (profile or no_optimize or rules or skip):
        raise Error("--profile, --no-optimize, --rules and --skip concern the report; add -o report.html")
    graph = read(model, shapes=options.parse_shapes(shape), keep_unknown=True).replace(name=model.name)
    feed = feed_for(graph, inputs, 0) if inputs else None
    if output and is_report:
        rule_options = options.rule_options(no_optimize, rules, skip)
        write_text(output, tools.report_html(graph, feed=feed, profile=profile, threads=threads, **rule_options))
    elif output:
        write_text(output, tools.to_dot(graph))
    if output and not json:
        return say(f"Wrote {output}")
    summary = tools.summarise(graph, sizes=prepare_inputs(graph, feed)[1] if feed else None)
    print_json(summary) if json else _print_summary(summary, nodes)


def _print_summary(summary: Summary, by_node: bool) -> None:
    ends = {"input": summary.inputs, "output": summary.outputs}
    print_rows(["", "name", "type"], [[role, *item] for role, types in ends.items() for item in types.items()])
    say()
    print_table(tables.cost_table(summary, by_node))
    say("\nOps: " + ", ".join(f"{count} {name}" for name, count in summary.op_counts.items()))
    weights = f"{units.count(summary.parameters)} parameters in {units.size(summary.parameter_bytes)}"
    sizes = f" for {units.assignments(summary.sizes)}" * bool(summary.sizes)
    say(f"{len(summary.nodes)} nodes, {weights}, {units.count(summary.operations)} operations{sizes}", "bold")
    if unsupported := [f"{row.name} ({', '.join(row.ops)})" for row in summary.nodes if row.runs == "unsupported"]:
        say(f"Unsupported: {', '.join(unsupported)}", "red")
