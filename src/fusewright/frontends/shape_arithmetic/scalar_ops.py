"""The scalar ops, as they act on symbolic sizes. A boolean is the size 1 or 0, and None stands for no answer."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from fusewright import ops
from fusewright.ir import Dimension, Node, Op, Polynomial
from fusewright.ir.dimensions import at_most, maximum, minimum, product

SizeFunction = Callable[..., Dimension | None]
SIZE_DTYPES = (np.dtype(np.int64), np.dtype(np.int32), np.dtype(np.bool_))


def is_less(a: Dimension, b: Dimension) -> Dimension:
    return 1 if at_most(a + 1, b) else 0 if at_most(b, a) else minimum(maximum(b - a, 0), 1)


def is_equal(a: Dimension, b: Dimension) -> Dimension:
    return 1 - is_less(a, b) - is_less(b, a)


def _divide(a: Dimension, b: Dimension) -> Dimension | None:
    if not isinstance(b, int):
        quotient = a // b
        return quotient if quotient * b == a else None
    if b <= 0:
        return None
    return a // b if at_most(0, a) else maximum(a, 0) // b - maximum(-a, 0) // b


def _remainder(a: Dimension, b: Dimension) -> Dimension | None:
    quotient = _divide(a, b)
    return None if quotient is None else a - quotient * b


ARITHMETIC: dict[Op, SizeFunction] = {
    ops.add: operator.add,
    ops.subtract: operator.sub,
    ops.multiply: operator.mul,
    ops.divide: _divide,
    ops.remainder: _remainder,
    ops.modulo: lambda a, b: a % b if at_most(1, b) else None,
    ops.negative: operator.neg,
    ops.absolute: lambda a: maximum(a, -a),
    ops.minimum: minimum,
    ops.maximum: maximum,
    ops.equal: is_equal,
    ops.less: is_less,
    ops.less_equal: lambda a, b: 1 - is_less(b, a),
    ops.where: lambda flag, a, b: b + flag * (a - b),
}
LOGIC: dict[Op, SizeFunction] = {
    ops.bitwise_not: lambda a: 1 - a,
    ops.bitwise_and: minimum,
    ops.bitwise_or: maximum,
}
REDUCTIONS: dict[Op, SizeFunction] = {
    ops.reduce_sum: lambda *sizes: sum(sizes),
    ops.reduce_product: lambda *sizes: product(sizes),
}


def on_sizes(node: Node) -> SizeFunction | None:
    """What an elementwise node does to sizes."""
    if any(value.dtype not in SIZE_DTYPES for value in (*node.operands, node.output)):
        return None
    gives_flags = node.output.dtype == np.bool_
    if node.op is ops.cast:
        # A symbolic size is taken to fit an int32, since whoever narrowed it relied on that.
        return lambda size: 1 - is_equal(size, 0) if gives_flags else size
    return ARITHMETIC.get(node.op) or (LOGIC.get(node.op) if gives_flags else None)


def is_simple(size: Dimension) -> bool:
    """Whether a size has few terms, and is so far from overflow that int64 arithmetic agrees with Python."""
    if not isinstance(size, Polynomial):
        return abs(size) < 2**31
    return len(size.terms) <= 32 and all(len(term) <= 8 and abs(factor) < 2**32 for term, factor in size.terms.items())
