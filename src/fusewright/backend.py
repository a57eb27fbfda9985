"""ONNX's standard backend interface, through which ONNX's own test runner can drive any target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from fusewright import api
from fusewright.errors import Error
from fusewright.ir import Array
from fusewright.targets.model import Model


class PreparedModel(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", list(model.outputs))

    def run(self, inputs: Mapping[str, Array] | Sequence[Array] | Array, **options: object) -> tuple[Array, ...]:
        """Run on a dict, a list in the model's order, or a lone array. The results go by position or by name."""
        if not isinstance(inputs, Mapping):
            listed = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(listed) > len(self.model.inputs):
                raise Error(f"the model's inputs are {list(self.model.inputs)}, but it got {len(listed)} arrays")
            inputs = dict(zip(self.model.inputs, listed, strict=False))
        return self._outputs(*self.model.run(inputs).values())


class Backend(base.Backend):
    """Keyword arguments are those of `fusewright.compile`. The device picks the target, unless one is named."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.upper().partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        options = {"target": device.lower().partition(":")[0], "state": False, **options}
        return PreparedModel(api.compile(model, **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Sequence[Array],
        device: str = "CPU",
        outputs_info: object = None,
        **options: Any,
    ) -> tuple[Array, ...]:
        opset = onnx.helper.make_opsetid(node.domain, options.pop("opset_version", onnx.defs.onnx_opset_version()))
        feed = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        ports = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feed.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", ports, results), opset_imports=[opset])
        return cls.prepare(model, device, **options).run(feed)


prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
supports_device, is_compatible = Backend.supports_device, Backend.is_compatible
