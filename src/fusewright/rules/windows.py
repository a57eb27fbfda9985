"""What happens around convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright import ops
from fusewright.ir import Shape, Value
from fusewright.ir.dimensions import at_most
from fusewright.rewrite import Attributes, Pattern, either, need, optional, rule
from fusewright.rewrite.patterns import Variable


def _padded_conv(
    x: Pattern,
    weights: Pattern,
    low: Pattern,
    high: Pattern,
    permutation: Pattern,
    placement: Variable,
    bias: Pattern | None = None,
) -> Pattern:
    padded = either(ops.pad(x, low=low, high=high), ops.pad(x, 0, low=low, high=high))
    return ops.conv(optional(ops.transpose, padded, permutation=permutation), weights, bias, **placement)


@rule(_padded_conv)
def pad_into_conv(
    x: Value,
    weights: Value,
    bias: Value | None,
    low: Shape,
    high: Shape,
    permutation: Sequence[int] | None,
    placement: Attributes,
) -> Value:
    """Lets a convolution add the zeros that a pad put around its input."""
    widened = dict(placement)
    for side, sizes in {"low": low, "high": high}.items():
        batch, channels, *space = (sizes[axis] for axis in permutation or range(x.rank))
        spatial_only = batch == channels == 0
        need(spatial_only, "the batch or the channels are padded, and a convolution pads only its spatial axes")
        is_fixed = all(isinstance(size, int) for size in space)
        need(is_fixed, "the amount of padding depends on open sizes; fix the inputs' shapes")
        widened[side] = [own + extra for own, extra in zip(placement[side], space, strict=True)]
    return ops.conv(ops.transpose(x, permutation=permutation) if permutation else x, weights, bias, **widened)


@rule(lambda x, **placement: ops.max_pool(ops.relu(x), **placement))
def pool_before_relu(x: Value, placement: Attributes) -> Value:
    """Moves a relu behind a max pool, where it has fewer elements to work on."""
    spans = zip(x.shape[2:], *(placement[name] for name in ("window", "dilations", "low", "high")), strict=True)
    for size, taps, gap, before, after in spans:
        reaches_input = all(at_most(padding, (taps - 1) * gap) for padding in (before, after))
        never_empty = reaches_input and (gap == 1 or before == 0 or at_most(gap, size))
        need(never_empty, "a window of the pool may hold only padding, where the order of the two matters")
    return ops.relu(ops.max_pool(x, **placement))
