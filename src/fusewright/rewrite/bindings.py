"""Types for a replacement's parameters, which tell a type checker what the pattern has already made sure of."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fusewright.ir import Array, Node, Op, Value

Attributes = Mapping[str, Any]
"""What `**name` binds. Only the op knows the type of each."""


class Constant(Value):
    """What `constant(...)` binds."""

    constant: Array


class Result(Value):
    """What `op(...).named(...)` binds."""

    node: Node
    op: Op
