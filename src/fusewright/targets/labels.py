"""C has no strings or maps as tensors, so a classifier's labels go into the header and its outputs stay numbers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright import ops
from fusewright.ir import STRING, Graph, Value

Labels = Sequence[int | str]


def _unlabelled(value: Value) -> tuple[Value, Labels] | None:
    """The numbers and the labels of a ZipMap, or of a look-up in a constant list of strings."""
    node = value.node
    if node is None or not node.operands:
        return None
    first = node.operands[0]
    if node.op is ops.opaque and len(node.operands) == len(node.outputs) == 1:
        labels = getattr(node.attributes["run"], "labels", None)
        return None if labels is None else (first, list(labels))
    if node.op is ops.gather and first.dtype == STRING and first.rank == 1 and first.constant is not None:
        positions = ops.constant(np.arange(len(first.constant)), np.int64)
        return node.with_inputs([positions, *node.inputs[1:]]).output, first.constant.tolist()
    if node.op is ops.reshape and first.dtype == STRING and (found := _unlabelled(first)):
        return node.with_inputs([found[0]]).output, found[1]
    return None


def without_labels(graph: Graph) -> tuple[Graph, dict[str, Labels]]:
    """An output that only attaches a classifier's labels to numbers becomes those numbers, and a table of labels."""
    found = {name: pair for name, value in graph.outputs.items() if (pair := _unlabelled(value))}
    outputs = graph.outputs | {name: numbers for name, (numbers, _) in found.items()}
    return graph.replace(outputs=outputs), {name: labels for name, (_, labels) in found.items()}
