"""Rewriting that checks its own result, and names the rule to blame."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from itertools import repeat

import numpy as np

from fusewright.errors import InputError
from fusewright.evaluate import interpret
from fusewright.ir import Graph, Node, TensorType, is_float
from fusewright.rewrite.driver import Driver
from fusewright.rewrite.explanation import Explanation
from fusewright.rewrite.rule import Rule
from fusewright.rewrite.search import RuleError

TOLERANCE = 1e-4
"""Of an output's largest finite magnitude. Rules reorder roundings, so results are seldom identical."""

COARSE_TOLERANCE = 5e-2
"""For graphs that round floats to 16 bits or fewer, where a change in the last bit can move a value by a whole step."""


class ChangedResult(RuleError):
    """A rule changed what the graph computes."""


def verified_rewrite(
    graph: Graph, *stages: Iterable[Rule], feed: Mapping[str, object], explanation: Explanation | None = None
) -> Graph:
    """Like `rewrite`, but runs the graph on `feed` before and after, and fails if an output has changed."""
    driver = Driver(stages, explanation)
    result, expected = driver.run(graph), interpret(graph, feed)
    tolerance = COARSE_TOLERANCE if any(map(_rounds_coarsely, graph.nodes)) else TOLERANCE

    def fault(rewritten: Graph) -> str:
        try:
            actual = interpret(rewritten, feed)
        except InputError as problem:
            return f"the graph no longer runs: {problem}"
        found = ((name, _difference(actual[name], expected[name], tolerance)) for name in expected)
        return next((f"the output {name!r} {difference}" for name, difference in found if difference), "")

    def fault_after(firing: int) -> str:
        return fault(Driver(driver.stages, limit=firing + 1).run(graph))

    if not fault(result):
        return result
    if not driver.fired or fault(graph):
        raise RuleError("the graph cannot be verified: it gives different results on each run")
    firing = bisect_left(range(len(driver.fired) - 1), True, key=lambda firing: bool(fault_after(firing)))
    rule, place = driver.fired[firing]
    raise ChangedResult(f"the rule {rule.name!r} changed a result when it fired at {place}: {fault_after(firing)}")


def _rounds_coarsely(node: Node) -> bool:
    read, made = (
        [v.dtype for v in values if isinstance(v.type, TensorType)] for values in (node.operands, node.outputs)
    )
    return any(map(is_float, read)) and any(dtype.itemsize <= 2 and dtype != np.bool_ for dtype in made)


def _difference(actual: object, expected: object, tolerance: float) -> str:
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        return next(filter(None, map(_difference, actual, expected, repeat(tolerance))), "")
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        return "" if repr(actual) == repr(expected) else "differs"
    if actual.shape != expected.shape:
        return f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
    if is_float(expected.dtype):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        wrong = ~np.isclose(actual, expected, rtol=0, atol=tolerance * largest, equal_nan=True)
    else:
        wrong = np.asarray(actual != expected)
    if not wrong.any():
        return ""
    return f"differs in {wrong.sum()} of {wrong.size} elements, first {actual[wrong][0]} for {expected[wrong][0]}"
