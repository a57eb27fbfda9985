"""Queries, which are what a rule looks for, and the matches that they find."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusewright.ir import Graph, Node, Op, Value, subgraphs
from fusewright.rewrite.calls import Call
from fusewright.rewrite.equivalence import equivalent_ops
from fusewright.rewrite.parameters import CallByName
from fusewright.rewrite.patterns import Pattern, Variable
from fusewright.rewrite.search import RuleError, Search, Uses, Ways, source_name
from fusewright.rewrite.workspace import Workspace

SMALL_FAN_OUT = 16
NO_USERS = Graph([], [])


@dataclass
class Match:
    """One place where a pattern fits. `match["x"]` is what the pattern's parameter `x` found."""

    graph: Uses = field(repr=False)
    bindings: dict[str, Any]
    outputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    """The nodes of the pattern's ops, each before those that feed it."""
    kept: frozenset[Node] = field(default=frozenset(), repr=False)
    steps: tuple[Match, ...] = field(default=(), repr=False)
    """For a repeated pattern, the match of each step."""

    def __getitem__(self, name: str) -> Any:
        return self.bindings[name]

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def users(self, value: Value) -> list[Node]:
        """The nodes that read `value`."""
        return list(dict.fromkeys(self.graph.users.get(value, ())))

    def is_output(self, value: Value) -> bool:
        """Whether the graph needs `value` even if no node reads it."""
        return value in self.graph.roots

    def only_user(self, value: Value) -> Node | None:
        """The one node that needs `value`, if nothing else does."""
        users = self.graph.users.get(value, ())
        return next(iter(users)) if len(users) == 1 and not self.is_output(value) else None

    def twin(self, node: Node) -> Node:
        """While rewriting: the first node that was asked about with the same op, inputs and attributes."""
        assert isinstance(self.graph, Workspace)
        return self.graph.twin(node)

    def leak(self, replaced: Sequence[Value]) -> tuple[Node, str] | None:
        """A matched node that is still needed once `replaced` are gone, and why."""
        inside, gone = set(self.nodes), set(replaced)
        for node in self.nodes:
            for value in () if node in self.kept else node.outputs:
                if value in gone:
                    continue
                if self.is_output(value):
                    return node, "its result is an output of the graph, so it would be computed twice"
                for user in self.graph.users.get(value, ()):
                    if user not in inside:
                        return node, f"its result is also used by {source_name(user)}, so it would be computed twice"
        return None


class Query:
    """Finds matches whose first output comes from a given node."""

    names: Sequence[str] = ()
    """The keys of each match's bindings."""

    def suits(self, op: Op) -> bool:
        """Whether a match can start at a node of this op."""
        raise NotImplementedError

    def matches(self, node: Node, graph: Uses) -> Iterator[Match]:
        raise NotImplementedError

    def at(self, value: Value, graph: Uses = NO_USERS) -> Iterator[Match]:
        """The matches whose first output is `value`. Only a pattern with several outputs needs the `graph`."""
        return (match for match in (self.matches(value.node, graph) if value.node else ()) if match.output is value)

    def near_miss(self, node: Node, graph: Uses) -> tuple[Node, str] | None:
        """The single fault, and its place, that keeps `node` from matching."""
        return None


class WholeGraph(Query):
    """Binds `graph`, for a rule that finds its own places and returns a dict of changes."""

    names = ("graph",)

    def suits(self, op: Op) -> bool:
        return False

    def matches(self, node: Node, graph: Uses) -> Iterator[Match]:
        return iter(())


whole_graph = WholeGraph()


class NodeQuery(Query):
    names = ("node",)

    def __init__(self, test: Callable[[Op], bool]) -> None:
        self.test = test

    def suits(self, op: Op) -> bool:
        return self.test(op)

    def matches(self, node: Node, graph: Uses) -> Iterator[Match]:
        if self.test(node.op):
            yield Match(graph, {"node": node}, node.outputs, (node,))


def each_node(*ops: Op, where: Callable[[Op], bool] = lambda op: True) -> Query:
    """Matches every node of these ops (or of any) whose op passes `where`, and binds it as `node`."""
    return NodeQuery(lambda op: (not ops or op in ops) and where(op))


