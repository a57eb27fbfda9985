"""Following the declarations of `Op.stands_for`, through any chain of them."""

from __future__ import annotations

from fusewright.ir import Node, Op, Value
from fusewright.rewrite.search import RuleError


def equivalent_ops(op: Op) -> list[Op]:
    """`op`, and every op that it may stand for."""
    reached = [op]
    for current in reached:
        reached += [other for other in current.converters if other not in reached]
    return reached


def seen_as(node: Node, op: Op) -> Node | None:
    """A node of `op` that computes what `node` does, if the declarations lead to one. It is in no graph."""
    if node.op is op:
        return node
    if not node.op.converters or op not in equivalent_ops(node.op):
        return None
    views = [node]
    for view in views:
        for other, convert in view.op.converters.items():
            if any(known.op is other for known in views):
                continue
            result = convert(*view.inputs, **view.attributes)
            if result is None:
                continue
            converted = (result if isinstance(result, Value) else result[0]).node
            if converted is None or converted.op is not other:
                raise RuleError(f"the converter from {view.op.name} to {other.name} must give a result of {other.name}")
            if other is op:
                return converted
            views.append(converted)
    return None
