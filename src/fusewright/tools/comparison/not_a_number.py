"""Tracing a NaN in an output back to where it arose."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from fusewright.ir import Array, Graph, Value, is_float
from fusewright.tools.comparison.findings import Finding
from fusewright.tools.comparison.regions import region_of
from fusewright.tools.comparison.search import Fault, describe


def has_nan(array: object) -> bool:
    return isinstance(array, np.ndarray) and is_float(array.dtype) and bool(np.isnan(array).any())


def first_nan(graph: Graph, arrays: Mapping[Value, Array], cuts: Collection[Value]) -> Finding | None:
    """The search runs back from the outputs, so a NaN that a later node masks out is never blamed."""
    end = next((value for value in graph.outputs.values() if has_nan(arrays[value])), None)
    while end is not None:
        read = [value for node in region_of(end, cuts) for value in node.operands]
        if earlier := next((value for value in read if value in cuts and has_nan(arrays[value])), None):
            end = earlier
            continue
        detail = f"{np.isnan(arrays[end]).sum()} of its {arrays[end].size} elements are NaN"
        for value in dict.fromkeys(read):
            array = arrays.get(value, value.constant)
            if has_nan(array) and (value.node is None or value.constant is not None):
                detail += f"; the {'weight' if value.node else 'input'} {value.name or value.type!r} holds a NaN"
            elif value in cuts and array is not None and is_float(array.dtype) and array.size:
                detail += f"; {value.name!r} runs from {array.min()!s} to {array.max()!s}"
        return describe(graph, arrays, Fault(end, set(cuts), arrays[end]), "nan", None, detail)
    return None
