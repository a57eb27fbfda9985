"""The fused layers that PyTorch uses for inference, spelled out, since its ONNX exporter does not know them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

PADDING_MASK = 1


def attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, weights: Tensor, bias: Tensor,
    last_weights: Tensor, last_bias: Tensor, mask: Tensor | None = None, wants_chances: bool = True,
    averages: bool = True, mask_kind: int | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    query, key, value = (
        functional.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2)
        for operands in zip((query, key, value), weights.chunk(3), bias.chunk(3), strict=True)
    )
    scores = query @ key.transpose(2, 3) * (width // heads) ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_kind == PADDING_MASK else mask).bool(), -torch.inf)
    chances = scores.softmax(-1)
    result = functional.linear((chances @ value).transpose(1, 2).flatten(2), last_weights, last_bias)
    return result, (chances.mean(1) if averages else chances) if wants_chances else None


def encoder_layer(
    x: Tensor, width: int, heads: int, weights: Tensor, bias: Tensor, last_weights: Tensor, last_bias: Tensor,
    uses_gelu: bool, norm_first: bool, epsilon: float, *others: Any,
) -> Tensor:  # fmt: skip
    norms, up, down, (mask, mask_kind) = (others[:2], others[2:4]), others[4:6], others[6:8], others[8:]

    def attend(x: Tensor) -> Tensor:
        return attention(x, x, x, width, heads, weights, bias, last_weights, last_bias, mask, False, False, mask_kind)[
            0
        ]

    def feed_forward(x: Tensor) -> Tensor:
        return functional.linear((functional.gelu if uses_gelu else functional.relu)(functional.linear(x, *up)), *down)

    for block, (scale, shift) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), scale, shift, epsilon)
    return x


class SpelledOut(torch.overrides.TorchFunctionMode):
    """Inside this context, calls of the fused layers go to the functions above."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        spellings = {torch._native_multi_head_attention: attention, torch._transformer_encoder_layer_fwd: encoder_layer}
        return spellings.get(function, function)(*args, **kwargs or {})  # type: ignore[operator]
