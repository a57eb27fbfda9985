"""A compiled part of a captured graph, which takes and gives tensors."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import fx

from fusewright import api, ops
from fusewright.errors import GraphError, InputError, UnsupportedError
from fusewright.frontends.pytorch.aten import read_aten
from fusewright.frontends.pytorch.tensors import as_array, as_tensor, memory_order
from fusewright.ir import Array, Graph, Value
from fusewright.ir.dimensions import LARGEST_SIZE
from fusewright.torch_backend.weights import Checksum, Sample
from fusewright.transforms.gradients.named_weights import inputs_as_weights

MOST_CHANGES = 3
LONG_SERVICE = 1000
"""After this many calls a compile has paid for itself, so a change does not count towards `MOST_CHANGES`."""
MOST_MODELS = 64
"""PyTorch calls one graph for every instance of a module, and each instance's weights need a model of their own."""

Arguments = Sequence[Any]


class Segment:
    """Compiles at its first call, when the weights are at hand. `weights` names the placeholders that hold them."""

    def __init__(self, module: fx.GraphModule, weights: Collection[str], options: Mapping[str, Any]) -> None:
        self.module, self.options = module, dict(options)
        self.freeze = self.options.pop("freeze", None)
        self.placeholders = module.graph.find_nodes(op="placeholder")
        self.weight_names = () if self.freeze is False else weights
        self.models: dict[tuple[int, ...], Frozen] = {}
        """By the addresses of the weights that they hold."""
        self.changes, self.given_up, self.lock = 0, False, threading.Lock()
        outputs = module.graph.output_node().all_input_nodes
        self.output_axes = [np.argsort(memory_order(node.meta["val"])).tolist() for node in outputs]

    @cached_property
    def graph(self) -> Graph:
        return read_aten(self.module)

    @cached_property
    def inputs(self) -> dict[int, Value]:
        """The graph's inputs, by their places among the arguments."""
        named = {value.name: value for value in self.graph.inputs}
        return {place: named[node.name] for place, node in enumerate(self.placeholders) if node.name in named}

    @cached_property
    def weights(self) -> list[int]:
        """The places of the weights to compile in. Reading a few rows of a table costs less than watching it all."""
        return [
            place
            for place, value in self.inputs.items()
            if value.name in self.weight_names and isinstance(value.size, int) and value.size
            if not _is_table(self.graph, value)
        ]

    @cached_property
    def input_axes(self) -> dict[int, tuple[int, ...]]:
        traced = {place: self.placeholders[place].meta["val"] for place in self.inputs}
        return {place: memory_order(item) for place, item in traced.items() if isinstance(item, torch.Tensor)}

    def array(self, arguments: Arguments, place: int) -> Array:
        if place in self.input_axes:
            return as_array(arguments[place]).transpose(self.input_axes[place])
        if isinstance(arguments[place], int) and abs(arguments[place]) > LARGEST_SIZE:
            raise InputError(f"{arguments[place]} is too large for a size")
        return np.array(arguments[place], self.inputs[place].dtype)

    def run(self, *arguments: object) -> Sequence[torch.Tensor]:
        try:
            if not self.given_up:
                arrays = self._model(arguments).run(arguments)
                return [as_tensor(array.transpose(axes)) for array, axes in zip(arrays, self.output_axes, strict=True)]
        except InputError:  # Such as an index out of range, for which callers expect PyTorch's own error.
            pass
        except (GraphError, UnsupportedError) as problem:
            if self.options.get("strict"):
                raise
            warnings.warn(f"PyTorch will run a part of this model itself: {problem}", stacklevel=2)
            self.given_up = True
        return self.module(*arguments)

    def _model(self, arguments: Arguments) -> Frozen:
        with self.lock:
            while True:
                weights = self.weights
                addresses = tuple([arguments[place].data_ptr() for place in weights])
                if addresses not in self.models and len(self.models) >= MOST_MODELS:
                    weights, addresses = [], ()
                if (model := self.models.get(addresses)) is None:
                    model = self.models[addresses] = Frozen(self, arguments, weights, addresses)
                elif changed := model.changed(arguments):
                    self.forget(addresses, changed)
                    continue
                return model

    def forget(self, addresses: tuple[int, ...], changed: Collection[int]) -> None:
        """Weights that keep changing become inputs: at first only they, and at the last change all."""
        model = self.models.pop(addresses, None)
        if model is not None and model.calls < LONG_SERVICE:
            self.changes += 1
            if self.changes >= MOST_CHANGES - 1:
                self.weights = [n for n in self.weights if n not in changed and self.changes < MOST_CHANGES]
                self.models.clear()


class Frozen:
    """A segment's model with one set of weights compiled in. It is forgotten when one of them is freed."""

    def __init__(self, segment: Segment, arguments: Arguments, weights: list[int], addresses: tuple[int, ...]) -> None:
        self.segment, self.calls = segment, 0
        watcher, threads = Sample if segment.freeze else Checksum, segment.options.get("threads")
        readers = {place: watcher(arguments[place], threads) for place in weights}
        self.watched = [(place, read, read(arguments[place])) for place, read in readers.items()]
        arrays = {segment.inputs[place].name: segment.array(arguments, place).copy() for place in weights}
        self.model = api.compile(inputs_as_weights(segment.graph.replace(defaults=arrays), arrays), **segment.options)
        self.fed = {value.name: place for place, value in segment.inputs.items() if place not in readers}
        self.storages = [
            weakref.ref(arguments[place].untyped_storage(), lambda _, place=place: segment.forget(addresses, [place]))  # type: ignore[misc]
            for place in weights
        ]

    def changed(self, arguments: Arguments) -> list[int]:
        return [place for place, read, state in self.watched if read(arguments[place]) != state]

    def run(self, arguments: Arguments) -> Collection[Array]:
        self.calls += 1
        return self.model.run({name: self.segment.array(arguments, place) for name, place in self.fed.items()}).values()


def _is_table(graph: Graph, value: Value) -> bool:
    return all(
        _is_table(graph, user.output) if user.op is ops.transpose else user.op is ops.gather and user.inputs[0] is value
        for user in graph.users.get(value, ())
    )
