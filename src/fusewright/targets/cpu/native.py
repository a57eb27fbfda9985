"""Loads an executable, and serves what generated code asks of Python: memory, conversions and errors."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fusewright.errors import Error, InputError
from fusewright.ir import Array, TensorType
from fusewright.ir.types import LARGEST_TENSOR_BYTES
from fusewright.machine import host
from fusewright.targets.cpu import fingerprints, memory
from fusewright.targets.cpu.engine import Engine
from fusewright.targets.cpu.interface import SCRATCH_REGIONS, Executable, Status, Table, Word
from fusewright.targets.cpu.outputs import Lender
from fusewright.targets.cpu.threads import POOL
from fusewright.targets.model import Model

NEW_FROM_DESCRIPTOR = 94
"""The place of `PyArray_NewFromDescr` in NumPy's table of C functions."""
ONE_ARGUMENT = 8


class Workspace:
    """The memory of one call at a time."""

    def __init__(self, regions: int, messages: list[str], threads: int) -> None:
        self.words = words = np.zeros(Word.REGIONS + 2 * (SCRATCH_REGIONS + regions), np.int64)
        self.regions: dict[int, Array] = {}
        held = self.regions

        # Closures rather than methods, so that no cycle keeps the memory after the model has gone.
        def grow() -> None:
            region, size = int(words[Word.FIRST]), int(words[Word.SECOND])
            old = held.get(region, np.zeros(0, np.uint8))
            try:
                if not 0 <= size <= 4 * LARGEST_TENSOR_BYTES:
                    raise MemoryError
                held[region] = new = memory.allocate(max(size + 1, len(old) * 3 // 2))
            except (MemoryError, OSError):
                raise InputError(
                    f"these inputs need {size / 2**30:.1f} GiB of working memory, which cannot be had"
                ) from None
            new[: len(old)] = old
            words[Word.REGIONS + 2 * region :][:2] = new.ctypes.data, len(new)

        def fail() -> None:
            message, first, second = messages[words[Word.MESSAGE]], str(words[Word.FIRST]), str(words[Word.SECOND])
            if words[Word.STATUS] == Status.BAD_INDEX:
                message += ": the index \1 is out of range for an axis of length \2"
            raise InputError(message.replace("\1", first).replace("\2", second))

        self._callbacks, words[Word.THREADS] = (grow, fail), threads
        words[[Word.POOL, Word.GROW, Word.RAISE]] = POOL.words.ctypes.data, id(grow), id(fail)


class MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class Instance(np.ndarray):
    """The entry's table. `kept` holds all that its words point to."""

    kept: Any


def _array_constructor() -> int:
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    return unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(np._core.multiarray._ARRAY_API, None)[NEW_FROM_DESCRIPTOR]  # type: ignore[attr-defined]


class NativeModel(Model):
    """A model whose `run` is generated code."""

    def __init__(self, executable: Executable, threads: int) -> None:
        self.executable, self.threads = executable, threads
        self.workspaces: list[Workspace] = []
        signature, machine, workspaces = executable.signature, executable.machine, self.workspaces
        graph = signature.graph()

        def new_workspace() -> int:
            workspaces.append(workspace := Workspace(executable.regions, executable.messages, threads))
            return workspace.words.ctypes.data

        def prepare(feed: Any) -> tuple[Array, ...]:
            from fusewright.evaluate import prepare_inputs  # Plain arrays never come here, and it imports every op.

            POOL.grow(threads, engine)  # A fork leaves no threads.
            arrays, _ = prepare_inputs(graph, feed)
            return tuple(array.view(value.dtype.type) for array, value in zip(arrays, graph.inputs, strict=True))

        def refuse(arrays: tuple[Array, ...]) -> None:
            shapes = ", ".join(
                f"{name!r} of shape {list(array.shape)}" for name, array in zip(signature.inputs, arrays, strict=True)
            )
            raise InputError(f"with {shapes}, a tensor would be past the limit of {LARGEST_TENSOR_BYTES >> 30} GiB")

        objects: list[Any] = [
            new_workspace,
            Lender(2 * len(signature.outputs)),
            refuse,
            prepare,
            lambda arrays: prepare(signature.name(arrays)),
        ]
        for name, type in (*signature.inputs.items(), *signature.outputs.items()):
            assert isinstance(type, TensorType)
            objects += [name, np.dtype(type.dtype.type)]
        addresses = [
            0,
            executable.weights.ctypes.data,
            POOL.words.ctypes.data,
            id(np.ndarray),
            id(dict),
            _array_constructor(),
            threads,
        ]
        assert len(addresses) == Table.NEW_WORKSPACE
        instance, engine = (
            np.array([*addresses, *map(id, objects)], np.int64).view(Instance),
            Engine(machine, executable.objects),
        )
        definitions = [
            MethodDefinition(b"run", engine.address(name), ONE_ARGUMENT) for name in ("run_named", "run_positional")
        ]
        instance.kept = objects, engine, definitions
        wrap = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
            ("PyCFunction_NewEx", ctypes.pythonapi)
        )
        run, self._run_positional = (wrap(ctypes.addressof(definition), instance, None) for definition in definitions)
        super().__init__(signature, partial(_with_defaults, run, signature.defaults) if signature.defaults else run)
        POOL.grow(threads, engine)

    _run_positional: Callable[[tuple[Any, ...]], Any]

    def __call__(self, *arrays: Any) -> Any:
        return self._run_positional(arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.executable, self.threads, fingerprints.of_own_source())


def _with_defaults(run: Callable[[Any], Any], defaults: dict[str, Array], feed: Any) -> Any:
    """Generated code takes a feed directly only if it is complete."""
    return run(defaults | feed if type(feed) is dict else feed)


def _restore(executable: Executable, threads: int, source: object) -> NativeModel:
    if source != fingerprints.of_own_source():
        raise Error("this model was pickled by another version of Fusewright; compile it again")
    here, there = host(), executable.machine
    missing = [name[1:] for name in there.features.split(",") if name.startswith("+") and not here.has(name[1:])]
    if here.triple != there.triple or missing:
        raise Error(
            f"this model was compiled for {there.processor}, whose code this processor cannot run; compile it here"
        )
    weights, executable.weights = executable.weights, memory.allocate(len(executable.weights))
    executable.weights[:] = weights
    return NativeModel(executable, threads)
