"""A compiled model that runs on a device."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from fusewright.errors import InputError
from fusewright.evaluate import prepare_inputs
from fusewright.evaluate.sizes import bind_decided
from fusewright.ir import Array, Graph, TensorType
from fusewright.targets.cuda.devices import bytes_of, find_device, load_kernel
from fusewright.targets.cuda.generation import generate_all
from fusewright.targets.cuda.kernels.context import Gpu
from fusewright.targets.cuda.lowering import lower
from fusewright.targets.cuda.replay import LoadedStep, Replay, typed
from fusewright.targets.model import Model, Options, Signature

KEPT_REPLAYS = 8


class CudaModel(Model):
    """`kernels` holds the Triton source of each distinct kernel. Calls on one model take turns."""

    def __init__(self, source: Graph, options: Options) -> None:
        super().__init__(Signature.of(source), self._run)
        device, gpu = find_device(), Gpu(precision=options.precision)
        self.program = program = lower(source, gpu, options.skip)
        self._recipe, self._device, self._turn = (source, options), device, threading.Lock()
        sources = generate_all(program, gpu)
        self.kernels = list(dict.fromkeys(sources.values()))
        steps = [
            LoadedStep(step, kernel, load_kernel(kernel), [*map(device.upload, kernel.tables)])
            for step, kernel in sources.items()
        ]
        stored = {*program.graph.outputs.values(), *(value for step in sources for value in step.inputs)}
        weights = {value: device.upload(value.constant) for value in stored if value.constant is not None}
        build = partial(Replay, program, steps, weights, device)
        self.replay_for = lru_cache(KEPT_REPLAYS)(lambda sizes: build(dict(sizes)))

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaModel, self._recipe

    def _run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        graph, tensors = self.program.graph, self._device_tensors(feed)
        if tensors:
            feed = {**feed, **{name: _stand_in(name, tensor) for name, tensor in tensors.items()}}
        arrays, sizes = prepare_inputs(graph, feed)
        given = dict(zip(graph.inputs, arrays, strict=True))
        for value in filter(None, graph.sizes.values()):
            bind_decided(
                graph, value, tensors.get(value.name, given[value]) if value in given else value.constant, sizes
            )
        # Memory made in a caller's inference mode could not be written outside it.
        with self._turn, self._device.running(), torch.inference_mode(False):
            replay = self.replay_for(tuple(sizes.items()))
            for value, array in given.items():
                if value.name in tensors:
                    typed(replay.memory[value], value.dtype.name).view(array.shape).copy_(tensors[value.name])
                else:
                    replay.memory[value].copy_(bytes_of(array))
            replay.run()
            convert = _as_tensor if tensors else _as_array
            return {
                name: convert(replay.memory[value], replay.types[value.type]) for name, value in graph.outputs.items()
            }

    def _device_tensors(self, feed: Any) -> dict[str, torch.Tensor]:
        """The inputs that are on this model's kind of device already."""
        tensors = {}
        for name, item in feed.items() if isinstance(feed, Mapping) else ():
            if hasattr(item, "__dlpack__") and not isinstance(item, np.ndarray):
                tensors[name] = item.detach() if isinstance(item, torch.Tensor) else torch.from_dlpack(item)
        return {name: tensor for name, tensor in tensors.items() if tensor.device.type == self._device.place.type}


def _stand_in(name: str, tensor: torch.Tensor) -> Array:
    """An array of the tensor's type, to be checked in its place. Its pages are never touched."""
    try:
        return np.empty(tensor.shape, str(tensor.dtype).removeprefix("torch."))
    except TypeError:
        raise InputError(f"the input {name!r} has the dtype {tensor.dtype}, which no model takes") from None


def _as_array(data: torch.Tensor, type: TensorType) -> Array:
    result = np.empty(type.shape, type.dtype)  # type: ignore[type-var]
    bytes_of(result).copy_(data)
    return result


def _as_tensor(data: torch.Tensor, type: TensorType) -> torch.Tensor:
    return typed(data, type.dtype.name).view(type.shape).clone()  # type: ignore[arg-type]
