"""The samples of a calibration, and compiled models that show a graph's values on them."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fusewright.errors import InputError
from fusewright.evaluate import prepare_inputs
from fusewright.ir import Array, Graph, Value, is_float
from fusewright.machine import host
from fusewright.targets.cpu.building import build
from fusewright.targets.model import Options
from fusewright.targets.progress import progress

Feed: TypeAlias = Mapping[str, ArrayLike]
Observer: TypeAlias = Callable[[Feed], dict[Value, Array]]


def observer(graph: Graph, values: Iterable[Value]) -> Observer:
    """A function that runs the graph on the CPU target, and gives these of its values. State is an ordinary input."""
    outputs = {f"observed_{position}": value for position, value in enumerate(dict.fromkeys(values))}
    if not outputs:
        return lambda feed: {}
    model = build(lambda: graph.replace(outputs=outputs, metadata={}), host(), Options(cache=False), cache_parts=False)
    return lambda feed: {outputs[name]: array for name, array in model.run(feed).items()}


class Samples:
    """Checked samples, kept in a temporary `file`, since they are read many times and may not fit in memory."""

    def __init__(self, graph: Graph, given: Iterable[Feed], file: IO[bytes]) -> None:
        self._file, self._offsets = file, list[int]()
        for sample in given:
            arguments = dict(zip((value.name for value in graph.inputs), prepare_inputs(graph, sample)[0], strict=True))
            for name, array in arguments.items():
                if isinstance(array, np.ndarray) and is_float(array.dtype) and np.isnan(array).any():
                    raise InputError(f"a sample of the input {name!r} holds NaN")
            self._offsets.append(file.tell())
            pickle.dump({name: arguments[name] for name in sample}, file)
        if not self._offsets:
            raise InputError("quantising needs at least one sample")

    def __len__(self) -> int:
        return len(self._offsets)

    def read(self, activity: str, most: int | None = None) -> Iterator[Feed]:
        """Each sample, or at `most` so many spread evenly, with a progress bar."""
        count = min(len(self), most or len(self))
        chosen: Sequence[int] = [self._offsets[number * len(self) // count] for number in range(count)]
        for offset in progress(chosen, activity):
            self._file.seek(offset)
            yield pickle.load(self._file)
