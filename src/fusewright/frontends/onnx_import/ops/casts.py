"""Changes of dtype."""

from __future__ import annotations

from functools import partial

import ml_dtypes
import numpy as np

from fusewright import ops
from fusewright.errors import InputError
from fusewright.frontends.onnx_import.host import host_node
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.frontends.onnx_import.tensors import ONNX_TYPES
from fusewright.ir import STRING, Array, DType, TensorType, Value, is_float

POWERS_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)
ROUNDING_CARRIES = {"up": 2**23 - 1, "down": 0, "nearest": 2**22}
"""What to add to the bits of a float32 so that its exponent becomes the rounded one."""


@converts("Cast", "CastLike")
def cast(node: OnnxNode, x: Value, like: Value | None = None) -> Value:
    dtype = node.dtype("to") if like is None else like.dtype
    node.ignore("saturate", "round_mode")  # They concern only some of the float8 types.
    if dtype == x.dtype:
        return x
    if STRING in (dtype, x.dtype):
        run = partial(_cast_text, dtype)
        return host_node("Cast", node.opset, [x], TensorType(dtype, x.shape), run, to=ONNX_TYPES[dtype])
    saturate = node.flag("saturate", True)
    if dtype == POWERS_OF_TWO:
        return _power_of_two(x, node.choice("round_mode", *ROUNDING_CARRIES), saturate)
    if is_float(dtype) and dtype.name.startswith("float8") and saturate:
        largest = float(ml_dtypes.finfo(dtype).max)
        x = ops.clip(x if x.dtype == np.float64 else ops.as_dtype(x, np.float32), -largest, largest)
    if is_float(x.dtype) and dtype.name in ("int4", "uint4", "int2", "uint2"):
        x = ops.cast(x, dtype=np.int32)  # Out of range is undefined. These wrap, as ml_dtypes 0.6 does.
    return ops.cast(x, dtype=dtype)


def _power_of_two(x: Value, mode: str, saturate: bool) -> Value:
    x = ops.as_dtype(x, np.float32)
    bits = ops.bitcast(x, dtype=np.uint32) & (2**31 - 1)
    exponent = ops.shift_right(bits + ROUNDING_CARRIES[mode], 23)
    # The smallest result, 2**-127, is a subnormal float32, so it is not where the exponent changes.
    smallest = {"up": 2**22, "down": 0, "nearest": 3 * 2**21 - 1}[mode]
    exponent = ops.where(bits <= smallest, 0, exponent)
    if saturate:
        exponent = ops.where(ops.is_nan(x), 255, ops.minimum(exponent, 254))
    else:
        exponent = ops.where((bits < 2**22) | ops.is_nan(x), 255, exponent)
    return ops.bitcast(ops.cast(exponent, dtype=np.uint8), dtype=POWERS_OF_TWO)


def _cast_text(dtype: DType, x: Array) -> list[Array]:
    if dtype == STRING:
        spellings = {"nan": "NaN", "inf": "INF", "-inf": "-INF", "True": "1", "False": "0"}
        return [np.array([spellings.get(str(item), str(item)) for item in x.flat], STRING).reshape(x.shape)]
    try:
        numbers = [int(text) if text.lstrip("+-").isdigit() and dtype.kind in "iu" else float(text) for text in x.flat]
        return [np.array(numbers, dtype).reshape(x.shape)]
    except (AttributeError, OverflowError, ValueError) as problem:
        raise InputError(f"the text is no {dtype.name}: {problem}") from None


@converts("BitCast")
def bitcast(node: OnnxNode, x: Value) -> Value:
    return ops.bitcast(x, dtype=node.dtype("to"))
