from pathlib import Path
from typing import Annotated

from typer import Option

from fusewright import api
from fusewright.cli import options
from fusewright.cli.feeds import read_samples
from fusewright.cli.outputs import writes_file
from fusewright.cli.terminal import print_json, print_rows, say
from fusewright.errors import Error
from fusewright.tools import units


@writes_file(".onnx")
def quantize(
    source: options.Loading,
    inputs: Annotated[
        list[str] | None,
        Option("-i", "--input", metavar="[NAME=]FILE", help="An .npz or .npy file of samples. Repeatable."),
    ] = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Save the result in this .onnx file.")] = None,
    bits: Annotated[int, Option(help="Without samples: the bits of a weight, 8 or 4.")] = 8,
    block_size: Annotated[int, Option(help="Without samples: how many weights share a scale.")] = 32,
    max_error: Annotated[float, Option(help="With samples: the relative error that the outputs may have.")] = 0.05,
    all_integers: Annotated[
        bool, Option("--all-integers", help="With samples: leave nothing in float, as for a microcontroller.")
    ] = False,
    exclude: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Leave the nodes of this name in float. Repeatable.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Quantise a model: by blocks, or with samples to static int8."""
    from fusewright.transforms.quantize import quantize as quantize_graph

    if all_integers and not inputs:
        raise Error("--all-integers needs samples; give them with -i")
    graph = source.load()
    result = quantize_graph(
        graph,
        read_samples(graph, inputs) if inputs else None,
        bits=bits,
        block_size=block_size,
        max_error=None if all_integers else max_error,
        exclude=exclude or (),
    )
    report = result.metadata["quantisation_report"]
    if output:
        api.save(result, output)
    if json:
        return print_json({**vars(report), "layers": list(report)})
    rows = [
        [
            layer.name,
            layer.op,
            *([f"{layer.error:.2%}", f"{layer.share:.0%}"] if inputs else []),
            ": ".join(filter(None, [layer.form, layer.reason])),
        ]
        for layer in report
    ]
    measured = ["error", "share"] if inputs else []
    print_rows(["layer", "op", *measured, "runs in"], rows, measured)
    say(f"\n{sum(layer.quantised for layer in report)} of {len(report)} layers are quantised.")
    say(f"The weights went from {units.size(report.bytes_before)} to {units.size(report.bytes_after)}.")
    if inputs:
        say(f"The error on the samples is {report.error_after:.2%}. All in integers it is {report.error_before:.2%}.")
    say(
        f"Wrote {output} ({units.size(output.stat().st_size)})" if output else "Nothing was saved; name a file with -o."
    )
