"""Tables that are read by index."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.ir import HALF_FLOATS, Array, Value, is_integer
from fusewright.ir.dimensions import product
from fusewright.rewrite import ANY, Constant, Match, Pattern, constant, either, need, rule
from fusewright.rules.spellings import fits_within, is_expendable

LARGEST_COMPUTED_TABLE_BYTES = 2**20


def _one_hot_product(indices: Pattern, classes: Pattern, table: Pattern) -> Pattern:
    hot = ops.equal(indices, classes)
    return either(ops.cast(hot, dtype=ANY), ops.where(hot, 1, 0)) @ constant(table)


@rule(_one_hot_product)
def look_up_one_hot(indices: Value, classes: Value, table: Constant, match: Match) -> Value:
    """Reads rows of a table where one-hot vectors were multiplied with it."""
    are_indices = table.rank == 2 and indices.shape[-1:] == (1,) and is_integer(indices.dtype)
    need(are_indices, "the one-hot vectors do not come from a column of integers, or the table is no matrix")
    rows = table.constant
    need(classes.shape[-1:] == (len(rows),) and _counts_up(classes), "the classes do not count up from 0")
    is_finite = np.isfinite(rows).all()
    need(is_finite, "the table holds an infinity or a NaN, which only a product spreads to every result")
    need(is_expendable(table, match), "other nodes read the same table, which would then be stored twice")
    # An index of no class gives zeros. Both -1 and len(rows) read the row that is added here.
    padded = np.concatenate([rows, np.zeros_like(rows[:1])])
    positions = ops.reshaped(indices, match.output.shape[:-1])
    return ops.gather(padded, ops.clip(ops.as_dtype(positions, np.int64), -1, len(rows)))


def _counts_up(classes: Value) -> bool:
    if classes.size != classes.shape[-1]:
        return False
    if classes.constant is not None:
        return np.array_equal(classes.constant.ravel(), np.arange(classes.constant.size))
    return (classes.node.inputs[0] if classes.node and classes.op is ops.reshape else classes).op is ops.iota


@rule(lambda table, indices: ops.gather(constant(table), indices))
def compute_on_table(table: Constant, indices: Value, match: Match) -> dict[Value, Value] | None:
    """Applies the elementwise op that follows a lookup to the table instead."""
    user = match.only_user(match.output)
    if user is None or not user.op.elementwise or user.op in (ops.dequantize, ops.checked_index):
        return None
    operands: dict[Value | None, Value | Array | None] = {None: None, match.output: table}
    for value in user.operands:
        if value is not match.output:
            if value.constant is None:
                return None
            row = value.constant.shape[max(value.rank - table.rank + 1, 0) :]
            same_for_rows = fits_within(value, match.output) and value.size == product(row)
            need(same_for_rows, "the next op's constant differs between the rows that are looked up")
            operands[value] = value.constant.reshape(row)
    need(table.constant.nbytes <= LARGEST_COMPUTED_TABLE_BYTES, "the table is over 1 MiB, too large to be worth a copy")
    need(is_expendable(table, match), "other nodes read the same table, which would then be stored twice")
    keeps_dtype = table.dtype == user.output.dtype and table.dtype not in HALF_FLOATS
    need(keeps_dtype, "the computed table would need a wider dtype than the stored one")
    return {user.output: ops.gather(user.op(*map(operands.get, user.inputs), **user.attributes), indices)}
