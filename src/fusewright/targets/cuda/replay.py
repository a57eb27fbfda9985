"""A program's memory and launches for one set of sizes."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fusewright.errors import GraphError, InputError
from fusewright.evaluate.sizes import Sizes, check_requirements
from fusewright.ir import Array, Value
from fusewright.ir.attributes import substitute_in
from fusewright.ir.dimensions import substitute
from fusewright.lower import Program, Step
from fusewright.targets.cuda.compiling import ALIGNMENT
from fusewright.targets.cuda.devices import Device, Launch, bytes_of
from fusewright.targets.cuda.generation import KernelSource

MOST_REDIRECTIONS = 4
"""Changing a launch in a CUDA graph takes about a quarter of the time of starting a copy."""


class LoadedStep(NamedTuple):
    step: Step
    source: KernelSource
    tables: list[torch.Tensor]


class Port:
    """An input or an output. It has `memory` of its own, but a few launches can use a caller's tensor instead."""

    def __init__(self, value: Value, sizes: Sizes, memory: torch.Tensor, uses: list[tuple[int, int]]) -> None:
        self.shape = tuple(int(substitute(size, sizes)) for size in value.shape)
        self.dtype, self.memory = value.dtype, memory
        self.dtype_name = value.dtype.name  # NumPy takes microseconds to spell it.
        self.uses = uses if len(uses) <= MOST_REDIRECTIONS else []
        """Each is the number of a launch, and the position of an argument."""

    def as_tensor(self) -> torch.Tensor:
        return self.memory.view(getattr(torch, self.dtype_name)).view(self.shape)

    def as_array(self) -> Array:
        result = np.empty(self.shape, self.dtype)
        bytes_of(result).copy_(self.memory)
        return result


class Replay:
    def __init__(
        self,
        program: Program,
        steps: Sequence[LoadedStep],
        weights: Mapping[Value, torch.Tensor],
        device: Device,
        sizes: Sizes,
    ) -> None:
        graph, self._device = program.graph, device
        check_requirements(graph, program.requirements, sizes)
        try:
            types = {value.type for node in graph.nodes for value in node.outputs} | {x.type for x in graph.inputs}
            fixed_types = {type: substitute_in(type, sizes) for type in types}
        except GraphError as problem:
            raise InputError(f"these inputs make a tensor that cannot exist: {problem}") from None
        blocks = program.arena(sizes)
        arena = device.allocate(max((block.offset + block.bytes for block in blocks), default=0))
        self._memory = memory = {
            **weights,
            **{value: device.allocate(fixed_types[value.type].bytes) for value in graph.inputs},
            **{block.value: arena[block.offset : block.offset + block.bytes] for block in blocks},
        }
        self._checked = [loaded.step for loaded in steps if loaded.source.can_fail]
        # Kernels can write to pinned host memory, so looking for a failure needs no copy.
        failures = torch.zeros((len(self._checked) + 1, 2), dtype=torch.int64, pin_memory=device.place.type == "cuda")
        self._failures = failures.numpy()
        results = [*graph.outputs.values()]
        uses: dict[Value, list[tuple[int, int]]] = {value: [] for value in (*graph.inputs, *results)}
        launches: list[Launch] = []
        reported = 0
        for step, source, tables in steps:
            values, programs = (*step.inputs, *step.outputs), int(substitute(source.programs, sizes))
            pointers = [*(memory[value] for value in values), *tables, failures[reported]]
            reported += source.can_fail
            for number in range(int(substitute(source.launches, sizes)) if programs else 0):
                for position, value in enumerate(values):
                    uses.get(value, []).append((len(launches), position))
                launches.append(Launch(source, programs, [*pointers], [*(sizes[x] for x in source.symbols), number]))
        self.queue = device.queue(launches)
        # What is an output and also something else stays in the model's own memory.
        for value in results:
            if value in graph.inputs or value in weights or results.count(value) > 1:
                uses[value] = []
        self._inputs = {value.name: Port(value, sizes, memory[value], uses[value]) for value in graph.inputs}
        self._outputs = {name: Port(value, sizes, memory[value], uses[value]) for name, value in graph.outputs.items()}

    def _redirect(self, port: Port, memory: torch.Tensor) -> None:
        for launch, position in port.uses:
            self.queue.redirect(launch, position, memory)

    def _launch(self, feed: Mapping[str, Array | torch.Tensor]) -> None:
        for name, port in self._inputs.items():
            given, memory = feed[name], port.memory
            if not isinstance(given, torch.Tensor):
                memory.copy_(bytes_of(given))
            elif port.uses and self._can_read(given):
                memory = given
            else:
                port.as_tensor().copy_(given.detach())
            self._redirect(port, memory)
        self.queue.run()
        if self._checked and self._failures.any():
            self._report_failure()

    def _can_read(self, tensor: torch.Tensor) -> bool:
        plain = tensor.is_contiguous() and not tensor.is_neg() and tensor.data_ptr() % ALIGNMENT == 0
        return plain and tensor.device == self._device.place

    def run(self, feed: Mapping[str, Array | torch.Tensor], on_device: Container[str]) -> dict[str, Any]:
        """The outputs that `on_device` names are new tensors, and the others are new NumPy arrays."""
        tensors = {}
        for name, port in self._outputs.items():
            if name in on_device:
                dtype = getattr(torch, port.dtype_name)
                tensors[name] = torch.empty(port.shape, dtype=dtype, device=self._device.place)
            self._redirect(port, tensors.get(name, port.memory))
        self._launch(feed)
        if copied := [name for name in tensors if not self._outputs[name].uses]:
            for name in copied:
                tensors[name].copy_(self._outputs[name].as_tensor())
            self._device.wait()
        return {name: tensors[name] if name in tensors else port.as_array() for name, port in self._outputs.items()}

    def _report_failure(self) -> None:
        reports = self._failures.tolist()
        self._failures[:] = 0
        for step, (index, length_and_one) in zip(self._checked, reports, strict=False):
            if length_and_one:
                culprits = " or ".join(node.label for node in step.nodes if "indices" in node.op.input_names)
                length = length_and_one - 1
                raise InputError(f"{culprits}: the index {index} is out of range for an axis of length {length}")
