"""The ATen ops that PyTorch should replace by simpler ones, and definitions of its fused transformer layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.nn import functional

PADDING_MASK = 1
BEYOND_CORE = """_adaptive_avg_pool2d _native_batch_norm_legit _native_batch_norm_legit_functional
    addmv dist linalg_vector_norm native_batch_norm view_copy"""
CONVERTED_WHOLE = "_scaled_dot_product_flash_attention_for_cpu hardsigmoid hardswish silu"


def attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, weights: Tensor, bias: Tensor,
    last_weights: Tensor, last_bias: Tensor, mask: Tensor | None = None, need_weights: bool = True,
    average_attn_weights: bool = True, mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    query, key, value = (
        functional.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2)
        for operands in zip((query, key, value), weights.chunk(3), bias.chunk(3), strict=True)
    )
    scores = query @ key.transpose(2, 3) * (width // heads) ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == PADDING_MASK else mask).bool(), -torch.inf)
    probabilities = scores.softmax(-1)
    result = functional.linear((probabilities @ value).transpose(1, 2).flatten(2), last_weights, last_bias)
    return result, (probabilities.mean(1) if average_attn_weights else probabilities) if need_weights else None


def encoder_layer(
    x: Tensor, width: int, heads: int, weights: Tensor, bias: Tensor, last_weights: Tensor, last_bias: Tensor,
    uses_gelu: bool, norm_first: bool, epsilon: float, scale_1: Tensor, shift_1: Tensor, scale_2: Tensor,
    shift_2: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor, mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:  # fmt: skip
    def attend(x: Tensor) -> Tensor:
        operands = x, x, x, width, heads, weights, bias, last_weights, last_bias, mask
        return attention(*operands, need_weights=False, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if uses_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, up, up_bias)), down, down_bias)

    for block, scale, shift in ((attend, scale_1, shift_1), (feed_forward, scale_2, shift_2)):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), scale, shift, epsilon)
    return x


def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    """By joining two slices as eager mode does, which keeps the memory format. PyTorch's own definition gathers."""
    if not x.numel():
        return x.clone()
    if not dims:
        return roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        start = (x.shape[dim] - shift) % x.shape[dim]
        x = torch.cat([x.narrow(dim, start, x.shape[dim] - start), x.narrow(dim, 0, start)], dim)
    return x


@cache
def decompositions() -> dict[torch._ops.OperatorBase, Callable[..., object]]:
    """Random ops stay whole, since their parts would draw other numbers than PyTorch does."""
    aten = torch.ops.aten
    table = dict(core_aten_decompositions()) | get_decompositions([getattr(aten, name) for name in BEYOND_CORE.split()])
    kept = {f"aten::{name}" for name in CONVERTED_WHOLE.split()}
    return {
        **{op: parts for op, parts in table.items() if not is_random(op) and op.name() not in kept},
        aten.roll.default: roll,
        aten._native_multi_head_attention.default: attention,
        aten._transformer_encoder_layer_fwd.default: encoder_layer,
    }


def is_random(op: object) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
