"""The arguments that commands share, and the reading of what users type for them.

A command's parameter whose type is one of the dataclasses here stands for all the fields of that class.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fusewright.errors import Error
from fusewright.frontends.state_option import StateOption
from fusewright.ir import Graph
from fusewright.tools.stages import Options, loaded, read_rules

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
Signature = Annotated[str | None, Option(metavar="NAME", help="The signature to take from a TFLite file.")]
State = Annotated[
    list[str] | None,
    Option(
        metavar="auto|none|IN=OUT",
        help="Feed the input IN with the last call's output OUT, or find such pairs by name. Repeatable.",
    ),
]
Target = Annotated[str, Option(help="cpu, interpreter or cuda.")]
Precision = Annotated[str, Option(help="The arithmetic of matrix products on the cuda target.")]
Threads = Annotated[int | None, Option(min=1, help="The number of threads. By default, one for each core.")]
Strict = Annotated[bool, Option("--strict", help="Refuse a model of which any node would run outside generated code.")]
NoOptimize = Annotated[bool, Option("--no-optimize", help="Apply no rules.")]
Rules = Annotated[list[Path] | None, Option(metavar="FILE", help="A Python file of further rules. Repeatable.")]
Skip = Annotated[list[str] | None, Option(metavar="RULE", help="A rule to leave out. Repeatable, or with commas.")]


@dataclass
class Loading:
    """A model file, and how to read it."""

    model: ModelFile
    shape: Shape = None
    signature: Signature = None
    state: State = None

    def options(self) -> Options:
        """These as keyword arguments of `compile` and of the tools."""
        return {"shapes": parse_shapes(self.shape), "signature": self.signature, "state": parse_state(self.state)}

    def load(self, keep_unknown: bool = False) -> Graph:
        return loaded(self.model, Loading.options(self), keep_unknown)


@dataclass
class Optimising(Loading):
    no_optimize: NoOptimize = False
    rules: Rules = None
    skip: Skip = None

    def options(self) -> Options:
        rules, skip = read_rules(self.rules or ()), split_names(self.skip)
        return {**super().options(), "optimize": not self.no_optimize, "rules": rules, "skip": skip}


@dataclass
class ForCpu(Optimising):
    threads: Threads = None

    def options(self) -> Options:
        return {**super().options(), "threads": self.threads}


@dataclass
class Compiling(ForCpu):
    target: Target = "cpu"
    strict: Strict = False
    precision: Precision = "float32"

    def options(self) -> Options:
        return {**super().options(), "target": self.target, "strict": self.strict, "precision": self.precision}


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


def parse_state(texts: list[str] | None) -> StateOption:
    words = split_names(texts)
    if [word.lower() for word in words] in (["auto"], ["none"]):
        return "auto" if words[0].lower() == "auto" else False
    pairs: dict[str, str] = {}
    for word in words:
        name, _, output = (part.strip() for part in word.partition("="))
        if not name or not output:
            raise Error(f"--state takes auto, none, or an input and the output that feeds it, as in h=hn, not {word!r}")
        if pairs.setdefault(name, output) != output:
            raise Error(f"--state is given twice for {name!r}")
    return pairs or None
