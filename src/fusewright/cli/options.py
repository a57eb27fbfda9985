"""The arguments that commands share, and the reading of what users type for them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fusewright.errors import Error
from fusewright.tools.stages import read_rules

ModelFile = Annotated[Path, Argument(metavar="MODEL", help="An .onnx, .tflite or .pb file.")]
Inputs = Annotated[
    list[str] | None,
    Option(
        "-i",
        "--input",
        metavar="[NAME=]FILE",
        help="An .npz file of inputs by name, or an .npy file of one input. Repeatable. Random if absent.",
    ),
]
Seed = Annotated[int, Option(min=0, help="The seed of the random inputs.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Shape = Annotated[
    list[str] | None, Option(metavar="NAME=SIZES", help="Fix an input's shape, as in image=1,3,224,224. Repeatable.")
]
Target = Annotated[str, Option(help="cpu, interpreter or cuda.")]
Precision = Annotated[str, Option(help="The arithmetic of matrix products on the cuda target.")]
Threads = Annotated[int | None, Option(min=1, help="The number of threads. By default, one for each core.")]
Strict = Annotated[bool, Option("--strict", help="Refuse a model of which any node would run outside generated code.")]
NoOptimize = Annotated[bool, Option("--no-optimize", help="Apply no rules.")]
Rules = Annotated[list[Path] | None, Option(metavar="FILE", help="A Python file of further rules. Repeatable.")]
Skip = Annotated[list[str] | None, Option(metavar="RULE", help="A rule to leave out. Repeatable, or with commas.")]


def split_names(texts: Iterable[str] | None) -> list[str]:
    return [name.strip() for text in texts or () for name in text.split(",") if name.strip()]


def parse_shapes(texts: Iterable[str] | None) -> dict[str, list[int | str | None]] | None:
    """Sizes may be written 1,3,8,8 or 1x3x8x8, in brackets or not. A word is a symbol, and ? or -1 stays unknown."""
    shapes: dict[str, list[int | str | None]] = {}
    for text in texts or ():
        name, _, listed = (part.strip() for part in text.rpartition("="))
        words = re.split(r"\s*,\s*|(?<=[\d?])\s*[xX×]\s*(?=[-\d?])|\s+", listed.strip("[]() ").removesuffix(","))
        words = [] if words == [""] else words
        if not name or not all(re.fullmatch(r"[0-9]{1,18}|-1|\?|[A-Za-z_]\w*", word) for word in words):
            raise Error(f"--shape takes an input's name and its sizes, as in image=1,3,224,224, not {text!r}")
        if name in shapes:
            raise Error(f"--shape is given twice for {name!r}")
        shapes[name] = [
            int(word) if word.isdigit() else None if word in ("?", "-1", "None") else word for word in words
        ]
    return shapes or None


def rule_options(no_optimize: bool, rules: Iterable[Path] | None, skip: Iterable[str] | None) -> dict[str, Any]:
    """Compile's `optimize`, `rules` and `skip`."""
    return {"optimize": not no_optimize, "rules": read_rules(rules or ()), "skip": split_names(skip)}
