"""Applying rules to a graph until none fires."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from fusewright.errors import Error
from fusewright.ir import Graph, Node, Op, Value, originating_from
from fusewright.rewrite.explanation import Explanation, Firing, NearMiss
from fusewright.rewrite.matching import Match, whole_graph
from fusewright.rewrite.rule import Declined, Rule
from fusewright.rewrite.search import RuleError
from fusewright.rewrite.workspace import Workspace

SPARE_GENERATIONS = 100
"""Rules may rewrite their own results this often, and once more for each node, since a change may travel that far."""

MOST_INHERITED = 1024
"""The most origins that one node passes on. Without a limit, merging a long chain would take quadratic time."""


class Lineage(NamedTuple):
    """How many replacements in a row led to a node, and the last few rules among them."""

    generation: int = 0
    rules: tuple[str, ...] = ()


class Driver:
    """One run of the rules. It stops firing after `limit` replacements, which lets a fault be bisected."""

    def __init__(
        self, stages: Sequence[Iterable[Rule]], explanation: Explanation | None = None, limit: float = math.inf
    ) -> None:
        self.stages = [list(stage) for stage in stages]
        for item in (item for stage in self.stages for item in stage):
            if not isinstance(item, Rule):
                raise RuleError(f"{item!r} is not a rule; make one with the decorator `rule`")
        self.explanation, self.limit = explanation, limit
        self.fired: list[tuple[Rule, str]] = []
        self._lineages: dict[Node, Lineage] = {}
        self._misses: dict[Node | None, dict[Rule, tuple[Hashable, NearMiss]]] = {}
        """By the node at which the rule was tried. Each comes with a key for the place that it blames."""
        self._stage: set[Rule] = set()

    def run(self, graph: Graph) -> Graph:
        with originating_from(()):
            result = self._rewrite(graph)
        if self.explanation is not None:
            # A rule is tried in several stages and from several nodes. Its last word on each place counts.
            latest = {(rule, place): miss for at in self._misses.values() for rule, (place, miss) in at.items()}
            self.explanation.near_misses += latest.values()
        return result

    def _rewrite(self, graph: Graph) -> Graph:
        workspace = Workspace(graph, self._rewrite)
        for stage in self.stages:
            self._stage = set(stage)
            self._sweep(workspace, [rule for rule in stage if rule.query is not whole_graph])
            for rule in stage:
                if rule.query is whole_graph and len(self.fired) < self.limit:
                    self._apply_to_graph(rule, workspace)
        return workspace.finish()

    def _sweep(self, workspace: Workspace, rules: list[Rule]) -> None:
        @cache
        def rules_for(op: Op) -> list[Rule]:
            return [rule for rule in rules if rule.query.suits(op)]

        # The later steps of a chain that was declined would each find the rest of that chain again.
        exhausted: set[tuple[Rule, Value]] = set()
        for node in workspace.sweep() if rules else ():
            if len(self.fired) >= self.limit:
                return
            for rule in rules_for(node.op):
                try:
                    if self._attempt(rule, node, workspace, exhausted):
                        break
                except Exception as problem:
                    raise _blamed(rule, node.label, problem) from problem

    def _apply_to_graph(self, rule: Rule, workspace: Workspace) -> None:
        match = Match(workspace, {"graph": workspace.finish()}, (), ())
        try:
            changes = workspace.still_needed(rule.propose(match))
            if changes:
                self._fire(rule, next(old.node for old in changes if old.node), match, changes, workspace)
        except Declined as declined:
            self._misses.setdefault(None, {})[rule] = None, NearMiss(rule.name, "the graph", (), declined.reason)
        except Exception as problem:
            raise _blamed(rule, "the graph", problem) from problem

    def _attempt(self, rule: Rule, node: Node, workspace: Workspace, exhausted: set[tuple[Rule, Value]]) -> bool:
        if exhausted and (rule, node.outputs[0]) in exhausted:
            return False
        miss, matched = None, False
        for match in rule.query.matches(node, workspace):
            matched = True
            try:
                changes = workspace.still_needed(rule.propose(match))
            except Declined as declined:
                changes, miss = {}, miss or (declined.node or node, declined.reason)
            if changes:
                self._fire(rule, node, match, changes, workspace)
                return True
            if match.steps:
                exhausted.update((rule, step.output) for step in match.steps)
        if self.explanation is not None:
            if not matched and rule.reports_mismatches:
                miss = rule.query.near_miss(node, workspace)
            self._note_miss(rule, node, miss)
        return False

    def _note_miss(self, rule: Rule, node: Node, miss: tuple[Node, str] | None) -> None:
        if miss:
            blamed, reason = miss
            record = NearMiss(rule.name, blamed.label, blamed.origins, reason)
            self._misses.setdefault(node, {})[rule] = blamed.origins or blamed, record
        elif node in self._misses:
            self._misses[node].pop(rule, None)

    def _fire(self, rule: Rule, node: Node, match: Match, changes: dict[Value, Value], workspace: Workspace) -> None:
        generation, rules = max(self._lineages.get(inner, Lineage()) for inner in (node, *match.nodes))
        if generation > SPARE_GENERATIONS + len(workspace.original.nodes):
            names = " and ".join(map(repr, dict.fromkeys(rules)))
            raise RuleError(f"rewriting never ends: the results of {names} are rewritten again and again")
        involved = dict.fromkeys([*reversed(match.nodes), *(old.node for old in changes if old.node)])
        origins = node.origins
        if len(involved) > 1:
            origins = tuple(dict.fromkeys(name for inner in involved for name in inner.origins[-MOST_INHERITED:]))
        added = workspace.replace(changes, origins)
        self._lineages.update(dict.fromkeys(added, Lineage(generation + 1, (*rules[-7:], rule.name))))
        self.fired.append((rule, node.label))
        if self.explanation is not None:
            # The rules of this stage will be tried again on what has replaced these nodes.
            for inner in involved.keys() & self._misses.keys():
                for other in self._stage.intersection(self._misses[inner]):
                    self._note_miss(other, inner, None)
            matched, built = (tuple(inner.op.name for inner in nodes) for nodes in (involved, added))
            self.explanation.firings.append(Firing(rule.name, node.label, origins, matched, built))


def _blamed(rule: Rule, place: str, problem: Exception) -> RuleError:
    cause = problem if isinstance(problem, Error) else f"{type(problem).__name__}: {problem}"
    return RuleError(f"the rule {rule.name!r} failed at {place}: {cause}")


def rewrite(graph: Graph, *stages: Iterable[Rule], explanation: Explanation | None = None) -> Graph:
    """The graph after each stage's rules in turn have fired until none can. The argument is not changed.

    Nodes are visited from the inputs on, subgraphs too, and at each node the first rule that applies wins.
    """
    return Driver(stages, explanation).run(graph)
