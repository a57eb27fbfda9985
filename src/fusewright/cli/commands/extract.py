from pathlib import Path
from typing import Annotated

from typer import Option

from fusewright import api, tools
from fusewright.cli import options
from fusewright.cli.outputs import writes_file
from fusewright.cli.terminal import print_json, say
from fusewright.transforms.extract import named_values


@writes_file(".onnx")
def extract(
    source: options.Loading,
    output: Annotated[Path, Option("-o", "--output", help="The .onnx file to write.")],
    starts: Annotated[
        list[str] | None, Option("--from", metavar="NAMES", help="Values or nodes to start at. By default the inputs.")
    ] = None,
    ends: Annotated[
        list[str] | None, Option("--to", metavar="NAMES", help="Values or nodes to end at. By default the outputs.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Cut out a part of a model, and save it as ONNX."""
    graph = source.load(keep_unknown=True)
    known = {*named_values(graph), *(origin for node in graph.nodes for origin in node.origins)}

    def names(texts: list[str] | None) -> list[str]:
        """A name may itself hold a comma."""
        return [name for text in texts or () for name in ([text] if text in known else options.split_names([text]))]

    part = tools.extract(graph, names(starts), names(ends))
    api.save(part, output)
    summary = tools.summarise(output)
    count = sum(summary.op_counts.values())
    if json:
        return print_json(
            {"nodes": count, "inputs": summary.inputs, "outputs": summary.outputs, "size_names": summary.size_names}
        )
    say(f"Wrote {count} nodes to {output}")
    for role, types in {"input": summary.inputs, "output": summary.outputs}.items():
        for name, type in types.items():
            say(f"  {role} {name}: {type}")
    for name, meaning in summary.size_names.items():
        say(f"  {name} = {meaning}")
