"""A compiled model that runs on a device."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from fusewright.errors import InputError
from fusewright.evaluate import prepare_inputs
from fusewright.evaluate.sizes import bind_decided
from fusewright.ir import Array, Graph, Symbol
from fusewright.targets.cuda.device_state import DeviceState, empty_array_like
from fusewright.targets.cuda.devices import find_device
from fusewright.targets.cuda.generation import generate_all
from fusewright.targets.cuda.lowering import lower
from fusewright.targets.cuda.replay import LoadedStep, Replay
from fusewright.targets.model import Model, Options, Signature

KEPT_REPLAYS = 8

FixedSizes = tuple[tuple[Symbol, int], ...]


class CudaModel(Model):
    """`kernels` holds the Triton source of each distinct kernel. Calls on one model take turns."""

    def __init__(self, source: Graph, options: Options) -> None:
        super().__init__(Signature.of(source), self._run)
        device = find_device()
        gpu = replace(device.gpu, precision=options.precision)
        self.program = program = lower(source, gpu, options.skip)
        self._recipe, self._place, self._turn = (source, options), device.place, threading.Lock()
        sources = generate_all(program, gpu)
        self.kernels = list(dict.fromkeys(sources.values()))
        device.load(self.kernels)
        self._steps = [
            LoadedStep(step, kernel, [*map(device.upload, kernel.tables)]) for step, kernel in sources.items()
        ]
        graph = program.graph
        stored = {*graph.outputs.values(), *(value for step in sources for value in step.inputs)}
        weights = {value: device.upload(value.constant) for value in stored if value.constant is not None}
        build = partial(Replay, program, self._steps, weights, device)
        self.replay_for = lru_cache(KEPT_REPLAYS)(lambda sizes: build(dict(sizes)))
        self._sizes_follow_types = not any(value in graph.inputs for value in graph.sizes.values())
        self._last_checked: tuple[object, FixedSizes] = (None, ())
        plan = source.metadata.get("state_plan")
        self._state_outputs = self.outputs.keys() - plan.outputs.keys() if plan else set()

    def __reduce__(self) -> tuple[object, ...]:
        return CudaModel, self._recipe

    def _run(self, feed: Mapping[str, object]) -> dict[str, Any]:
        tensors = self._device_tensors(feed)
        # The checks take longer than a small model does, so they are not repeated for tensors of the same types.
        types = [(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]
        only_types_matter = self._sizes_follow_types and tensors and len(tensors) == len(feed) == len(self.inputs)
        checked_types, sizes = self._last_checked
        arrays: dict[str, Array] = {}
        if not only_types_matter or types != checked_types:
            arrays, sizes = self._check(feed, tensors)
            self._last_checked = (types if only_types_matter else None, sizes)
        with self._turn:
            replay = self.replay_for(sizes)
            if any(not isinstance(feed[name], DeviceState) for name in tensors):
                return replay.run(arrays | tensors, on_device=self.outputs)
            results = replay.run(arrays | tensors, on_device=self._state_outputs)
        return results | {name: DeviceState(results[name]) for name in self._state_outputs}

    def _check(
        self, feed: Mapping[str, object], tensors: Mapping[str, torch.Tensor]
    ) -> tuple[dict[str, Array], FixedSizes]:
        graph = self.program.graph
        if tensors:
            feed = {**feed, **{name: _stand_in(name, tensor) for name, tensor in tensors.items()}}
        arrays, sizes = prepare_inputs(graph, feed)
        given = dict(zip(self.inputs, arrays, strict=True))
        for value in filter(None, graph.sizes.values()):
            data = tensors.get(value.name, given[value.name]) if value in graph.inputs else value.constant
            bind_decided(graph, value, data, sizes)
        return given, tuple(sizes.items())

    def _device_tensors(self, feed: object) -> dict[str, torch.Tensor]:
        """The inputs that are on this model's kind of device already."""
        tensors = {}
        for name, item in feed.items() if isinstance(feed, Mapping) else ():
            if isinstance(item, DeviceState):
                item = item.tensor
            elif not isinstance(item, (torch.Tensor, np.ndarray)) and hasattr(item, "__dlpack__"):
                item = torch.from_dlpack(item)
            if isinstance(item, torch.Tensor) and (item.is_cuda or item.device == self._place):
                tensors[name] = item
        return tensors


def _stand_in(name: str, tensor: torch.Tensor) -> Array:
    """An array of the tensor's type, to be checked in its place. Its pages are never touched."""
    try:
        return empty_array_like(tensor)
    except TypeError:
        raise InputError(f"the input {name!r} has the dtype {tensor.dtype}, which no model takes") from None
