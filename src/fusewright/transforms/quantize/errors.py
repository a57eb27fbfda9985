"""The error of a quantised graph: which values are judged, and by what measure."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from fusewright.ir import Array, Graph, Node, TensorType, Value, is_float

LEAST_MARGIN = 1.25
"""Ranges and biases were fitted to the samples, so the error is larger on other inputs."""
STANDARD_ERRORS = 3


def is_comparable(graph: Graph, value: Value) -> bool:
    is_real = isinstance(value.type, TensorType) and is_float(value.dtype)
    return is_real and value.constant is None and not graph.depends_on_data(value)


def judged_values(graph: Graph) -> list[Value]:
    """The outputs. Labels, and lists whose length depends on data, are judged by the scores that they come from."""
    judged, pending, seen = [], list(graph.outputs.values()), set[Node]()
    while pending:
        if is_comparable(graph, value := pending.pop()):
            judged.append(value)
        elif value.node and value.node not in seen:
            seen.add(value.node)
            pending += value.node.operands
    return judged


class Errors:
    """Relative RMS errors of some values, gathered sample by sample. What is not finite in float is left out."""

    def __init__(self) -> None:
        self._sums = defaultdict[Value, list[tuple[float, float]]](list)

    def add(self, pairs: Mapping[Value, tuple[Array, Array]]) -> None:
        """For each value, what the float graph gave, and what the quantised one did."""
        for value, (expected, result) in pairs.items():
            if not (finite := np.isfinite(expected)).all():
                expected, result = expected[finite], result[finite]
            wrong, total = (
                np.einsum("i,i", *[part.ravel()] * 2, dtype=np.float64) for part in (result - expected, expected)
            )
            self._sums[value].append((np.nan_to_num(wrong, nan=math.inf, posinf=math.inf), total))

    def of(self, value: Value, standard_errors: float = 0) -> float:
        wrong, total = np.array(self._sums.get(value, [(0, 0)])).T
        with np.errstate(all="ignore"):
            doubt = standard_errors * np.nan_to_num(wrong.std()) * math.sqrt(len(wrong))
            return math.sqrt((wrong.sum() + doubt) / (total.sum() or 1))

    @property
    def worst(self) -> float:
        return max(map(self.of, self._sums), default=0)

    @property
    def with_margin(self) -> float:
        """What the worst error may be on inputs that were not seen. The more the samples disagree, the larger."""
        return max([LEAST_MARGIN * self.worst, *(self.of(value, STANDARD_ERRORS) for value in self._sums)])
