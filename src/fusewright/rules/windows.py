"""What happens around convolutions and pools."""

from __future__ import annotations

from typing import Any

from fusewright import ops
from fusewright.ir import Value
from fusewright.ir.dimensions import at_most
from fusewright.rewrite import either, need, optional, rule


def _padded_conv(x: Any, weights: Any, low: Any, high: Any, permutation: Any, placement: Any, bias: Any = None) -> Any:
    padded = either(ops.pad(x, low=low, high=high), ops.pad(x, 0, low=low, high=high))
    return ops.conv(optional(ops.transpose, padded, permutation=permutation), weights, bias, **placement)


@rule(_padded_conv)
def pad_into_conv(x: Value, weights: Value, bias: Any, low: Any, high: Any, permutation: Any, placement: Any) -> Value:
    """Lets a convolution add the zeros that a pad put around its input."""
    widened = dict(placement)
    for side, sizes in {"low": low, "high": high}.items():
        batch, channels, *space = (sizes[axis] for axis in permutation or range(x.rank))
        need(batch == channels == 0, "the batch or the channels are padded")
        need(all(isinstance(size, int) for size in space), "the padding is not constant")
        widened[side] = [own + extra for own, extra in zip(placement[side], space, strict=True)]
    return ops.conv(ops.transpose(x, permutation=permutation) if permutation else x, weights, bias, **widened)


@rule(lambda x, **placement: ops.max_pool(ops.relu(x), **placement))
def pool_before_relu(x: Value, **placement: Any) -> Value:
    """Moves a relu behind a max pool, where it has fewer elements to work on."""
    spans = zip(x.shape[2:], *(placement[name] for name in ("window", "dilations", "low", "high")), strict=True)
    for size, taps, gap, before, after in spans:
        reaches_input = all(at_most(padding, (taps - 1) * gap) for padding in (before, after))
        need(reaches_input and (gap == 1 or before == 0 or at_most(gap, size)), "a window may hold only padding")
    return ops.relu(ops.max_pool(x, **placement))
