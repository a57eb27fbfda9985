"""Patterns that repeat: each step's outputs feed the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from fusewright.ir import Node, Op
from fusewright.rewrite.matching import Match, PatternQuery, Query
from fusewright.rewrite.search import RuleError, Uses


class Repetition(Query):
    def __init__(self, step: PatternQuery, carried: Sequence[str], same: Sequence[str], at_least: int) -> None:
        self.step, self.carried, self.same, self.at_least = step, carried, same, at_least
        self.names = step.names
        for name in (*carried, *same):
            if name not in step.names:
                raise RuleError(f"the repeated pattern has no parameter {name!r}")
        if not 0 < len(carried) <= len(step.outputs):
            raise RuleError(f"the repeated pattern can carry from 1 to {len(step.outputs)} values, not {len(carried)}")

    def suits(self, op: Op) -> bool:
        return self.step.suits(op)

    def matches(self, node: Node, graph: Uses) -> Iterator[Match]:
        chains = [self._chain(first, graph) for first in self.step.matches(node, graph)]
        for steps in sorted(chains, key=len, reverse=True):
            if len(steps) >= self.at_least:
                yield self._joined(steps, graph)

    def near_miss(self, node: Node, graph: Uses) -> tuple[Node, str] | None:
        if next(self.step.matches(node, graph), None):
            return node, f"the step matches, but does not repeat {self.at_least} times"
        return self.step.near_miss(node, graph)

    def _chain(self, first: Match, graph: Uses) -> list[Match]:
        steps, fixed, seen = [first], {name: first[name] for name in self.same}, {first.output}
        while True:
            given = fixed | dict(zip(self.carried, steps[-1].outputs, strict=False))
            following = next((step for step in self.step.matches_given(given, graph) if step.output not in seen), None)
            if following is None:
                return steps
            steps.append(following)
            seen.add(following.output)

    def _joined(self, steps: list[Match], graph: Uses) -> Match:
        bindings = {name: [step[name] for step in steps] for name in self.names}
        bindings |= {name: steps[0][name] for name in (*self.carried, *self.same)}
        nodes = tuple(dict.fromkeys(node for step in reversed(steps) for node in step.nodes))
        kept = frozenset(node for step in steps for node in step.kept)
        return Match(graph, bindings, steps[-1].outputs, nodes, kept, tuple(steps))


def repeated(
    step: Callable[..., object], *, carried: str | Sequence[str], same: str | Sequence[str] = (), at_least: int = 2
) -> Query:
    """The longest chain of matches of `step`, in which the outputs of one are the `carried` parameters of the next.

    A carried parameter is bound to its first value, one in `same` to the value that all steps agree on, and
    any other to a list with an entry for each step. A replacement returns the outputs of the last step, or
    a list with the outputs of every step.
    """
    carried, same = ([names] if isinstance(names, str) else names for names in (carried, same))
    return Repetition(PatternQuery(step), carried, same, at_least)
