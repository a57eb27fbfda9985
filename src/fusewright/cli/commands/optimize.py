from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from fusewright import api, tools
from fusewright.cli import options
from fusewright.cli.feeds import given_feed
from fusewright.cli.outputs import writes_file
from fusewright.cli.terminal import DIFFERENCE_FOUND, complain, fields_of, print_json, print_rows, say, warn
from fusewright.errors import Error
from fusewright.ir import Graph
from fusewright.rewrite import Explanation
from fusewright.rewrite.verification import ChangedResult
from fusewright.rules import all_rules
from fusewright.tools import units
from fusewright.tools.file_nodes import file_nodes
from fusewright.tools.inputs import inputs_for
from fusewright.tools.stages import read_rules


@writes_file(".onnx")
def optimize(
    source: options.Loading,
    subject: Annotated[str | None, Argument(metavar="[RULE]", help="After --explain: the one rule to explain.")] = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Save the result in this .onnx file.")] = None,
    inputs: options.Inputs = None,
    json: options.Json = False,
    rules: options.Rules = None,
    skip: options.Skip = None,
    explain: Annotated[bool, Option("--explain", help="Tell where rules fired, and why they nearly did.")] = False,
    verify: Annotated[bool, Option("--verify", help="Run before and after, and name a rule that is wrong.")] = False,
    opset: Annotated[int | None, Option(help="The ONNX opset to save in. By default the model's own.")] = None,
    seed: options.Seed = 0,
) -> None:
    """Apply the portable rules, and save standard ONNX."""
    extra_rules = read_rules(rules or ())
    if subject and not explain:
        raise Error(f"{subject!r} is one argument too many; name the output with -o")
    if subject and subject not in [rule.name for rule in (*all_rules(), *extra_rules)]:
        raise Error(f"there is no rule {subject!r} to explain; `fusewright rules` lists them")
    if inputs and not verify:
        raise Error("the inputs are only for --verify; add it, or leave out -i")
    graph, explanation = source.load(keep_unknown=True), Explanation()
    feed, used = inputs_for(graph, given_feed(graph, inputs), seed) if verify else (None, None)
    skipped = options.split_names(skip)
    try:
        result = api.optimize(graph, rules=extra_rules, skip=skipped, verify=feed, explanation=explanation)
    except ChangedResult as problem:
        complain(problem)
        raise Exit(DIFFERENCE_FOUND) from None
    if output:
        api.save(result, output, opset=opset)
    before, after = _figures(graph, source.model), _figures(result, output or _in_memory(result, opset))
    explained = explanation.about(subject) if subject else explanation
    if json:
        facts = {"before": before, "after": after, "rules": explanation.counts, "verified": verify, "inputs": used}
        return print_json({**facts, **(fields_of(explained) if explain else {})})
    if explain:
        say(f"{str(explained) or 'Nothing fired or nearly did.'}\n")
    _print_figures(before, after)
    say(
        "\nRules: " + (", ".join(f"{count} {name}" for name, count in explanation.counts.most_common()) or "none fired")
    )
    if verify:
        say(f"The results are unchanged. {used}", "green")
    say(f"Wrote {output}" if output else "Nothing was saved; name a file with -o.")


@dataclass(frozen=True)
class Figures:
    """`ops` and `nodes` count what a file holds, or would hold."""

    ops: Counter[str]
    nodes: int
    parameter_bytes: int
    file_bytes: int | None


def _in_memory(graph: Graph, opset: int | None) -> object:
    """The model that would be saved. One that cannot be saved can still be explained."""
    from fusewright.frontends.onnx_export import to_proto

    try:
        return to_proto(graph, opset=opset)
    except Error as problem:
        warn(f"the result is counted in Fusewright's own ops, since {problem}")
        return graph


def _figures(graph: Graph, file: object) -> Figures:
    summary = tools.summarise(graph)
    ops = Counter([node.op for node in file_nodes(file) if not node.inlined] or summary.op_counts)
    return Figures(ops, ops.total(), summary.parameter_bytes, file.stat().st_size if isinstance(file, Path) else None)


def _print_figures(*both: Figures) -> None:
    ops = sorted({name for figures in both for name in figures.ops}, key=str.lower)
    rows = [[name, *(str(figures.ops[name]) for figures in both)] for name in ops]
    rows.append(["all nodes", *(str(figures.nodes) for figures in both)])
    rows.append(["parameters", *(units.size(figures.parameter_bytes) for figures in both)])
    rows.append(["file", *("" if figures.file_bytes is None else units.size(figures.file_bytes) for figures in both)])
    print_rows(["", "before", "after"], rows, ["before", "after"])
