"""What Triton's interpreter lacks, under the names that kernels use, so that it runs the same source as a GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from fusewright.ir import Array


def _like(data: Array, model: tl.tensor) -> tl.tensor:
    return tl.tensor(TensorHandle(data.astype(model.handle.data.dtype), model.dtype), model.type)


class Libdevice:
    """CUDA's mathematics library. NumPy has its functions by the same names, but for `erf`."""

    def __getattr__(self, name: str) -> Callable[..., tl.tensor]:
        function = np.vectorize(math.erf) if name == "erf" else getattr(np, name)

        def call(*operands: tl.tensor) -> tl.tensor:
            operands = tl.broadcast(*operands) if len(operands) > 1 else operands
            return _like(function(*(operand.handle.data for operand in operands)), operands[0])

        return call


def _range(count: tl.tensor) -> Iterator[tl.tensor]:
    """The interpreter's own takes no bound that is computed."""
    return (tl.full((), number, count.dtype) for number in range(count.handle.data.item()))


def _cast(x: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    """The interpreter's own does not round to the nearest bfloat16."""
    if x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    if dtype != tl.bfloat16:
        return x.to(dtype)
    bits = x.handle.data.astype(ml_dtypes.bfloat16).view(np.uint16)
    return tl.tensor(TensorHandle(bits, dtype), x.type.with_element_ty(dtype))


def _dot(a: tl.tensor, b: tl.tensor, addend: tl.tensor, input_precision: str) -> tl.tensor:
    """The interpreter's own multiplies the bits of bfloat16 as if they were integers."""
    return tl.dot(_cast(a, tl.float32), _cast(b, tl.float32), addend, input_precision=input_precision)


NAMES = {
    "libdevice": Libdevice(),
    "range": _range,
    "cast": _cast,
    "dot": _dot,
    "gdc_wait": lambda: None,
    "gdc_launch_dependents": lambda: None,
}
