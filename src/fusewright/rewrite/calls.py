"""The pattern for one op's result: its inputs in any order that the op allows, and its attributes."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import numpy as np

from fusewright.errors import GraphError
from fusewright.ir import Node, Op, Value
from fusewright.ir.op import frozen
from fusewright.rewrite.equivalence import seen_as
from fusewright.rewrite.patterns import OTHER_ATTRIBUTES, Literal, Pattern, Spread, Variable, as_pattern, match_all
from fusewright.rewrite.search import RuleError, Search, Ways, describe


class Call(Pattern):
    """The first result of an op. `call[1]` is the second."""

    __iter__ = None

    def __init__(self, op: Op, inputs: Sequence[object], attributes: dict[str, object]) -> None:
        self.op, self.index, self.first = op, 0, self
        spread = [item for item in inputs if isinstance(item, Spread)]
        self.further_inputs = spread[0].variable if spread else None
        listed = inputs[: inputs.index(spread[0])] if spread else inputs
        self.inputs = [None if item is None else as_pattern(item) for item in listed]
        self.parts = [item for item in self.inputs if item is not None]
        others = attributes.pop(OTHER_ATTRIBUTES, None)
        self.other_attributes = others if isinstance(others, Pattern) else None
        self.open = {name: item for name, item in attributes.items() if isinstance(item, Pattern)}
        unmentioned = op.defaults if self.other_attributes is None else {}
        self.fixed = {name: frozen(item) for name, item in (unmentioned | attributes).items() if name not in self.open}
        for name, item in (self.open | self.fixed).items():
            if name not in op.defaults:
                raise RuleError(f"{op.name} has no attribute {name!r}")
            if item is inspect.Parameter.empty:
                raise RuleError(f"a pattern for {op.name} must mention {name!r}; {name}=ANY accepts any")

    def __getitem__(self, index: int) -> Call:
        other = object.__new__(Call)
        vars(other).update(vars(self), index=index)
        return other

    def root_ops(self) -> set[Op]:
        return {self.op}

    def match(self, found: object, search: Search, user: Node | None) -> Ways:
        node = found.node if isinstance(found, Value) and found.index == self.index else None
        if self.first in search.bound:
            if search.bound[self.first] is node:
                yield
            return
        seen = node if node is None or node.op is self.op else seen_as(node, self.op)
        if node is None or seen is None:
            if search.lenient:
                yield from self._forgive_other_op(found, search, user)
            return
        search.bound[self.first] = node
        search.nodes.append(node)
        for _ in self._match_attributes(seen, search, node) if seen.attributes or self.other_attributes else [None]:
            yield from self._match_inputs(seen.inputs, search, node)
            for order in self.op.operand_orders:
                if len(order) == len(seen.inputs):
                    reordered = tuple(seen.inputs[position] for position in order)
                    if reordered != seen.inputs:
                        yield from self._match_inputs(reordered, search, node)
        search.nodes.pop()
        del search.bound[self.first]

    def _forgive_other_op(self, found: object, search: Search, user: Node | None) -> Ways:
        node = found.node if isinstance(found, Value) and user else None
        for operand in node.operands if node else ():
            if operand.op is self.op:
                for _ in search.forgive(lambda: f"it stands between {self.op.name} and the next op of the rule", node):
                    yield from self.match(operand, search, user)
        yield from search.forgive(
            lambda: f"it reads {describe(found)} where the rule needs a result of {self.op.name}", user, wrong_op=True
        )

    def _match_attributes(self, seen: Node, search: Search, node: Node) -> Ways:
        actual, wanted = seen.attributes, self.fixed
        if wanted and self.op.normaliser:
            try:
                wanted = wanted | self.op.normaliser(*seen.inputs, **{**actual, **wanted})
            except GraphError:
                return
        pairs = [(pattern, actual[name]) for name, pattern in self.open.items()]
        if self.other_attributes is not None:
            others = {name: item for name, item in actual.items() if name not in self.open and name not in self.fixed}
            pairs.append((self.other_attributes, others))
        wrong = [name for name in self.fixed if not _same_attribute(wanted[name], actual[name])]

        def reason() -> str:
            return " and ".join(f"{name} is {actual[name]!r}, not {wanted[name]!r}" for name in wrong)

        for _ in search.forgive(reason, node) if wrong else [None]:
            yield from match_all(pairs, search, node)

    def _match_inputs(self, inputs: tuple[Value | None, ...], search: Search, node: Node) -> Ways:
        count = len(self.inputs)
        if len(inputs) < count or (len(inputs) > count and self.further_inputs is None):
            return iter(())
        pairs: list[tuple[Pattern, object]] = []
        fault = ""
        for pattern, value in zip(self.inputs, inputs, strict=False):
            if pattern is None:
                fault = (
                    fault
                    if value is None
                    else f"it also reads {describe(value)}, and the rule is for nodes without that operand"
                )
            elif value is None and not _may_be_absent(pattern):
                fault = "it lacks an optional operand that the rule needs"
            elif value and type(pattern) is Literal and self.op.elementwise and _adds_axes(value, inputs):
                fault = f"the constant {value.type} adds axes to the result"
            else:
                pairs.append((pattern, value))
        if self.further_inputs is not None:
            pairs.append((self.further_inputs, inputs[count:]))
        if fault:
            return (way for _ in search.forgive(lambda: fault, node) for way in match_all(pairs, search, node))
        return match_all(pairs, search, node)

    def candidates(self, search: Search, fan_out: float) -> list[Value] | None:
        if self.first in search.bound:
            return list(search.bound[self.first].outputs[self.index :][:1])
        for part in self.parts:
            operands = part.candidates(search, fan_out)
            if operands is None:
                continue
            groups = [search.graph.users.get(value, ()) for value in operands]
            if all(len(group) <= fan_out for group in groups):
                users = dict.fromkeys(user for group in groups for user in group if seen_as(user, self.op))
                return [user.outputs[self.index] for user in users if self.index < len(user.outputs)]
        return None


Pattern.call = Call


def _may_be_absent(pattern: Pattern) -> bool:
    if isinstance(pattern, Variable):
        return pattern.may_be_absent
    return not isinstance(pattern, Call) and any(map(_may_be_absent, pattern.parts))


def _adds_axes(operand: Value, inputs: Sequence[Value | None]) -> bool:
    return operand.rank > 0 and all(other.rank < operand.rank for other in inputs if other and other is not operand)


def _same_attribute(wanted: object, actual: object) -> bool:
    if isinstance(wanted, np.ndarray) or isinstance(actual, np.ndarray):
        return np.array_equal(np.asarray(wanted), np.asarray(actual))
    # Model files hold float attributes in single precision.
    return wanted == actual or (isinstance(wanted, float) and float(np.float32(wanted)) == actual)
