"""A private copy of a graph that is edited in place, so that a replacement costs only what it touches."""

from __future__ import annotations

import graphlib
import heapq
import itertools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

from fusewright.ir import Graph, Node, Symbol, Value, subgraphs, topological_order
from fusewright.ir.attributes import attribute_key
from fusewright.rewrite.search import RuleError

Position = tuple[int, ...]
"""Sorts a node after its inputs. A replacement extends the position of what it replaces, so nothing else moves."""

LAST = sys.maxsize
"""`(first, LAST, a new count)` sorts after every other position that starts with `first`."""

REVISIT_DEPTH = 8
"""How far past a change nodes that were already visited are visited again."""


class Workspace:
    """Only its own copies of nodes are ever changed, and only to inputs of the same types."""

    def __init__(self, graph: Graph, rewrite_body: Callable[[Graph], Graph]) -> None:
        self.original = graph
        self.users: dict[Value, dict[Node, None]] = {value: {} for value in graph.inputs}
        self.positions: dict[Node, Position] = {}
        self._counter = itertools.count()
        self._queue: list[tuple[Position, int, Node]] = []
        self._queued: set[Node] = set()
        self._by_content: dict[Hashable, Node] = {}
        self._successors: dict[Value, Value] = {}
        copies: dict[Value, Value] = {}
        for node in graph.nodes:
            bodies = {name: rewrite_body(body) for name, body in subgraphs(node).items()}
            self._add(node, copies, (), node.origins, bodies)
        for value, copy in copies.items():
            copy.name = value.name
        self._outputs = {name: copies.get(value, value) for name, value in graph.outputs.items()}
        self._sizes = {symbol: source and copies.get(source, source) for symbol, source in graph.sizes.items()}
        self.roots: set[Value] = {*self._outputs.values(), *filter(None, self._sizes.values())}

    def finish(self) -> Graph:
        return self.original.replace(
            outputs={name: self._current(value) for name, value in self._outputs.items()},
            sizes={symbol: source and self._current(source) for symbol, source in self._sizes.items()},
        )

    def sweep(self) -> Iterator[Node]:
        """Every node, inputs first, then again wherever a replacement may have made a new match possible."""
        self._queued = set(self.positions)
        self._queue = sorted((position, next(self._counter), node) for node, position in self.positions.items())
        while self._queue:
            node = heapq.heappop(self._queue)[2]
            self._queued.discard(node)
            if node in self.positions:
                yield node

    def twin(self, node: Node) -> Node:
        """The first node that was asked about with this op, these inputs and these attributes."""
        key = (node.op, node.inputs, attribute_key(tuple(node.attributes.values())))
        known = self._by_content.get(key)
        if known is None or known not in self.positions or known.inputs != node.inputs:
            known = self._by_content[key] = node
        return known

    def still_needed(self, changes: Mapping[Value, Value]) -> dict[Value, Value]:
        """`changes` without those to results that nothing reads."""
        return {old: new for old, new in changes.items() if old not in self.users or self.is_needed(old)}

    def is_needed(self, value: Value) -> bool:
        return bool(self.users[value]) or value in self.roots

    def replace(self, changes: Mapping[Value, Value], origins: tuple[str, ...]) -> list[Node]:
        """Put each new value in the place of the old, drop what is then unused, and return the added nodes."""
        replaced = [old.node for old in changes if old.node is not None]
        if len(replaced) < len(changes) or not all(node in self.positions for node in replaced):
            raise RuleError("it can only replace results of the graph's nodes")
        start = min(self.positions[node] for node in replaced)
        fresh = topological_order(changes.values(), self.users.__contains__, self._source_of)
        for value in (*changes.values(), *(value for node in fresh for value in node.operands)):
            if value.node is None and value not in self.users:
                raise RuleError(f"it uses {value}, which is not in the graph")
        self._refuse_cycles(changes, start)
        copies: dict[Value, Value] = {}
        own = _own_origins(changes, fresh)
        added = [self._add(node, copies, start, node.origins or own.get(node, origins), {}) for node in fresh]
        for symbol in (symbol for node in added for symbol in node.symbols):
            if symbol not in self._sizes and isinstance(symbol.source, Value):
                source = self._sizes[symbol] = copies.get(symbol.source, symbol.source)
                self.roots.add(source)
        results = []
        for old, new in changes.items():
            while new in changes:
                new = changes[new]
            if new in copies:
                new = copies[new]
                new.name = new.name or old.name
            results.append((new, self._redirect(old, new)))
        released = self._drop_unused([*replaced, *added])
        for new, users in results:
            if new.node in self.positions:
                self._move_after(self.positions[new.node], [user for user in users if user in self.positions])
        self._revisit([*added, *(user for _, users in results for user in users)])
        gained = {*changes.values(), *(value for node in added for value in node.inputs)}
        for value in released:
            if value not in gained and len(self.users.get(value, ())) <= 2 and value.node and value.node.inputs:
                self._revisit(self.users.get(value, ()))
        return added

    def _add(
        self,
        node: Node,
        copies: dict[Value, Value],
        start: Position,
        origins: tuple[str, ...],
        bodies: dict[str, Graph],
    ) -> Node:
        inputs = tuple([copies.get(value, value) for value in node.inputs])
        attributes = {**node.attributes, **bodies} if bodies else node.attributes
        copy = Node(node.op, inputs, attributes, [value.type for value in node.outputs], node.requirements, origins)
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            copies[old], self.users[new] = new, {}
        position = (*start, next(self._counter)) if inputs else (-1, next(self._counter))
        for value in inputs:
            if value is not None:
                self.users[value][copy] = None
                if value.node is not None and self.positions[value.node] > position:
                    position = (self.positions[value.node][0], LAST, position[-1])
        self.positions[copy] = position
        return copy

    def _current(self, value: Value) -> Value:
        while value in self._successors:
            value = self._successors[value]
        return value

    def _source_of(self, symbol: Symbol) -> Value | None:
        source = self._sizes.get(symbol, symbol.source)
        return source and self._current(source)

    def _refuse_cycles(self, changes: Mapping[Value, Value], start: Position) -> None:
        """A new value may be built on one that is also replaced, unless that leads back to itself."""
        needs: dict[Value, list[Value]] = {}
        pending = list(changes.values())
        while pending:
            value = pending.pop()
            if value not in needs and value.node and self.positions.get(value.node, start) >= start:
                needs[value] = [changes[value]] if value in changes else value.node.operands
                pending += needs[value]
        if not needs.keys().isdisjoint(changes):
            try:
                graphlib.TopologicalSorter(needs).prepare()
            except graphlib.CycleError:
                raise RuleError("it makes a cycle: a replacement depends on the value that it replaces") from None

    def _redirect(self, old: Value, new: Value) -> Iterable[Node]:
        users, self.users[old] = self.users[old], {}
        for user in users:
            user.inputs = tuple([new if value is old else value for value in user.inputs])
        self.users[new].update(users)
        if old in self.roots:
            self.roots.remove(old)
            self.roots.add(new)
            self._successors[old] = new
        return users

    def _move_after(self, position: Position, nodes: Iterable[Node]) -> None:
        """Restore the order once `nodes` read a value that is made at `position`."""
        pending = [node for node in nodes if self.positions[node] < position]
        early = set()
        while pending:
            if (node := pending.pop()) not in early and self.positions[node][0] <= position[0]:
                early.add(node)
                pending += self._readers(node)
        for node in sorted(early, key=self.positions.__getitem__):
            self.positions[node] = (position[0], LAST, next(self._counter))

    def _readers(self, node: Node) -> list[Node]:
        return [user for value in node.outputs for user in self.users[value]]

    def _drop_unused(self, pending: list[Node]) -> list[Value]:
        """Returns the values that lost a user."""
        released = []
        while pending:
            node = pending.pop()
            if node in self.positions and not any(map(self.is_needed, node.outputs)):
                del self.positions[node]
                for value in node.outputs:
                    del self.users[value]
                for value in dict.fromkeys(node.operands):
                    del self.users[value][node]
                    released.append(value)
                    if value.node is not None:
                        pending.append(value.node)
        return released

    def _revisit(self, nodes: Iterable[Node]) -> None:
        for _ in range(REVISIT_DEPTH):
            visited = [node for node in dict.fromkeys(nodes) if node in self.positions and node not in self._queued]
            if not visited:
                return
            for node in visited:
                self._queued.add(node)
                heapq.heappush(self._queue, (self.positions[node], next(self._counter), node))
            nodes = [user for node in visited for user in self._readers(node)]


def _own_origins(changes: Mapping[Value, Value], fresh: list[Node]) -> dict[Node, tuple[str, ...]]:
    """Where several values are replaced, a new node that serves only one of them inherits only its origins."""
    if len(changes) == 1:
        return {}
    served: dict[Node | None, Node | None] = {}

    def serve(value: Value, replaced: Node | None) -> None:
        served[value.node] = replaced if served.get(value.node, replaced) is replaced else None

    for old, new in changes.items():
        serve(new, old.node)
    for node in reversed(fresh):
        for value in node.operands:
            serve(value, served.get(node))
    own = {node: replaced.origins for node in fresh if (replaced := served.get(node))}
    return own if len(own) < len(fresh) else {}
