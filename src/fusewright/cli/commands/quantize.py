from pathlib import Path
from typing import Annotated

from typer import Option

from fusewright import api
from fusewright.cli import options
from fusewright.cli.feeds import read_samples
from fusewright.cli.outputs import writes_file
from fusewright.cli.terminal import print_json, print_rows, say
from fusewright.evaluate.samples import sample_inputs
from fusewright.tools import units
from fusewright.tools.inputs import InputsUsed

RANDOM_SAMPLES = 8


@writes_file(".onnx")
def quantize(
    source: options.Loading,
    inputs: Annotated[
        list[str] | None,
        Option("-i", "--input", metavar="[NAME=]FILE", help="An .npz or .npy file of samples. Repeatable."),
    ] = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Save the result in this .onnx file.")] = None,
    json: options.Json = False,
    seed: options.Seed = 0,
) -> None:
    """Calibrate on samples, and save an int8 model as QDQ ONNX."""
    from fusewright.transforms.quantize import quantize as quantize_graph

    graph = source.load()
    random = (sample_inputs(graph, seed + number) for number in range(RANDOM_SAMPLES))
    samples = list(read_samples(graph, inputs) if inputs else random)
    result = quantize_graph(graph, samples)
    layers = result.metadata["quantisation_report"]
    if output:
        api.save(result, output)
    if json:
        return print_json({"samples": len(samples), "random_samples": not inputs, "layers": layers})
    rows = [
        [layer.name, layer.op, f"{layer.error:.2%}", "int8" if layer.quantised else f"float: {layer.reason}"]
        for layer in layers
    ]
    print_rows(["layer", "op", "error", "runs in"], rows, ["error"])
    say(f"\n{sum(layer.quantised for layer in layers)} of {len(layers)} layers are int8.")
    if not inputs:
        say("The ranges come from random inputs, so do not trust the accuracy. Give real samples with -i.", "yellow")
        say(str(InputsUsed.of(samples[0], random=True)))
    say(
        f"Wrote {output} ({units.size(output.stat().st_size)})" if output else "Nothing was saved; name a file with -o."
    )
