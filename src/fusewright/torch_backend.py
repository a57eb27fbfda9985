"""`torch.compile(module, backend="fusewright")`, for inference on the CPU."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import torch

from fusewright import api
from fusewright.errors import Error, UnsupportedError
from fusewright.frontends.pytorch_layers import SpelledOut
from fusewright.ir import Array, Graph
from fusewright.targets.model import Model
from fusewright.transforms.gradients.named_weights import inputs_as_weights

MOST_FREEZES = 3
"""Weights that have changed this often will change again, so they become inputs."""
MOST_VARIANTS = 8
WATCHED_ELEMENTS = 32


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: Any = None,
) -> Callable[..., Any]:
    """`options` are those of `fusewright.compile`, and `freeze=True`, which compiles the weights in."""
    return Region(module, example_inputs, dict(options or {}))


class Region:
    """One graph that PyTorch has captured. Its arguments are the inputs, the weights and some sizes, in any order."""

    def __init__(self, module: torch.fx.GraphModule, examples: Sequence[Any], options: dict[str, Any]) -> None:
        self.module, self.freeze, self.options = module, options.pop("freeze", False), options
        parameters = module.graph.find_nodes(op="placeholder")
        self.traced = [node.meta.get("example_value") for node in parameters]
        self.tensors = [
            place
            for place, (item, node) in enumerate(zip(examples, parameters, strict=True))
            if isinstance(item, torch.Tensor) and not _is_wrapped_float(item, node)
        ]
        if devices := {str(examples[place].device) for place in self.tensors} - {"cpu"}:
            raise UnsupportedError(f"the backend takes tensors on the CPU, not on {', '.join(sorted(devices))}")
        self.written = [place for place in self.tensors if self.traced[place]._version]
        self.weights = [place for place in self.tensors if _is_weight(examples[place]) and place not in self.written]
        self.free_axes = {
            (place, axis): str(size)
            for place in self.tensors
            for axis, size in enumerate(self.traced[place].shape)
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number
        }
        axis_of = {size: where for where, size in self.free_axes.items()}
        numbers = {place: str(item) for place, item in enumerate(self.traced) if place not in self.tensors}
        self.sizes = {place: axis_of[size] for place, size in numbers.items() if size in axis_of}
        """The arguments that repeat a tensor's size, each with that tensor's place and the axis."""
        self.settings = [place for place in numbers if place not in self.sizes]
        self.variants: list[Variant] = []
        self.given_up = False

    def __call__(self, *arguments: Any) -> Sequence[torch.Tensor]:
        if torch.is_grad_enabled() and any(arguments[place].requires_grad for place in self.tensors):
            return WithoutGradient.apply(self._run, *arguments)
        return self._run(*arguments)

    def _run(self, *arguments: Any) -> tuple[torch.Tensor, ...]:
        variant = next((variant for variant in self.variants if variant.suits(arguments)), None)
        if variant is None and (variant := self._new_variant(arguments)) is None:
            return tuple(self.module(*arguments))
        results = [_as_tensor(array) for array in variant.run(arguments)]
        for place in reversed(self.written):
            arguments[place].copy_(results.pop())
        return tuple(results)

    def _new_variant(self, arguments: Sequence[Any]) -> Variant | None:
        """What cannot be compiled is left to PyTorch, as its own backend would leave it."""
        if self.given_up:
            return None
        try:
            if len(self.variants) == MOST_VARIANTS:
                raise UnsupportedError("a number or a size that must be fixed keeps changing")
            self.variants.append(Variant(self, arguments))
        except Error as problem:
            if self.options.get("strict") or type(problem) is Error:  # That is a mistake in the options.
                raise
            warnings.warn(f"PyTorch will run a part of this model itself: {problem}", stacklevel=2)
            self.given_up = True
            return None
        return self.variants[-1]

    def numbers(self, arguments: Sequence[Any]) -> list[Any]:
        given = (arguments[place] for place in self.settings)
        return [item.item() if isinstance(item, torch.Tensor) else item for item in given]

    def export(self, arguments: Sequence[Any]) -> Graph:
        """A graph from the tensors to the outputs, then to the new contents of the tensors that are written."""
        region, numbers = self, dict(zip(self.settings, self.numbers(arguments), strict=True))

        class Pure(torch.nn.Module):
            def forward(self, tensors: list[torch.Tensor]) -> Any:
                given = {**dict(enumerate(arguments)), **dict(zip(region.tensors, tensors, strict=True))}
                given |= {place: given[place].clone() for place in region.written}
                given |= {place: given[holder].shape[axis] for place, (holder, axis) in region.sizes.items()}
                for place in region.settings:
                    if isinstance(given[place], torch.Tensor):
                        given[place] = SimpleNamespace(item=numbers[place].__float__)
                with SpelledOut():
                    results = (*region.module(*given.values()), *(given[place] for place in region.written))
                return [result.clone() for result in results]  # The exporter would merge equal outputs.

        shapes = [
            {axis: torch.export.Dim.AUTO for holder, axis in self.free_axes if holder == place}
            for place in self.tensors
        ]
        with torch.no_grad():
            tensors = [arguments[place].detach().contiguous() for place in self.tensors]
            try:
                program = torch.export.export(Pure(), (tensors,), dynamic_shapes=(shapes,), strict=False)
            except Exception as problem:  # Its errors share no narrower base.
                raise UnsupportedError(f"torch.export failed: {str(problem).partition(chr(10))[0]}") from problem
            return api.load(program)


class Variant:
    """A region compiled for these settings, and for those free sizes that the exporter had to fix."""

    def __init__(self, region: Region, arguments: Sequence[Any]) -> None:
        self.region, self.graph = region, region.export(arguments)
        self.inputs = dict(zip(region.tensors, self.graph.inputs, strict=True))
        self.numbers = region.numbers(arguments)
        sizes = ((place, axis, self.inputs[place].shape[axis]) for place, axis in region.free_axes)
        self.fixed = [(place, axis, size) for place, axis, size in sizes if isinstance(size, int)]
        self.freezes_left = MOST_FREEZES * region.freeze
        self.compiled = self._compile(arguments)

    def suits(self, arguments: Sequence[Any]) -> bool:
        return self.region.numbers(arguments) == self.numbers and all(
            arguments[place].shape[axis] == size for place, axis, size in self.fixed
        )

    def run(self, arguments: Sequence[Any]) -> Any:
        model, fed, frozen = self.compiled
        if not all(weight.is_still(arguments[place]) for place, weight in frozen.items()):
            model, fed, frozen = self.compiled = self._compile(arguments)
        return model.run({name: _as_array(arguments[place]) for name, place in fed.items()}).values()

    def _compile(self, arguments: Sequence[Any]) -> tuple[Model, dict[str, int], dict[int, Frozen]]:
        varying = {place for place, _ in self.region.free_axes}
        frozen = {
            place: Frozen(arguments[place])
            for place in self.region.weights
            if self.freezes_left > 0 and place not in varying
        }
        self.freezes_left -= 1
        arrays = {self.inputs[place].name: _as_array(arguments[place]) for place in frozen}
        graph = inputs_as_weights(self.graph.replace(defaults=arrays), arrays)
        fed = {value.name: place for place, value in self.inputs.items() if place not in frozen}
        return api.compile(graph, **self.region.options), fed, frozen


class Frozen:
    """A weight as it was compiled in. Writes through `.data` go uncounted, so some elements are watched too."""

    def __init__(self, tensor: torch.Tensor) -> None:
        array = _as_array(tensor)
        flat = array.ravel("K")
        self.watched = flat[:: flat.size // WATCHED_ELEMENTS | 1] if np.may_share_memory(flat, array) else array
        self.state = self._state(tensor)

    def _state(self, tensor: torch.Tensor) -> Any:
        return tensor.data_ptr(), tensor.is_inference() or tensor._version, self.watched.tobytes()

    def is_still(self, tensor: torch.Tensor) -> bool:
        return self._state(tensor) == self.state


class WithoutGradient(torch.autograd.Function):
    """Without this, a backward pass would leave the region's weights out in silence."""

    @staticmethod
    def forward(context: Any, run: Callable[..., Any], *arguments: Any) -> Any:
        return run(*arguments)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise Error('backend="fusewright" is for inference, and gives no gradients')


def _is_wrapped_float(tensor: torch.Tensor, parameter: torch.fx.Node) -> bool:
    """PyTorch passes a Python float that may vary, such as an epsilon, as a tensor."""
    unwrapped = parameter.users and all(user.target == "item" for user in parameter.users)
    return bool(unwrapped) and tensor.dtype == torch.float64 and not tensor.ndim


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def _as_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def _as_tensor(array: Array) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
