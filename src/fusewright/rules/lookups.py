"""Tables that are read by index."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright import ops
from fusewright.ir import HALF_FLOATS, Value, is_integer
from fusewright.ir.dimensions import product
from fusewright.rewrite import ANY, Match, constant, either, need, rule
from fusewright.rules.spellings import fits_within, is_expendable, reshaped

LARGEST_COMPUTED_TABLE_BYTES = 2**20


def _one_hot_product(indices: Any, classes: Any, table: Any) -> Any:
    hot = ops.equal(indices, classes)
    return either(ops.cast(hot, dtype=ANY), ops.where(hot, 1, 0)) @ constant(table)


@rule(_one_hot_product)
def look_up_one_hot(indices: Value, classes: Value, table: Value, match: Match) -> Value:
    """Reads rows of a table where one-hot vectors were multiplied with it."""
    need(table.rank == 2 and indices.shape[-1:] == (1,) and is_integer(indices.dtype), "these are not indices")
    rows: Any = table.constant
    need(classes.shape[-1:] == (len(rows),) and _counts_up(classes), "the classes do not count up from 0")
    need(np.isfinite(rows).all(), "a row that is not finite would spread to all results")
    need(is_expendable(table, match), "the table is shared")
    # An index of no class gives zeros. Both -1 and len(rows) read the row that is added here.
    padded = np.concatenate([rows, np.zeros_like(rows[:1])])
    positions = reshaped(indices, match.output.shape[:-1])
    return ops.gather(padded, ops.clip(ops.as_dtype(positions, np.int64), -1, len(rows)))


def _counts_up(classes: Value) -> bool:
    if classes.size != classes.shape[-1]:
        return False
    if classes.constant is not None:
        return np.array_equal(classes.constant.ravel(), np.arange(classes.constant.size))
    return (classes.node.inputs[0] if classes.node and classes.op is ops.reshape else classes).op is ops.iota


@rule(lambda table, indices: ops.gather(constant(table), indices))
def compute_on_table(table: Any, indices: Value, match: Match) -> dict[Value, Value] | None:
    """Applies the elementwise op that follows a lookup to the table instead."""
    user = match.only_user(match.output)
    if user is None or not user.op.elementwise or user.op in (ops.dequantize, ops.checked_index):
        return None
    operands: dict[Any, Any] = {None: None, match.output: table}
    for value in user.operands:
        if value is not match.output:
            if value.constant is None:
                return None
            row = value.shape[max(value.rank - table.rank + 1, 0) :]
            need(fits_within(value, match.output) and value.size == product(row), "an operand differs between rows")
            operands[value] = value.constant.reshape(row)
    small = table.constant.nbytes <= LARGEST_COMPUTED_TABLE_BYTES
    need(small and is_expendable(table, match), "the table is large or shared")
    need(table.dtype == user.output.dtype and table.dtype not in HALF_FLOATS, "the table would need more precision")
    return {user.output: ops.gather(user.op(*map(operands.get, user.inputs), **user.attributes), indices)}
