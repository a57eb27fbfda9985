"""ATen's ops on each element, and its arithmetic on sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np
import torch

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.frontends.pytorch.registry import Operand, Scalar, converts, register
from fusewright.frontends.pytorch.tensors import NUMPY_DTYPES, TORCH_DTYPES
from fusewright.ir import Value, dimensions, is_float

SAME_NAMES = """acos acosh asin asinh atan atanh bitwise_and bitwise_not bitwise_or bitwise_xor cos cosh erf exp expm1
    log log1p maximum minimum relu sigmoid silu sin sinh sqrt tan tanh"""
SIZE_ARITHMETIC: dict[object, Callable[..., object]] = {
    **{
        item: item for item in (operator.add, operator.sub, operator.mul, operator.neg, operator.floordiv, operator.mod)
    },
    torch.sym_max: dimensions.maximum,
    torch.sym_min: dimensions.minimum,
    torch.sym_sum: sum,
    torch.ops.aten.sym_size.int: lambda x, axis: x.shape[axis],
    torch.ops.aten.sym_numel.default: lambda x: x.size,
}


def promoted(first: Operand, second: Operand) -> list[Value]:
    """Both in the dtype that PyTorch compares them in, on which scalars have less influence than other tensors."""

    def like(item: Operand) -> torch.Tensor | float:
        if isinstance(item, Value):
            return torch.empty((1,) * min(item.rank, 1), dtype=TORCH_DTYPES[item.dtype], device="meta")
        return item if isinstance(item, (bool, float)) else 1

    dtype = NUMPY_DTYPES[torch.result_type(like(first), like(second))]  # type: ignore[arg-type]
    return [ops.as_dtype(ops.as_value(item, dtype), dtype) for item in (first, second)]


def _comparison(compare: Callable[[Value, Value], Value]) -> Callable[[Value, Operand], Value]:
    return lambda x, other: compare(*(_as_number(side) for side in promoted(x, other)))


def _as_number(x: Value) -> Value:
    return ops.cast(x, dtype=np.uint8) if x.dtype == np.bool_ else x


def _logical(combine: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands: combine(*(ops.as_dtype(operand, np.bool_) for operand in operands))


def _rounding(round: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: round(x) if is_float(x.dtype) else x


def _truncated(x: Value) -> Value:
    return ops.where(x < 0, ops.ceil(x), ops.floor(x))


def _scaled(x: Value, factor: Scalar) -> Value:
    return x if factor == 1 else x * factor


def _binary(names: str) -> Callable[[Callable[..., Value]], object]:
    """Registers arithmetic of which either operand may be a number. The function gets two values."""

    def decorate(function: Callable[..., Value]) -> object:
        def convert(x: Operand, other: Operand, *options: object, **named: object) -> Value:
            dtype = next(item.dtype for item in (x, other) if isinstance(item, Value))
            return function(ops.as_value(x, dtype), ops.as_value(other, dtype), *options, **named)

        return converts(names, promotes=True)(convert)

    return decorate


_binary("add")(lambda x, y, alpha=1: x | y if x.dtype == np.bool_ else x + _scaled(y, alpha))
_binary("sub")(lambda x, y, alpha=1: x - _scaled(y, alpha))
_binary("mul")(lambda x, y: x & y if x.dtype == np.bool_ else x * y)
_binary("remainder")(lambda x, y: ops.modulo(x, _divisor(y)))
_binary("fmod")(lambda x, y: ops.remainder(x, _divisor(y)))


def _divisor(x: Value) -> Value:
    """An integer zero fails the run, as it does in PyTorch."""
    if is_float(x.dtype) or (x.constant is not None and x.constant.all()):
        return x
    return x + ops.cast(ops.checked_index(ops.cast(ops.equal(x, 0), dtype=np.int64), size=1), dtype=x.dtype)


@_binary("div true_divide")
def _(x: Value, other: Value, rounding_mode: str | None = None) -> Value:
    other = _divisor(other)
    if rounding_mode == "floor":
        # The rounded quotient may be a whole number although the exact one is just below it.
        quotient = (x - ops.modulo(x, other)) / other
        return (
            ops.where(ops.is_nan(quotient), ops.floor(x / other), ops.round(quotient))
            if is_float(x.dtype)
            else quotient
        )
    return _truncated(x / other) if rounding_mode and is_float(x.dtype) else x / other


@converts("pow", promotes=True)
def _(x: Operand, exponent: Operand) -> Value:
    if isinstance(exponent, float) and abs(exponent) == 0.5:  # PyTorch takes the root, which differs at -inf.
        return ops.sqrt(x) if exponent > 0 else 1 / ops.sqrt(x)
    return ops.power(x, exponent)


@converts("atan2", promotes=True)
def _(y: Value, x: Value) -> Value:
    """The signs of zeros count, and two zeros or two infinities have an angle too."""
    below, left = ((side < 0) | (1 / side < 0) for side in (y, x))
    y, x = ops.absolute(y), ops.absolute(x)
    angle = ops.atan(ops.where(ops.equal(x, y), ops.sign(x), y / x))
    angle = ops.where(left, math.pi - angle, angle)
    return ops.where(below, -angle, angle)


@converts("elu", promotes=True)
def _(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    if input_scale != 1:
        return _scaled(ops.where(x < 0, ops.expm1(x * input_scale) * alpha, x), scale)
    return _scaled(ops.elu(x, alpha=float(alpha)), scale)


@converts("_to_copy convert_element_type")
def _(x: Value, dtype: torch.dtype | None = None) -> Value:
    """From a float, PyTorch wraps into these dtypes, where a direct cast would saturate."""
    return ops.cast(x, dtype=np.int64) if dtype in (torch.uint8, torch.int8, torch.int16) and is_float(x.dtype) else x


@converts("view.dtype")
def _(x: Value, dtype: torch.dtype) -> Value:
    if torch.bool in (dtype, TORCH_DTYPES[x.dtype]):
        raise UnsupportedError("a boolean's bits cannot be read")
    return ops.bitcast(x, dtype=NUMPY_DTYPES[dtype])


register({name: getattr(ops, name) for name in SAME_NAMES.split()}, promotes=True)
register(
    {
        "abs": ops.absolute,
        "neg": ops.negative,
        "bitwise_left_shift __lshift__": ops.shift_left,
        "bitwise_right_shift __rshift__": ops.shift_right,
        "reciprocal": lambda x: 1 / x,
        "rsqrt": lambda x: 1 / ops.sqrt(x),
        "exp2": lambda x: ops.power(2, x),
        "log2": lambda x: ops.log(x) / math.log(2),
        "log10": lambda x: ops.log(x) / math.log(10),
        "sign": lambda x: ops.where(ops.is_nan(x), 0, ops.sign(x)),
        "floor": _rounding(ops.floor),
        "ceil": _rounding(ops.ceil),
        "round.default": _rounding(ops.round),
        "trunc": _rounding(_truncated),
        "clamp": lambda x, min=None, max=None: ops.clip(x, min, max),
        "hardtanh": lambda x, min_val=-1, max_val=1: ops.clip(x, min_val, max_val),
        "hardsigmoid": lambda x: ops.hard_sigmoid(x, alpha=1 / 6),
        "hardswish": ops.hard_swish,
        "leaky_relu": lambda x, negative_slope=0.01: ops.leaky_relu(x, negative_slope),
        "gelu": lambda x, approximate="none": ops.gelu(x, approximate=approximate == "tanh"),
    },
    promotes=True,
)
register(
    {
        "eq": _comparison(ops.equal),
        "ne": _comparison(lambda x, y: ~ops.equal(x, y)),
        "lt": _comparison(operator.lt),
        "le": _comparison(operator.le),
        "gt": _comparison(operator.gt),
        "ge": _comparison(operator.ge),
        "logical_not": _logical(ops.bitwise_not),
        "logical_and": _logical(ops.bitwise_and),
        "logical_or": _logical(ops.bitwise_or),
        "logical_xor": _logical(ops.bitwise_xor),
        "isnan": ops.is_nan,
        "isinf": lambda x: ops.equal(ops.absolute(x), math.inf) if is_float(x.dtype) else ops.full(x.shape, False),
        "where.self": lambda condition, x, other: ops.where(condition, *promoted(x, other)),
    }
)
