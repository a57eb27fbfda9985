"""Identities that hold for every value of the dtype, NaN and the infinities included."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.ir import HALF_FLOATS, DType, Node, Value, is_float, is_integer
from fusewright.ops.reductions import COMBINERS
from fusewright.rewrite import (
    ANY,
    Constant,
    Match,
    Pattern,
    Result,
    constant,
    each_node,
    either,
    need,
    rule,
)
from fusewright.rules.spellings import WIDENS, fits_within, floating, stretched

NEUTRAL_ELEMENTS = {
    **dict.fromkeys((ops.add, ops.subtract, ops.bitwise_or, ops.bitwise_xor, ops.shift_left, ops.shift_right), 0),
    **dict.fromkeys((ops.multiply, ops.divide, ops.power), 1),
    ops.maximum: -np.inf,
    ops.minimum: np.inf,
}
SEE_THE_SIGN_OF_ZERO = (ops.divide, ops.power, ops.bitcast, ops.branch, ops.loop, ops.opaque)
HIDE_THE_SIGN_OF_ZERO = (ops.matmul, ops.conv, ops.exp, ops.sigmoid, ops.softmax, ops.layer_norm, ops.attention)
FARTHEST_SEARCH = 32


@rule(each_node(where=lambda op: op.elementwise))
def plain_scalars(node: Node) -> Value | None:
    """Takes the axes from operands that are constants of one element, unless the result needs them."""
    single = [value for value in node.operands if value.rank and value.is_single_constant]
    if not single or all(value in single or value.rank < node.output.rank for value in node.operands):
        return None
    inputs = [ops.constant(value.constant.reshape(())) if value in single else value for value in node.inputs]
    return node.op(*inputs, **node.attributes)


@rule(each_node(where=lambda op: op.elementwise and op is not ops.checked_index))
def broadcast_late(node: Node, match: Match) -> Value | None:
    """Computes elementwise ops before their operands are broadcast, which the op often does by itself."""
    broadcasts = [value for value in node.operands if value.op is ops.broadcast_to]
    if not broadcasts:
        return None
    inputs = [value.node.inputs[0] if value in broadcasts else value for value in node.inputs]
    result = node.op(*inputs, **node.attributes)
    if result.shape != node.output.shape:
        constants = all(value is None or value.constant is not None for value in inputs)
        is_cheaper = constants or any(map(match.only_user, broadcasts))
        need(is_cheaper, "other nodes read the broadcast operand too, so nothing would be saved")
        need(fits_within(result, node.output), "open sizes hide which operand is broadcast; fix the inputs' shapes")
    return stretched(result, node.output.shape)


@rule(each_node(*NEUTRAL_ELEMENTS))
def drop_neutral_operand(node: Node, match: Match) -> Value | None:
    """Removes `x * 1`, `x + 0` and the like, if the constant is exactly that and does not widen the result."""
    for x, other in (node.inputs, node.inputs[::-1]) if node.op.operand_orders else (node.inputs,):
        array, neutral = other.constant, NEUTRAL_ELEMENTS[node.op]
        if array is None or not array.size or array.flat[0] != neutral or (array != neutral).any():
            continue
        need(x.type == node.output.type, WIDENS)
        if is_float(x.dtype) and neutral == 0 and (np.signbit(array) != (node.op is ops.add)).any():
            need(not _sign_of_zero_matters(node.output, match), "it turns -0.0 into 0.0, which a later op may notice")
        return x
    return None


def _sign_of_zero_matters(value: Value, match: Match) -> bool:
    reached = [value]
    for current in reached:
        for user in match.users(current):
            numerator = user.op is ops.divide and user.inputs[1] is not current
            if (user.op in SEE_THE_SIGN_OF_ZERO and not numerator) or len(reached) > FARTHEST_SEARCH:
                return True
            if user.op not in HIDE_THE_SIGN_OF_ZERO:
                reached += user.outputs
    return False


@rule(lambda x: either(ops.negative(-x), ~~x), shared=True)
def cancel_negations(x: Value) -> Value:
    """Removes two negations in a row."""
    return x


@rule(lambda x, y: x + -y)
def subtract_negated(x: Value, y: Value) -> Value:
    """Turns `x + -y` into `x - y`."""
    return x - y


@rule(lambda x: x**2)
def square_by_multiplying(x: Value) -> Value:
    """Turns `x ** 2` into `x * x`."""
    return x * x


@rule(lambda x: floating(x) ** -1)
def invert_by_dividing(x: Value) -> Value:
    """Turns `x ** -1` into `1 / x`."""
    return 1 / x


@rule(lambda condition, x, y: ops.where(~condition, x, y), shared=True)
def swap_choices(condition: Value, x: Value, y: Value) -> Value:
    """Swaps the choices of a `where` instead of negating its condition."""
    return ops.where(condition, y, x)


@rule(lambda condition, x, y: ops.where(constant(condition), x, y))
def take_known_choice(condition: Constant, x: Value, y: Value, match: Match) -> Value | None:
    """Replaces a `where` whose condition is the same everywhere by the choice that it makes."""
    if condition.constant.any() and not condition.constant.all():
        return None
    return stretched(x if condition.constant.any() else y, match.output.shape)


@rule(lambda x, dtype: ops.cast(x, dtype=dtype))
def drop_idle_cast(x: Value, dtype: DType) -> Value | None:
    """Removes a cast to the dtype that a value has, unless it rounds a half float that was computed in float32."""
    return x if x.dtype == dtype and (dtype not in HALF_FLOATS or x.op in (None, ops.cast, ops.constant_op)) else None


@rule(lambda x, middle, dtype: ops.cast(ops.cast(x, dtype=middle), dtype=dtype), shared=True)
def merge_casts(x: Value, middle: DType, dtype: DType) -> Value:
    """Casts directly where the first of two casts loses nothing."""
    alike = any(kind(x.dtype) and kind(middle) for kind in (is_float, is_integer))
    exact = (alike and middle.kind in "iuf" and np.can_cast(x.dtype, middle)) or (
        x.dtype == np.bool_ and middle.kind in "iuf"
    )
    lossless = exact and middle not in HALF_FLOATS and dtype.kind != "O"
    need(lossless, f"the first cast, from {x.dtype.name} to {middle.name}, may change the value")
    return ops.cast(x, dtype=dtype)


@rule(each_node(*COMBINERS, ops.reduce_mean))
def drop_idle_reduction(node: Node) -> Value | None:
    """Replaces a reduction over axes of length 1 by a reshape."""
    x = node.inputs[0]
    return ops.reshaped(x, node.output.shape) if all(x.shape[axis] == 1 for axis in node.attributes["axes"]) else None


def _reshaped_reduction(x: Pattern, axes: Pattern, reduced: Pattern) -> Pattern:
    reductions = (op(x, axes=axes, keepdims=ANY) for op in (*COMBINERS, ops.reduce_mean))
    return ops.reshape(either(*reductions).named(reduced), shape=ANY)


@rule(_reshaped_reduction)
def reduce_to_shape(x: Value, axes: tuple[int, ...], reduced: Result, match: Match) -> Value | None:
    """Lets a reduction keep or drop its axes where a reshape did."""
    result = reduced.op(x, axes=axes, keepdims=not reduced.node.attributes["keepdims"])
    return result if result.type == match.output.type else None
