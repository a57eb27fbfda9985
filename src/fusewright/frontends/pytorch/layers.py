"""ATen's products, convolutions, pools, norms, attention and reductions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.frontends.pytorch.registry import converts, register
from fusewright.ir import Dimension, Shape, Value
from fusewright.ir.dimensions import maximum, product

Steps = Sequence[int]
Axes = int | Sequence[int] | None


def _for_each_axis(items: Steps, count: int) -> tuple[int, ...]:
    return tuple(items) * count if len(items) == 1 else tuple(items)


@converts("addmm", promotes=True)
def _(bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    result = a @ b if alpha == 1 else a @ b * alpha
    return result if beta == 0 else result + (bias if beta == 1 else bias * beta)


@converts("convolution", promotes=True)
def _(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Steps,
    padding: Steps,
    dilation: Steps,
    transposed: bool,
    output_padding: Steps,
    groups: int,
) -> Value:
    strides, low, dilations, extra = (
        _for_each_axis(n, x.rank - 2) for n in (stride, padding, dilation, output_padding)
    )
    high = [edge - more for edge, more in zip(low, extra, strict=True)] if transposed else low
    op = ops.conv_transpose if transposed else ops.conv
    return op(x, weight, bias, strides=strides, dilations=dilations, low=low, high=high, groups=groups)


def _pooled(
    op: Callable[..., Value], count: int, x: Value, window: Steps, strides: Steps, edges: Steps, **options: object
) -> Value:
    """A pool over the last `count` axes, whose input may lack the batch."""
    window, strides, edges = (_for_each_axis(items, count) for items in (window, strides or window, edges))
    batched = x if x.rank == count + 2 else ops.unsqueeze(x, 0)
    result = op(batched, window=window, strides=strides, low=edges, high=edges, **options)
    return result if batched is x else ops.squeeze(result, 0)


def _register_pools(count: int) -> None:
    @converts(f"max_pool{count}d_with_indices", promotes=True)
    def _(
        x: Value,
        size: Steps,
        stride: Steps = (),
        padding: Steps = (0,),
        dilation: Steps = (1,),
        ceil_mode: bool = False,
    ) -> Value:
        dilations = _for_each_axis(dilation, count)
        return _pooled(ops.max_pool, count, x, size, stride, padding, dilations=dilations, ceil_mode=ceil_mode)

    @converts(f"avg_pool{count}d", promotes=True)
    def _(
        x: Value, size: Steps, stride: Steps = (), padding: Steps = (0,), ceil_mode: bool = False, padded: bool = True
    ) -> Value:
        return _pooled(ops.average_pool, count, x, size, stride, padding, ceil_mode=ceil_mode, count_padding=padded)


_register_pools(2)
_register_pools(3)


@converts("_native_batch_norm_legit_no_training", promotes=True)
def _(x: Value, scale: Value | None, bias: Value | None, mean: Value, variance: Value, _: float, eps: float) -> Value:
    scale, bias = scale or ops.full(mean.shape, 1, x.dtype), bias or ops.full(mean.shape, 0, x.dtype)
    return ops.batch_norm(x, scale, bias, mean, variance, epsilon=eps)


@converts("native_layer_norm", promotes=True)
def _(x: Value, shape: Shape, scale: Value | None, bias: Value | None, eps: float) -> Value:
    return ops.layer_norm(x, scale, bias, axes=range(x.rank - len(shape), x.rank), epsilon=eps)


@converts("native_group_norm", promotes=True)
def _(
    x: Value, scale: Value | None, bias: Value | None, batch: int, channels: int, space: int, groups: int, eps: float
) -> Value:
    grouped = ops.reshape(x, shape=(x.shape[0], groups, x.shape[1] // groups * product(x.shape[2:])))
    x = ops.reshape(ops.layer_norm(grouped, epsilon=eps), shape=x.shape)
    x = x if scale is None else x * ops.along_axis(scale, 1, x.rank)
    return x if bias is None else x + ops.along_axis(bias, 1, x.rank)


@converts("_scaled_dot_product_flash_attention_for_cpu", promotes=True)
def _(
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> Value:
    if scale is None and isinstance(width := query.shape[-1], int):
        scale = width**-0.5
    elif scale is None:
        query, scale = query / ops.sqrt(ops.as_value(width, query.dtype)), 1.0
    causal = 0 if is_causal else None
    return ops.attention(query, key, value, attn_mask, scale=scale, causal=causal, zero_masked_rows=bool(attn_mask))


@converts("grid_sampler_2d grid_sampler_3d", promotes=True)
def _(x: Value, grid: Value, mode: int, padding_mode: int, align_corners: bool) -> Value:
    names = {
        "mode": ("linear", "nearest", "cubic")[mode],
        "padding_mode": ("zeros", "border", "reflection")[padding_mode],
    }
    return ops.grid_sample(x, grid, **names, align_corners=align_corners)


def _reduction(op: Callable[..., Value]) -> Callable[..., Value]:
    """No axes means all of them, and a scalar has an axis 0."""
    return lambda x, dim=None, keepdim=False: op(x, axes=None if dim == [] or not x.rank else dim, keepdims=keepdim)


def _any(x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return ops.reduce_max(ops.as_dtype(x, np.bool_), axes=dim if x.rank else None, keepdims=keepdim)


def _variance_and_mean(x: Value, dim: Axes = None, correction: float | None = 1, keepdim: bool = False) -> list[Value]:
    mean = _reduction(ops.reduce_mean)(x, dim, True)
    squares = _reduction(ops.reduce_sum)((x - mean) * (x - mean), dim, keepdim)
    count = ops.as_value(x.size // maximum(mean.size, 1), x.dtype)
    freedom = ops.maximum(count - (1 if correction is None else correction), 0)
    return [squares / freedom, ops.reshape(mean, shape=squares.shape)]


def _position(op: Callable[..., Value]) -> Callable[..., Value]:
    def convert(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        if dim is not None:
            return op(x, axis=dim, keepdims=keepdim)
        return ops.reshape(op(ops.flattened(x), axis=0), shape=(1,) * (x.rank * keepdim))

    return convert


def _extreme_and_position(reduce: Callable[..., Value], find: Callable[..., Value]) -> Callable[..., list[Value]]:
    return lambda x, dim, keepdim=False: [reduce(x, axes=dim, keepdims=keepdim), find(x, axis=dim, keepdims=keepdim)]


@converts("sort")
def _(x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Value]:
    order = ops.argsort(x, axis=dim, descending=descending)
    return [ops.gather_elements(x, order, axis=dim), order]


@converts("topk")
def _(x: Value, k: Dimension, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Value, Value]:
    if not sorted:
        raise UnsupportedError("the order of its results is PyTorch's own")
    return ops.top_k(x, count=k, axis=dim, largest=largest)


register(
    {
        "mm bmm": ops.matmul,
        "_softmax": lambda x, dim, half_to_float: ops.softmax(x, axis=dim),
        "_log_softmax": lambda x, dim, half_to_float: ops.log_softmax(x, axis=dim),
        "sum": _reduction(ops.reduce_sum),
        "prod": _reduction(ops.reduce_product),
        "mean": _reduction(ops.reduce_mean),
        "amax max.default": _reduction(ops.reduce_max),
        "amin min.default": _reduction(ops.reduce_min),
        "max.dim": _extreme_and_position(ops.reduce_max, ops.argmax),
        "min.dim": _extreme_and_position(ops.reduce_min, ops.argmin),
        "var.correction var_mean.correction": _variance_and_mean,
        "cumsum": lambda x, dim: ops.cumulative(x, axis=dim),
        "cumprod": lambda x, dim: ops.cumulative(x, axis=dim, combiner="multiply"),
    },
    promotes=True,
)
register({"any": _any, "argmax": _position(ops.argmax), "argmin": _position(ops.argmin)})