class PatternQuery(Query):
    """The pattern that a function returns when it is called on a variable for each parameter."""

    def __init__(self, function: Callable[..., object]) -> None:
        call = CallByName(function)
        self.variables = {name: Variable(name, default is None) for name, _, default in call.parameters}
        self.names = list(self.variables)
        try:
            result = call(self.variables)
        except (TypeError, AttributeError) as problem:
            raise RuleError(f"a pattern can only apply ops to its parameters: {problem}") from problem
        results = result if isinstance(result, (tuple, list)) else [result]
        self.outputs = [item for item in results if isinstance(item, Pattern) and item.root_ops()]
        if not results or len(self.outputs) < len(results):
            raise RuleError("a pattern must return the result of an op on its parameters, or a tuple of such results")
        self.ops = self.outputs[0].root_ops() or set()

    def suits(self, op: Op) -> bool:
        return not self.ops.isdisjoint(equivalent_ops(op))

    def matches(self, node: Node, graph: Uses) -> Iterator[Match]:
        search = Search(graph)
        for value in node.outputs:
            for _ in self.outputs[0].match(value, search, None):
                for outputs in self._complete(search, (value,)):
                    yield self._snapshot(search, outputs)

    def matches_given(self, bindings: Mapping[str, object], graph: Uses) -> Iterator[Match]:
        """The matches in which these variables have these values."""
        search = Search(graph)
        search.bound.update({self.variables[name]: found for name, found in bindings.items()})
        return (self._snapshot(search, outputs) for outputs in self._complete(search, ()))

    def near_miss(self, node: Node, graph: Uses) -> tuple[Node, str] | None:
        search = Search(graph, lenient=True)
        best, rank = None, (False, 0)
        for value in node.outputs:
            for _ in self.outputs[0].match(value, search, None):
                for _ in self._complete(search, (value,)):
                    if search.fault is None:
                        return None
                    # With an op missing, most of the pattern must be there, or every node would be a near miss.
                    close = not search.wrong_op or len(search.nodes) >= max(2, 2 / 3 * _op_count(self.outputs))
                    if close and (closeness := (not search.wrong_op, len(search.nodes))) > rank:
                        best, rank = (search.fault[0] or node, search.fault[1]), closeness
        return best

    def _complete(self, search: Search, found: tuple[Value, ...]) -> Iterator[tuple[Value, ...]]:
        """Find the remaining outputs among the users of what has been matched."""
        if len(found) == len(self.outputs):
            yield found
            return
        pattern = self.outputs[len(found)]
        # Weights that every step of a long chain reads are a slow place to start from.
        candidates = pattern.candidates(search, SMALL_FAN_OUT)
        if candidates is None:
            candidates = pattern.candidates(search, math.inf)
        if candidates is None and search.fault is None:
            raise RuleError(f"output {len(found)} of the pattern shares no value with those before it")
        for value in candidates or ():
            ways: Ways = iter(()) if value in found else pattern.match(value, search, None)
            for _ in ways:
                yield from self._complete(search, (*found, value))

    def _snapshot(self, search: Search, outputs: tuple[Value, ...]) -> Match:
        bindings = {name: search.bound.get(variable) for name, variable in self.variables.items()}
        return Match(search.graph, bindings, outputs, tuple(dict.fromkeys(search.nodes)), frozenset(search.kept))


def _op_count(outputs: Sequence[Pattern]) -> int:
    """The number of ops in the pattern, taking the first of any alternatives."""
    seen, pending = set(), list(outputs)
    while pending:
        if (pattern := pending.pop()) not in seen:
            seen.add(pattern)
            pending += pattern.parts if isinstance(pattern, Call) else pattern.parts[:1]
    return sum(isinstance(pattern, Call) for pattern in seen)


def as_query(pattern: object) -> Query:
    """Prepare a pattern once, to match it in many places."""
    if isinstance(pattern, Query):
        return pattern
    if not callable(pattern):
        raise RuleError(f"a pattern is a function or an op, not {pattern!r}")
    return each_node(pattern) if isinstance(pattern, Op) else PatternQuery(pattern)


def find(graph: Graph, pattern: object) -> list[Match]:
    """Every match of `pattern` (a function, an op or a rule) in the graph and its subgraphs. Matches may overlap."""
    query = as_query(getattr(pattern, "query", pattern))
    found: dict[Hashable, Match] = {}
    graphs = [graph]
    for current in graphs:
        later_steps: set[Value] = set()
        for node in current.nodes:
            graphs += subgraphs(node).values()
            for match in () if node.output in later_steps else query.matches(node, current):
                found.setdefault((frozenset(match.outputs), frozenset(match.nodes)), match)
                later_steps.update(step.output for step in match.steps)
    return list(found.values())
