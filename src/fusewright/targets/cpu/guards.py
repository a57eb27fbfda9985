"""Generated tests of sizes, which keep every kernel inside its buffers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from fusewright.codegen.language import Expression, all_of, apply, at_least, builder, lift
from fusewright.ir import Dimension, Polynomial, Requirement, Symbol, TensorType
from fusewright.ir.attributes import symbols_in
from fusewright.ir.dimensions import Call, bounds
from fusewright.ir.types import LARGEST_TENSOR_BYTES
from fusewright.lower import Program
from fusewright.runtime.failures import insist

SAFE_MAGNITUDE = 2**62
PAST_THE_LIMIT = f"past the limit of {LARGEST_TENSOR_BYTES >> 30} GiB"
Guarded = Requirement | TensorType


def is_known(symbols: Iterable[Symbol]) -> bool:
    bound = builder().bound
    return all(symbol in bound and bound[symbol].block.open for symbol in symbols)


def can_be_checked(item: Guarded) -> bool:
    return is_known(item.symbols if isinstance(item, Requirement) else symbols_in(item))


def check_known(workspace: Expression, items: Iterable[Guarded]) -> list[Guarded]:
    """Checks the requirements and types whose sizes are known by now, and returns the others."""
    later = []
    for item in items:
        if not can_be_checked(item):
            later.append(item)
        elif isinstance(item, Requirement):
            insist(workspace, _holds(item), f"{item.subject}: \1 must {item.relation} \2", item.left, item.right)
        else:
            insist(workspace, within_limits([item]), f"a tensor of {item} is {PAST_THE_LIMIT}")
    return later


def _holds(requirement: Requirement) -> Expression:
    left, right = lift(requirement.left), lift(requirement.right)
    if requirement.relation == "be at most":
        return left <= right
    return left.equals(right) | left.equals(1) if requirement.relation == "stretch to" else left.equals(right)


def symbolic_types(program: Program) -> list[TensorType]:
    types = (value.tensor for step in program.steps for node in step.nodes for value in node.outputs)
    return [type for type in dict.fromkeys(types) if not all(isinstance(size, int) for size in type.shape)]


def within_limits(types: Iterable[TensorType]) -> Expression | bool:
    """Whether no size is negative, overflows or makes too large a tensor. Floats cannot overflow on the way."""
    tests = []
    for type in types:
        total = lift(type.dtype.itemsize, np.dtype(np.float64))
        for size in type.shape:
            total = total * at_least(lift(size), 1).to(np.float64)
            tests += [bounds(size)[0] >= 0 or lift(size) >= 0, *map(_cannot_overflow, _polynomials(size))]
        tests.append(total <= LARGEST_TENSOR_BYTES)
    return all_of(*dict.fromkeys(tests))


def _polynomials(size: Dimension) -> Iterator[Polynomial]:
    """The size, and those inside its atoms, as far as they might overflow."""
    pending, seen = [size], set()
    while pending:
        if isinstance(item := pending.pop(), Polynomial) and item not in seen:
            seen.add(item)
            pending += [
                part
                for monomial in item.terms
                for atom in monomial
                if isinstance(atom, Call)
                for part in atom.arguments
            ]
            if max(map(abs, bounds(item))) >= SAFE_MAGNITUDE:
                yield item


def _cannot_overflow(size: Polynomial) -> Expression:
    total = lift(0, np.dtype(np.float64))
    for monomial, coefficient in size.terms.items():
        term = lift(float(abs(coefficient)), total.dtype)
        for atom in monomial:
            term = term * apply("absolute", lift(atom.dimension, total.dtype))
        total = total + term
    return total < SAFE_MAGNITUDE
