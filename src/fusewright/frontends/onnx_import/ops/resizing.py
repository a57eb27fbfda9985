"""Resize and its predecessor Upsample."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Dimension, Value
from fusewright.ir.dimensions import scaled
from fusewright.ops.movement import normal_axis
from fusewright.ops.resize import resize

Options = dict[str, str | float]


@converts("Resize")
def _(node: OnnxNode, x: Value, *others: Value | None) -> Value:
    if node.opset < 11:
        return _legacy(node, x, *others)
    roi, scales, sizes = (None if item is None or item.size == 0 else item for item in (*others, None, None, None)[:3])
    if (scales is None) == (sizes is None):
        raise GraphError("it needs either scales or sizes")
    attributes: Options = {name: node.flag(name) for name in ("antialias", "exclude_outside")}
    attributes |= {name: node.number(name) for name in ("cubic_coeff_a", "extrapolation_value") if node.has(name)}
    texts = ("mode", "nearest_mode", "coordinate_transformation_mode", "keep_aspect_ratio_policy")
    attributes |= {name: node.text(name) for name in texts if node.has(name)}
    axes = [normal_axis(axis, x.rank) for axis in node.integers("axes", range(x.rank))]
    if attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize":
        roi = None
    if scales is not None:
        attributes.pop("keep_aspect_ratio_policy", None)
        return _by_scales(node, x, scales, roi, axes, attributes)
    assert sizes is not None
    return _to_sizes(x, node.sizes(sizes), None, roi, axes, attributes)


@converts("Upsample")
def _legacy(node: OnnxNode, x: Value, scales: Value | None = None) -> Value:
    """Before opset 11, coordinates are asymmetric, and "nearest" rounds down to enlarge and up to shrink."""
    if scales is None:
        listed = node.numbers("scales", ()) or (1, 1, node.number("height_scale"), node.number("width_scale"))
        scales = ops.constant(listed, np.float32)
    mode = "nearest" if node.choice("mode", "nearest", "linear", "bilinear") == "nearest" else "linear"
    attributes: Options = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    axes, known = list(range(x.rank)), node.known(scales)
    if mode == "nearest" and node.op_type == "Resize" and (known is None or (known < 1).any()):
        x = _by_scales(node, x, ops.minimum(scales, 1), None, axes, {**attributes, "nearest_mode": "ceil"})
        scales = ops.maximum(scales, 1)
    return _by_scales(node, x, scales, None, axes, attributes)


def _by_scales(
    node: OnnxNode, x: Value, scales: Value, roi: Value | None, axes: list[int], attributes: Options
) -> Value:
    if scales.shape != (len(axes),) and not isinstance(scales.size, int):
        scales = ops.assume_shape(scales, shape=(len(axes),))
    if scales.shape != (len(axes),):
        raise GraphError(f"it needs {len(axes)} scales, but got {scales.type}")
    lengths = [x.shape[axis] for axis in axes]
    if (known := node.known(scales)) is None:
        products = (ops.gather(scales, np.int64(place)) * length for place, length in enumerate(lengths))
        return _to_sizes(
            x, [ops.as_size(ops.as_dtype(size, np.int64)) for size in products], scales, roi, axes, attributes
        )
    if not ((known > 0) & np.isfinite(known)).all():
        raise GraphError(f"the scales {known.tolist()} must be positive")
    fractions = [scale.as_integer_ratio() for scale in known.tolist()]
    # Most scales, such as 0.7, were rounded on their way to float32. Ten times that is still seven.
    meant = [top / bottom * (1 + 2**-24 * (bottom > 2**10)) for top, bottom in fractions]
    sizes = list(map(scaled, lengths, meant))
    exact = all(new * bottom == old * top for new, old, (top, bottom) in zip(sizes, lengths, fractions, strict=True))
    return _to_sizes(x, sizes, None if exact else ops.constant(known), roi, axes, attributes)


def _to_sizes(
    x: Value, sizes: list[Dimension], scales: Value | None, roi: Value | None, axes: list[int], attributes: Options
) -> Value:
    """Leaves out the axes that certainly stay as they are."""
    if len(sizes) != len(axes):
        raise GraphError(f"it needs {len(axes)} sizes, but got {len(sizes)}")
    factors = np.ones(len(axes)) if scales is None else scales.constant
    if roi is None and factors is not None and attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch":
        changed = [place for place, axis in enumerate(axes) if sizes[place] != x.shape[axis] or factors[place] != 1]
        axes, sizes = [axes[place] for place in changed], [sizes[place] for place in changed]
        scales = scales and ops.constant(factors[changed])
    return resize(x, scales, roi, axes=axes, sizes=sizes, **attributes) if axes else x
