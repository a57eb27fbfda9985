"""From the names of ONNX Runtime's types to dtypes."""

import numpy as np
import torch

from fusewright.onnxruntime.ports import ELEMENT_NAMES


def _dtype_name(ort_type: str) -> str:
    element = ort_type.removeprefix("tensor(").removesuffix(")")
    return next((name for name, spelling in ELEMENT_NAMES.items() if spelling == element), element)


class TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return np.dtype(_dtype_name(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> torch.dtype:
        return getattr(torch, _dtype_name(ort_type))
