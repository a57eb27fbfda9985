"""Searching a graph's regions for the first that gives a wrong value from right inputs."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fusewright.errors import Error
from fusewright.evaluate import prepare_inputs
from fusewright.ir import Array, Graph, Node, Value, specialise
from fusewright.tools.agreement import magnified_rounding, relative_error, tolerated, within_precision
from fusewright.tools.comparison.findings import Finding, Forgiven, Reproducer
from fusewright.tools.comparison.regions import cut_apart, region_of
from fusewright.tools.file_nodes import op_name
from fusewright.transforms.extract import cut_out, named_values, varying_values


@dataclass(frozen=True)
class Fault:
    """`end` came out as `got` when it was computed from `cuts`."""

    end: Value
    cuts: Set[Value]
    got: Array


@dataclass(frozen=True)
class Search:
    """`run` is the side under test. `expected` has the reference's arrays for the inputs, outputs and `candidates`.

    `changed_weight` names a weight of a region that differs between the two sides, if there is one.
    """

    graph: Graph
    run: Callable[[Graph, Mapping[str, Array]], dict[str, Array]]
    expected: Mapping[Value, Array]
    candidates: Set[Value]
    tolerance: float
    changed_weight: Callable[[Value, Set[Value]], str | None]
    forgiven: list[Forgiven] = field(default_factory=list)

    def first_fault(self, cuts: Set[Value], ends: Sequence[Value]) -> Fault | None:
        results = self.run(*cut_apart(self.graph, cuts, ends, self.expected)).values()
        faults = (Fault(end, cuts, got) for end, got in zip(ends, results, strict=True))
        return next(filter(self.is_real, faults), None)

    def is_real(self, fault: Fault) -> bool:
        want = self.expected[fault.end]
        if not (error := relative_error(fault.got, want)):
            return False
        if self.changed_weight(fault.end, fault.cuts):
            return True
        if tolerated(error, want, self.tolerance):
            return False
        nodes = region_of(fault.end, fault.cuts)
        read = {value for node in nodes for value in node.operands}
        if not (evidence := within_precision(error, want, map(self.expected.get, read))):
            region, feed = cut_apart(self.graph, fault.cuts & read, [fault.end], self.expected)
            evidence = "".join(magnified_rounding(region, feed, dict.fromkeys(region.outputs, error)).values())
        if evidence:
            origins = _origins(nodes) if fault.cuts else []
            self.forgiven.append(Forgiven(_name(self.graph, fault.end), origins, error, evidence))
        return not evidence

    def reduced(self, fault: Fault) -> Fault:
        """The same fault in fewer nodes: one alone if it fails alone, else the shortest run that bisection finds."""
        if not (inner := self._inner(fault)):
            return fault
        if alone := self.first_fault(fault.cuts | {*inner}, [*inner, fault.end]):
            return alone
        found = [fault]

        def fails(cuts: Set[Value], end: Value) -> bool:
            smaller = self.first_fault(cuts, [end])
            found.extend([smaller] if smaller else [])
            return smaller is not None

        bisect_left(inner, True, key=lambda end: fails(fault.cuts, end))
        end, inner = found[-1].end, self._inner(found[-1])
        bisect_left(range(len(inner)), True, key=lambda last: not fails(fault.cuts | {*inner[: last + 1]}, end))
        return found[-1]

    def _inner(self, fault: Fault) -> list[Value]:
        nodes, uncut = region_of(fault.end, fault.cuts)[:-1], self.candidates - fault.cuts
        return [value for node in nodes for value in node.outputs if value in uncut]

    def finding(self, fault: Fault) -> Finding:
        want = self.expected[fault.end]
        detail = _worst_element(fault.got, want)
        if weight := self.changed_weight(fault.end, fault.cuts):
            detail += f"; {weight}"
        return describe(self.graph, self.expected, fault, "difference", relative_error(fault.got, want), detail)


def describe(
    graph: Graph, arrays: Mapping[Value, Array], fault: Fault, kind: str, error: float | None, detail: str
) -> Finding:
    nodes, varying = region_of(fault.end, fault.cuts), varying_values(graph)
    nodes = [node for node in nodes if node.output in varying] or nodes[-1:]
    name = _name(graph, fault.end)
    reproducer = partial(_reproducer, graph, arrays, fault, name)
    return Finding(kind, name, _origins(nodes), list(map(op_name, nodes)), error, detail, reproducer)


def _name(graph: Graph, value: Value) -> str:
    return next((name for name, output in graph.outputs.items() if output is value), value.name)


def _origins(nodes: Sequence[Node]) -> list[str]:
    return list(dict.fromkeys(origin for node in nodes for origin in node.origins))


def _reproducer(graph: Graph, arrays: Mapping[Value, Array], fault: Fault, name: str) -> Reproducer:
    starts = {value.name: value for value in (*graph.inputs, *fault.cuts) if value is not fault.end}
    try:
        part = cut_out(graph, starts, {name: fault.end})
    except Error:  # The region's shapes mention sizes that only the model's inputs give.
        _, sizes = prepare_inputs(graph, {value.name: arrays[value] for value in graph.inputs})
        fixed = named_values(graph := specialise(graph, sizes))
        part = cut_out(graph, {key: fixed[key] for key in starts}, {name: fixed[name]})
    return part, {value.name: arrays[starts[value.name]] for value in part.inputs}, {name: arrays[fault.end]}


def _worst_element(got: object, want: object) -> str:
    if not isinstance(got, np.ndarray) or not isinstance(want, np.ndarray):
        return "the items differ"
    if got.shape != want.shape:
        return f"its shape is {list(got.shape)}, not {list(want.shape)}"
    unequal = (got != want) & ((got == got) | (want == want))
    distance = unequal
    if want.dtype.kind == "f":
        with np.errstate(all="ignore"):
            distance = np.where(unequal, np.abs(got - want), 0)
    place = np.unravel_index(np.argmax(distance), want.shape)
    return f"at {list(map(int, place))} it is {got[place]!s}, not {want[place]!s}"
