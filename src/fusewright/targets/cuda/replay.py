"""A program's memory and launches for one set of sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from fusewright.errors import GraphError, InputError
from fusewright.evaluate.sizes import Sizes, check_requirements
from fusewright.ir import Value
from fusewright.ir.attributes import substitute_in
from fusewright.ir.dimensions import substitute
from fusewright.lower import Program, Step
from fusewright.targets.cuda.devices import OPTIONS, Device
from fusewright.targets.cuda.generation import KernelSource


class LoadedStep(NamedTuple):
    step: Step
    source: KernelSource
    function: Any
    tables: list[torch.Tensor]


def _launch_all(launches: Sequence[Callable[[], None]]) -> None:
    for launch in launches:
        launch()


class Replay:
    """`memory` holds the bytes of each value, always at the same address."""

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
            self.types = {type: substitute_in(type, sizes) for type in types}
        except GraphError as problem:
            raise InputError(f"these inputs make a tensor that cannot exist: {problem}") from None
        blocks = program.arena(sizes)
        arena = device.allocate(max((block.offset + block.bytes for block in blocks), default=0))
        self.memory = {
            **weights,
            **{value: device.allocate(self.types[value.type].bytes) for value in graph.inputs},
            **{block.value: arena[block.offset : block.offset + block.bytes] for block in blocks},
        }
        self._checked = [loaded.step for loaded in steps if loaded.source.can_fail]
        self._failures = torch.zeros((len(self._checked) + 1, 2), dtype=torch.int64, device=device.place)
        self._launches: list[Callable[[], None]] = []
        reported = 0
        for step, source, function, tables in steps:
            memory = [
                *(self.memory[value] for value in (*step.inputs, *step.outputs)),
                *tables,
                self._failures[reported],
            ]
            reported += source.can_fail
            pairs = zip(memory, source.pointers.values(), strict=True)
            arguments = [*(typed(data, dtype.name) for data, dtype in pairs), *map(sizes.get, source.symbols)]
            if programs := substitute(source.programs, sizes):
                for launch in range(substitute(source.launches, sizes)):
                    self._launches.append(partial(function[(programs,)], *arguments, launch, **OPTIONS))
        self._replay: Callable[[], None] = partial(_launch_all, self._launches)
        self._runs = 0

    def run(self) -> None:
        """The first run compiles and loads kernels, which a capture may not. Sizes that never recur stop at that."""
        if self._runs == 1 and self._launches:
            self._replay = self._device.capture(self._replay)
        self._replay()
        self._runs += 1
        if self._checked:
            self._report_failure()

    def _report_failure(self) -> None:
        for step, (index, length_and_one) in zip(self._checked, self._failures.tolist(), strict=False):
            if length_and_one:
                self._failures.zero_()
                culprits = " or ".join(node.label for node in step.nodes if "indices" in node.op.input_names)
                length = length_and_one - 1
                raise InputError(f"{culprits}: the index {index} is out of range for an axis of length {length}")


def typed(data: torch.Tensor, dtype_name: str) -> torch.Tensor:
    return data.view(getattr(torch, dtype_name))
