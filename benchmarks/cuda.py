"""Checks and times the cuda target beside PyTorch: `python -m benchmarks.cuda`. It needs no network."""

import itertools
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import transformers
import typer
from torch import nn
from torch.utils.benchmark import Timer
from typer import Argument, Option

import fusewright as fw
from benchmarks import networks
from benchmarks.sources import export
from fusewright.targets.cuda.devices import find_device
from fusewright.tools.agreement import relative_error

TOLERANCES = {"float32": 1e-4, "bfloat16x6": 1e-4, "tf32": 2e-2, "float16": 2e-2, "bfloat16": 1e-1}
"""The largest error against float64, as a share of the largest value."""


class First(nn.Sequential):
    def forward(self, x):
        return super().forward(x)[0]


def resnet50():
    network = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    # Random weights keep their activations in range only with the statistics that they produce.
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, 64, 64)], network)
    return First(network)


def bert():
    return First(transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False))


MODELS = {
    "mlp": (networks.policy, lambda batch: torch.randn(batch, 64)),
    "lstm_unrolled": (networks.unrolled_lstm, lambda batch: torch.randn(32, batch, 256)),
    "lstm": (lambda: First(nn.LSTM(256, 256, 2)), lambda batch: torch.randn(32, batch, 256)),
    "resnet50": (resnet50, lambda batch: torch.randn(batch, 3, 224, 224)),
    "bert": (bert, lambda batch: torch.randint(1000, 30000, (batch, 128))),
}


def call_on_next(function, inputs):
    return function(next(inputs))


def prepare(name, batch, precision, place):
    """Each engine as a call on tensors that are on the device already, and the right answer."""
    torch.manual_seed(0)
    build, sample = MODELS[name]
    network, x = build().eval(), sample(batch)
    with tempfile.TemporaryDirectory() as folder:
        # The newer exporter would unroll the native layer.
        export(Path(folder, "model.onnx"), network, {"x": x.numpy()}, dynamo=name != "lstm")
        ours = fw.compile(Path(folder, "model.onnx"), target="cuda", precision=precision, strict=True)
    network, x = network.to(place), x.to(place)
    want = network.double()(x.double() if x.is_floating_point() else x).float().cpu().numpy()
    torch.compiler.reset()
    engines = {"fusewright": ours, "eager": network.float()}
    if place.type == "cuda":
        engines["torch.compile"] = torch.compile(network, mode="reduce-overhead")
    # As in real use, no engine finds its input at the address that it had in the call before.
    inputs = itertools.cycle([x, x.clone()])
    return {engine: partial(call_on_next, function, inputs) for engine, function in engines.items()}, want


def milliseconds(call, seconds):
    """Every engine waits for its result, as Fusewright always does."""
    timer = Timer("call(); wait()", globals={"call": call, "wait": torch.cuda.synchronize})
    return 1e3 * timer.blocked_autorange(min_run_time=seconds).median


@torch.no_grad()
def main(
    names: Annotated[list[str] | None, Argument(help=f"Some of {', '.join(MODELS)}. By default, all.")] = None,
    batch: Annotated[list[int] | None, Option(min=1, help="By default, 1 and 32.")] = None,
    precision: Annotated[str, Option(help=f"One of {', '.join(TOLERANCES)}, for every engine.")] = "float32",
    seconds: Annotated[float, Option(min=0, help="How long to time each engine.")] = 1.0,
) -> None:
    """Print a Markdown table of errors and times. Under TRITON_INTERPRET=1, check the answers only."""
    if precision not in TOLERANCES or not set(names or ()) <= set(MODELS):
        raise typer.BadParameter(f"the models are {', '.join(MODELS)}, and the precisions {', '.join(TOLERANCES)}")
    place, wrong = find_device().place, False
    timed, half = place.type == "cuda", getattr(torch, precision) if precision.endswith("16") else None
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.benchmark = True
    print(torch.cuda.get_device_name() if timed else "Triton's interpreter", precision, sep=", ", end="\n\n")
    print("| model | batch | engine | error | ms |\n|---|--:|---|--:|--:|")
    speedups = {}
    for size in batch or (1, 32):
        for name in names or MODELS:
            calls, want = prepare(name, size, precision, place)
            times = {}
            for engine, call in calls.items():
                with torch.autocast(place.type, half, enabled=half is not None):
                    # On a GPU it is a replay that counts, and the first calls compile and build graphs.
                    results = [call().float().cpu().numpy() for _ in range(4 if timed else 1)]
                    times[engine] = milliseconds(call, seconds) if timed else None
                error = max(relative_error(result, want) for result in results)
                wrong |= engine == "fusewright" and error > TOLERANCES[precision]
                print(f"| {name} | {size} | {engine} | {error:.1e} | {f'{times[engine]:.3f}' if timed else ''} |")
            if timed:
                ours = times.pop("fusewright")
                speedups.setdefault(size, []).append(min(times.values()) / ours)
    for size, ratios in speedups.items():
        print(f"\nBatch {size}: {statistics.geometric_mean(ratios):.2f}x the faster peer (geometric mean)")
    raise typer.Exit(wrong)


if __name__ == "__main__":
    typer.run(main)
