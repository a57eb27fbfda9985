"""An executable, loaded into this process and callable from Python."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fusewright.errors import Error, InputError
from fusewright.ir import Array, TensorType
from fusewright.ir.types import LARGEST_TENSOR_BYTES
from fusewright.machine.detection import can_run
from fusewright.runtime import memory
from fusewright.runtime.forking import delaying_forks
from fusewright.runtime.layout import Table, Word
from fusewright.runtime.library import process_library
from fusewright.runtime.linking import Linked
from fusewright.runtime.output_memory import Lender
from fusewright.targets.cpu import fingerprints
from fusewright.targets.cpu.executable import Executable
from fusewright.targets.model import Model, Signature, checked_threads


class _Loaded:
    """A model's code, weights and workspaces. `words` describe them to the runtime."""

    def __init__(self, executable: Executable) -> None:
        self.words, self.weights = np.zeros(Word.BUSY, np.int64), executable.weights
        self.library = library = process_library(lambda: executable.runtime)
        self._free = partial(library.free_workspaces, self.words.ctypes.data)
        self._code = Linked(executable.objects, ["check_inputs", "run_model"], library.for_models)
        description = {
            Word.POOL: library.pool.ctypes.data,
            Word.WEIGHTS: self.weights.ctypes.data,
            Word.CHECK: self._code.addresses["check_inputs"],
            Word.RUN: self._code.addresses["run_model"],
            Word.ALLOCATE: library.allocator[0],
            Word.RELEASE: library.allocator[1],
            Word.POLL: library.addresses["poll_signals"],
            **executable.layout.offsets(),
        }
        self.words[list(description)] = list(description.values())

    def __del__(self) -> None:
        if hasattr(self, "_free"):
            self._free()


class _Table(np.ndarray):
    """The entry's words. `kept` holds all that they point to."""

    kept: object


def _converters(signature: Signature) -> dict[Table, Callable[..., object]]:
    """What the entry calls for inputs that it cannot take. None refers to the model, or it would never be freed."""
    graph = signature.graph()

    def prepare(feed: Mapping[str, object]) -> tuple[Array, ...]:
        from fusewright.evaluate import prepare_inputs  # Plain arrays never come here, and it imports every op.

        arrays, _ = prepare_inputs(graph, feed)
        return tuple(array.view(value.dtype.type) for array, value in zip(arrays, graph.inputs, strict=True))

    def refuse(arrays: tuple[Array, ...]) -> None:
        pairs = zip(signature.inputs, arrays, strict=True)
        shapes = ", ".join(f"{name!r} of shape {list(array.shape)}" for name, array in pairs)
        raise InputError(f"with {shapes}, a tensor would be past the limit of {LARGEST_TENSOR_BYTES >> 30} GiB")

    return {
        Table.REFUSE: refuse,
        Table.PREPARE_NAMED: prepare,
        Table.PREPARE_POSITIONAL: lambda arrays: prepare(signature.name(arrays)),
    }


class NativeModel(Model):
    """A model whose `run` is generated code. Unless `within_cores`, it takes `threads` as given."""

    @delaying_forks()
    def __init__(self, executable: Executable, threads: int | None = None, within_cores: bool = True) -> None:
        self.executable, self._loaded = executable, _Loaded(executable)
        self.threads = threads
        if threads and not within_cores:
            self._loaded.words[Word.THREADS] = threads
        signature = executable.signature
        run, self._run_positional = self._entries()
        super().__init__(signature, partial(_with_defaults, run, signature.defaults) if signature.defaults else run)

    @property
    def threads(self) -> int:
        return int(self._loaded.words[Word.THREADS])

    @threads.setter
    def threads(self, wanted: int | None) -> None:
        self._wanted_threads = checked_threads(wanted)
        self._loaded.words[Word.THREADS] = self._loaded.library.count_threads(self._wanted_threads)

    def _entries(self) -> list[Callable[..., Any]]:
        """Functions that run the model: on a dict, and on a tuple."""
        signature, layout, loaded = self.executable.signature, self.executable.layout, self._loaded
        objects: dict[int, object] = {
            Table.ARRAY_TYPE: np.ndarray,
            Table.DICT_TYPE: dict,
            Table.ERROR_TYPE: InputError,
            Table.LEND: Lender(2 * len(signature.outputs)),
        }
        objects.update(_converters(signature).items())
        for name, type in (*signature.inputs.items(), *signature.outputs.items()):
            assert isinstance(type, TensorType)
            word = max(objects) + 1
            objects[word], objects[word + 1] = name, np.dtype(type.dtype.type)
        numbers: dict[int, int] = {
            Table.MODEL: loaded.words.ctypes.data,
            Table.INPUT_COUNT: layout.inputs,
            Table.OUTPUT_COUNT: layout.outputs,
            Table.ENTRY_WORDS: layout.entry_words,
            Table.NEW_ARRAY: loaded.library.new_array,
            **{word: id(item) for word, item in objects.items()},
        }
        table = np.array([numbers[word] for word in range(len(numbers))], np.int64).view(_Table)
        table.kept = objects, loaded
        return loaded.library.entries(table)

    @property
    def workspace_count(self) -> int:
        """The most calls that have run at once, each of which has left its working memory for a later one."""
        count, following = 0, int(self._loaded.words[Word.NEXT])
        while following:
            count, following = count + 1, ctypes.c_int64.from_address(following + 8 * Word.NEXT).value
        return count

    def __call__(self, *arrays: object) -> Any:
        return self._run_positional(arrays)

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (self.executable, self._wanted_threads, fingerprints.of_runtime())


def _with_defaults(
    run: Callable[[object], dict[str, Array]], defaults: dict[str, Array], feed: object
) -> dict[str, Array]:
    """Generated code takes a feed directly only if it is complete."""
    return run(defaults | feed if type(feed) is dict else feed)


def _restore(executable: Executable, threads: int | None, runtime: object) -> NativeModel:
    if runtime != fingerprints.of_runtime():
        raise Error("this model was pickled by another version of Fusewright or of Python; compile it again")
    if not can_run(executable.machine):
        processor = executable.machine.processor
        raise Error(f"this model was compiled for {processor}, whose code this processor cannot run; compile it here")
    weights = memory.allocate(len(executable.weights))
    weights[:] = executable.weights
    return NativeModel(replace(executable, weights=weights), threads)
