"""The process's thread pool. It starts with the first model that needs it, and again after a fork."""

from __future__ import annotations

import ctypes
import os
import threading

import numpy as np

from fusewright.targets.cpu.engine import Engine
from fusewright.targets.cpu.interface import WORDS, Mail
from fusewright.targets.cpu.memory import allocate

MOST_THREADS = 4096


class Pool:
    def __init__(self) -> None:
        self.words = allocate(MOST_THREADS * WORDS * 8).view(np.int64)
        self._lock = threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_threads)

    def _forget_threads(self) -> None:
        self.words[: (self.words[Mail.STARTED] + 2) * WORDS], self._lock = 0, threading.Lock()

    def grow(self, threads: int, engine: Engine) -> None:
        """Starts threads in the engine's `serve`, until there are so many with the caller."""
        with self._lock:
            while (thread := int(self.words[Mail.STARTED]) + 1) < threads:
                # The thread outlives the interpreter, so its code and mailbox must never be freed.
                kept = engine, self.words
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
                serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(engine.address("serve"))
                lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
                ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 0)
                self.words[thread * WORDS + Mail.LOCK] = lock
                arguments = (self.words.ctypes.data, thread)
                threading.Thread(target=serve, args=arguments, name=f"fusewright-{thread}", daemon=True).start()
                self.words[Mail.STARTED] = thread


POOL = Pool()
