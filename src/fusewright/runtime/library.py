"""The compiled runtime in this process, with the thread pool that all of its models share."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.runtime.layout import MAILBOX_WORDS, MOST_THREADS, POOL_BYTES, Mail
from fusewright.runtime.linking import Linked
from fusewright.runtime.memory import allocate

FOR_MODELS = (
    "share",
    "grow_region",
    "reserve_scratch",
    "report_failure",
    "report_index",
    "explain_index",
    "read_clock",
)
FOR_PYTHON = (
    *("run_named", "run_positional", "poll_signals"),
    *("allocate_pages", "release_pages", "free_workspaces", "count_threads"),
)
ONE_ARGUMENT = 8
NEW_FROM_DESCRIPTOR = 94
"""The place of `PyArray_NewFromDescr` in NumPy's table of C functions."""


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class Library:
    def __init__(self, code: bytes) -> None:
        self.code = code
        self._linked = Linked([code], FOR_MODELS + FOR_PYTHON)
        self.addresses = addresses = self._linked.addresses
        self.for_models = {name: addresses[name] for name in FOR_MODELS}
        self.allocator = addresses["allocate_pages"], addresses["release_pages"]
        """The functions that get and free the regions of models that are loaded from now on."""
        self.pool = allocate(POOL_BYTES, huge_pages=False)
        self.free_workspaces = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(addresses["free_workspaces"])
        self._count = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)(addresses["count_threads"])
        self._methods = [_MethodDefinition(b"run", addresses[name], ONE_ARGUMENT) for name in FOR_PYTHON[:2]]
        unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
        numpy_functions = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(np._core.multiarray._ARRAY_API, None)  # type: ignore[attr-defined]
        self.new_array: int = numpy_functions[NEW_FROM_DESCRIPTOR]
        # The pool's threads outlive the interpreter, so their code and mailboxes must never be freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_threads)

    def _forget_threads(self) -> None:
        started = self.pool.view(np.int64)[Mail.STARTED]
        self.pool[: 8 * MAILBOX_WORDS * (started + 2)] = 0

    def count_threads(self, wanted: int | None = None, root: bytes = b"") -> int:
        """As many as `wanted` if there are processors for them, and by default one for each core."""
        count: int = self._count(min(wanted or 0, MOST_THREADS), root)
        return count

    def entries(self, table: object) -> list[Callable[..., Any]]:
        """Python functions that run the model of a `Table`: on a dict, and on a tuple."""
        prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        bind = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
        return [bind(ctypes.addressof(method), table, None) for method in self._methods]


_loaded: list[Library] = []


def loaded_library() -> Library | None:
    return _loaded[0] if _loaded else None


def process_library(code: Callable[[], bytes]) -> Library:
    """The one that this process uses. The first call links the object file that `code` gives."""
    if not _loaded:
        _loaded.append(Library(code()))
    return _loaded[0]
