"""A rule: something to look for, and a function that builds what takes its place."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fusewright.errors import GraphError
from fusewright.ir import Node, Requirement, TensorType, Value
from fusewright.rewrite.matching import Match, as_query
from fusewright.rewrite.parameters import CallByName
from fusewright.rewrite.search import RuleError


class Declined(Exception):
    """A match that must be left as it is."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        self.reason, self.node = reason, node


def need(condition: object, reason: str) -> None:
    """In a replacement: leave this match alone unless `condition` holds. Explanations give the `reason`."""
    if not condition:
        raise Declined(reason)


class Rule:
    """Make one with `rule`."""

    def __init__(self, pattern: object, replacement: Callable[..., object], name: str, shared: bool = False) -> None:
        self.name, self.replacement, self.shared = name, replacement, shared
        self.description = " ".join((inspect.getdoc(replacement) or "").split("\n\n")[0].split())
        self.reports_mismatches = True
        """Whether explanations list the places where the pattern nearly fits, or only the matches that it declines."""
        self._call = CallByName(replacement)
        try:
            self.query = as_query(pattern)
        except RuleError as problem:
            raise RuleError(f"the rule {name!r}: {problem}") from problem
        for parameter, _, default in self._call.parameters:
            if parameter not in (*self.query.names, "match") and default is inspect.Parameter.empty:
                raise RuleError(f"the rule {name!r} takes {parameter!r}, which its pattern does not bind")

    def propose(self, match: Match) -> dict[Value, Value]:
        """What should stand for each value that this match replaces, if anything. Raises `Declined` with a reason."""
        if not match.steps:
            self._check_users(match, match.outputs)
        try:
            result = self._call({"match": match, **match.bindings})
        except GraphError as problem:
            # Nodes whose conditions no sizes can meet must fail when they run, which in a branch may be never.
            need(not any(node.requirements for node in match.nodes), f"the replacement is ill-typed: {problem}")
            raise
        if result is None:
            need(len(match.nodes) < 2 or not self.reports_mismatches, "the rule declined; `need` would let it say why")
            return {}
        changes = {old: _checked(old, new) for old, new in _paired(match, result) if new is not old}
        if match.steps:
            self._check_users(match, list(changes))
        return changes

    def _check_users(self, match: Match, replaced: Sequence[Value]) -> None:
        if not self.shared and len(match.nodes) > 1 and (leak := match.leak(replaced)):
            raise Declined(leak[1], leak[0])

    def __repr__(self) -> str:
        return f"<Rule {self.name}>"


def _paired(match: Match, result: object) -> list[tuple[Value, object]]:
    if isinstance(result, Mapping):
        return list(result.items())
    if match.steps and isinstance(result, list):
        if len(result) != len(match.steps):
            raise RuleError(f"it gives results for {len(result)} steps, but there are {len(match.steps)}")
        return [pair for step, part in zip(match.steps, result, strict=True) for pair in _paired(step, part)]
    results = list(result) if isinstance(result, (tuple, list)) else [result]
    if len(results) != len(match.outputs):
        raise RuleError(f"it gives {len(results)} results for a pattern with {len(match.outputs)}")
    return [(old, new) for old, new in zip(match.outputs, results, strict=True) if new is not None]


def _checked(old: Value, new: object) -> Value:
    if isinstance(new, (np.ndarray, np.generic, int, float)):
        new = Value.operators["as_value"](new, old.dtype if type(new) in (int, float) else None)
    if not isinstance(new, Value):
        raise RuleError(f"it must give values or arrays, not {new!r}")
    if new.type == old.type:
        return new
    tensors = isinstance(old.type, TensorType) and isinstance(new.type, TensorType)
    if tensors and (old.dtype, old.rank) == (new.dtype, new.rank):
        verdicts = [Requirement(a, "equal", b, "").verdict() for a, b in zip(old.shape, new.shape, strict=True)]
        if False not in verdicts:
            raise Declined(
                "the open sizes of its result may differ from the original's; fixing the inputs' shapes may help"
            )
    raise RuleError(f"it changes the type {old.type} to {new.type}")


def rule(pattern: object, *, name: str | None = None, shared: bool = False) -> Callable[[Callable[..., object]], Rule]:
    """Decorates a function that builds the replacement for `pattern`.

        @rule(lambda x: x * ops.sigmoid(x))
        def silu(x):
            return ops.silu(x)

    `pattern` is a function that applies ops to its parameters, a `repeated` one, or an op (which binds `node`).
    The replacement takes any of those parameters by name, and `match` for the `Match`. It returns a value for
    each output of the pattern, a dict from old values to new ones, or None to leave the match alone.
    A match whose inner values are needed elsewhere is declined; with `shared` they stay for those users.
    """
    return lambda replacement: Rule(pattern, replacement, name or replacement.__name__, shared)
