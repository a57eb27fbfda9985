"""What quantisation did to each layer and to the whole model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import ml_dtypes

from fusewright.ir import Graph, Node, with_bodies


@dataclass(frozen=True)
class Layer:
    """A node of the float graph, with any bias and activation that were merged into it.

    Without samples, its `error` and `share` are unknown, and None.
    """

    name: str
    op: str
    quantised: bool
    error: float | None
    """The RMS error of its result over the RMS of the float result. It includes that of the layers before."""
    reason: str
    """Why it is left in float, if it is."""
    form: str
    share: float | None
    """The part of the outputs' squared error that its own rounding causes. The shares add up to 1."""

    @staticmethod
    def of(node: Node, form: str | None, reason: str, error: float | None = None, share: float | None = None) -> Layer:
        """Without a `form`, it is left in float."""
        return Layer(node.origins[0], node.op.name, form is not None, error, reason, form or "float", share)


class Report(list[Layer]):
    """The layers, with figures for the whole model. Without samples its errors are unknown, and None."""

    def __init__(
        self,
        layers: Iterable[Layer],
        bytes_before: int,
        bytes_after: int,
        error_before: float | None = None,
        error_after: float | None = None,
        samples: int = 0,
    ) -> None:
        super().__init__(layers)
        self.bytes_before, self.bytes_after = bytes_before, bytes_after
        """Of the constants, in the float graph and in the quantised one."""
        self.error_before, self.error_after = error_before, error_after
        """Of the worst output: all in integers, and once `max_error` has left some layers in float."""
        self.samples = samples


def constant_bytes(graph: Graph) -> int:
    arrays = {
        id(array): array for node in with_bodies(graph.nodes) if (array := node.output.constant) is not None
    }.values()
    return sum(array.nbytes // (2 if array.dtype in (ml_dtypes.int4, ml_dtypes.uint4) else 1) for array in arrays)
