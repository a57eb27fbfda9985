"""The stages that `compile` takes a graph through, one at a time, under compile's own options."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from fusewright import api
from fusewright.ir import Graph
from fusewright.rewrite import Explanation, Rule
from fusewright.tools.files import PathLike

if TYPE_CHECKING:
    from fusewright.lower import Program


def read_rules(paths: Iterable[PathLike]) -> list[Rule]:
    """The rules in users' Python files."""
    from fusewright.rules import load_rules

    return [rule for path in paths for rule in load_rules(path)]


def optimised(
    graph: Graph,
    optimize: bool = True,
    rules: Iterable[Any] = (),
    skip: Iterable[str] = (),
    explanation: Explanation | None = None,
    **others: Any,
) -> Graph:
    return api.optimize(graph, rules=rules, skip=skip, explanation=explanation) if optimize else graph


def lowered(graph: Graph, skip: Iterable[str] = (), **others: Any) -> Program:
    """The kernels and the memory plan of an optimised graph, for this machine's CPU."""
    from fusewright.lower import lower
    from fusewright.machine import host

    return lower(graph, host(), skip=frozenset(skip))
