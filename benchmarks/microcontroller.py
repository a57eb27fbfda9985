"""python -m benchmarks.microcontroller CASE..."""

import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from typer import Argument, Option

import fusewright as fw
from benchmarks.harness import Board

FLOAT_TOLERANCE = 2e-2
"""Enough for hybrid models. The tests of case folders are stricter."""


def main(
    folders: Annotated[
        list[Path], Argument(help="Cases, or folders of them. A case has model.tflite and samples.npz.")
    ],
    cpu: Annotated[str, Option(help="generic or cortex-m4.")] = "cortex-m4",
    level: Annotated[str, Option(help="The compiler's level of optimisation.")] = "3",
) -> None:
    """Print the memory and the emulated instructions that each case takes as C on a Cortex-M4, in Markdown."""
    print("| model | arena | stack | flash | instructions | answers |\n|---|--:|--:|--:|--:|---|")
    wrong = False
    for model in (path for folder in folders for path in sorted(folder.rglob("model.tflite"))):
        emitted, samples = fw.emit_c(model, cpu=cpu), np.load(model.with_name("samples.npz"))
        right, instructions = True, 0
        with tempfile.TemporaryDirectory() as folder:
            board = Board(emitted, folder, [f"-O{level}"])
            for x, expected in zip(samples["inputs"], samples["expected"], strict=True):
                board.reset()
                (got,) = board.run({emitted.inputs[0].name: x}).values()
                right &= np.allclose(got, expected, 0, FLOAT_TOLERANCE)
                instructions = max(instructions, board.instructions)
        figures = (emitted.arena_bytes, board.stack_bytes, board.flash_bytes, instructions)
        print(
            f"| {model.parent.name}",
            *(f"{figure:,}" for figure in figures),
            "right" if right else "WRONG",
            sep=" | ",
            end=" |\n",
        )
        wrong |= not right
    raise typer.Exit(wrong)


if __name__ == "__main__":
    typer.run(main)
