"""What Triton's interpreter lacks, under the names that kernels use, so that it runs the same source as a GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle


def _like(data: Any, model: tl.tensor) -> tl.tensor:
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
    return (tl.full((), number, tl.int64) for number in range(count.handle.data.item()))


def _dot(a: tl.tensor, b: tl.tensor, addend: tl.tensor, **options: Any) -> tl.tensor:
    """The interpreter's own multiplies the bits of bfloat16 as if they were integers."""
    return tl.dot(a.to(tl.float32), b.to(tl.float32), addend, **options)


NAMES = {"libdevice": Libdevice(), "range": _range, "dot": _dot}
