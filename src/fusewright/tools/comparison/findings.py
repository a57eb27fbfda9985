"""What a comparison found."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from fusewright.api import save
from fusewright.files import PathLike
from fusewright.ir import Array, Graph
from fusewright.tools.files import write_arrays
from fusewright.tools.inputs import InputsUsed

REPRODUCER_FILES = ("model.onnx", "inputs.npz", "expected.npz")
Reproducer = tuple[Graph, dict[str, Array], dict[str, Array]]


@dataclass(frozen=True)
class Finding:
    """The first wrong value, and the source nodes that make it from right ones.

    `kind` is "difference" or "nan". `reproducer()` gives those nodes as a graph, its inputs and its expected outputs.
    """

    kind: str
    value: str
    nodes: list[str]
    ops: list[str]
    error: float | None
    detail: str
    reproducer: Callable[[], Reproducer] = field(repr=False)

    def save(self, folder: PathLike) -> None:
        """Write the reproducer into `folder` as model.onnx, inputs.npz and expected.npz."""
        graph, feed, expected = self.reproducer()
        model_file, inputs_file, expected_file = (Path(folder, name) for name in REPRODUCER_FILES)
        write_arrays(inputs_file, feed)
        write_arrays(expected_file, expected)
        save(graph, model_file)


@dataclass(frozen=True)
class Forgiven:
    """A value whose error is past the tolerance, and the evidence that it is no fault.

    The error is the whole model's if `nodes` is empty, and else what those nodes make from the reference's values.
    """

    value: str
    nodes: list[str]
    error: float
    evidence: str


@dataclass(frozen=True)
class Comparison:
    """`output_errors` holds the relative error of each output, and `regions` counts the parts checked on their own."""

    output_errors: dict[str, float]
    regions: int
    finding: Finding | None
    forgiven: list[Forgiven]
    inputs: InputsUsed

    @property
    def agrees(self) -> bool:
        return self.finding is None
