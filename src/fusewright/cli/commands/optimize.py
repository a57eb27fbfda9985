from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from fusewright import api, tools
from fusewright.cli import options
from fusewright.cli.feeds import feed_for
from fusewright.cli.outputs import writes_file
from fusewright.cli.terminal import DIFFERENCE_FOUND, complain, plain, print_json, print_rows, say
from fusewright.errors import Error
from fusewright.frontends import read
from fusewright.ir import Graph
from fusewright.rewrite import Explanation
from fusewright.rewrite.verification import ChangedResult
from fusewright.rules import all_rules
from fusewright.tools import units
from fusewright.tools.stages import read_rules


@writes_file(".onnx")
def optimize(
    model: options.ModelFile,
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
    shape: options.Shape = None,
) -> None:
    """Apply the portable rules, and save standard ONNX."""
    extra_rules = read_rules(rules or ())
    if subject and not explain:
        raise Error(f"{subject!r} is one argument too many; name the output with -o")
    if subject and subject not in [rule.name for rule in (*all_rules(), *extra_rules)]:
        raise Error(f"there is no rule {subject!r} to explain; `fusewright rules` lists them")
    if inputs and not verify:
        raise Error("the inputs are only for --verify; add it, or leave out -i")
    graph, explanation = read(model, shapes=options.parse_shapes(shape), keep_unknown=True), Explanation()
    feed = feed_for(graph, inputs, seed) if verify else False
    skipped = options.split_names(skip)
    try:
        result = api.optimize(graph, rules=extra_rules, skip=skipped, verify=feed, explanation=explanation)
    except ChangedResult as problem:
        complain(problem)
        raise Exit(DIFFERENCE_FOUND) from None
    if output:
        api.save(result, output, opset=opset)
    before, after = _figures(graph, model), _figures(result, output)
    explained = explanation.about(subject) if subject else explanation
    if json:
        events = plain(explained) if explain else {}
        return print_json({"before": before, "after": after, "rules": explanation.counts, "verified": verify, **events})
    if explain:
        say(f"{str(explained) or 'Nothing fired or nearly did.'}\n")
    _print_figures(before, after)
    say(
        "\nRules: " + (", ".join(f"{count} {name}" for name, count in explanation.counts.most_common()) or "none fired")
    )
    if verify:
        say("The results are unchanged.", "green")
    say(f"Wrote {output}" if output else "Nothing was saved; name a file with -o.")


def _figures(graph: Graph, file: Path | None) -> dict[str, Any]:
    summary = tools.summarise(graph)
    return {
        "ops": summary.op_counts,
        "nodes": sum(summary.op_counts.values()),
        "parameter_bytes": summary.parameter_bytes,
        "file_bytes": file.stat().st_size if file else None,
    }


def _print_figures(*both: dict[str, Any]) -> None:
    ops = sorted({name for figures in both for name in figures["ops"]}, key=str.lower)
    rows = [[name, *(str(figures["ops"].get(name, 0)) for figures in both)] for name in ops]
    rows.append(["all nodes", *(str(figures["nodes"]) for figures in both)])
    for label, key in {"parameters": "parameter_bytes", "file": "file_bytes"}.items():
        rows.append([label, *("" if figures[key] is None else units.size(figures[key]) for figures in both)])
    print_rows(["", "before", "after"], rows, ["before", "after"])
