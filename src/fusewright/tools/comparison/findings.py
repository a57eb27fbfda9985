"""What a comparison found."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fusewright.api import save
from fusewright.ir import Graph
from fusewright.tools.files import PathLike, write_arrays

REPRODUCER_FILES = ("model.onnx", "inputs.npz", "expected.npz")
Reproducer = tuple[Graph, dict[str, Any], dict[str, Any]]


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
class Comparison:
    """`output_errors` holds the relative error of each output, and `regions` counts the parts checked on their own."""

    output_errors: dict[str, float]
    regions: int
    finding: Finding | None

    @property
    def agrees(self) -> bool:
        return self.finding is None
