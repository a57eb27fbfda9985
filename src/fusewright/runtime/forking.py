"""Makes `os.fork` wait until no other thread is compiling.

A child has only the thread that forked. Whatever the others held stays locked for good: LLVM's lock, a module that
was being imported, a cached property that was being computed. The child's first compile would wait for ever.
"""

from __future__ import annotations

# Handlers run before a fork in the reverse of the order in which they were registered. This module's and logging's
# take locks that a compile needs, so they must be registered first, and so run after the wait.
import concurrent.futures.thread  # noqa: F401
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


class _ForkBarrier:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._compiling: set[int] = set()
        self._forking: list[int] = []
        self._held = ExitStack()

    @contextmanager
    def delaying_forks(self) -> Iterator[None]:
        thread = threading.get_ident()
        if thread in self._compiling:
            yield
            return
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._forking)
                self._compiling.add(thread)
            yield
        finally:
            with self._changed:
                self._compiling.discard(thread)
                self._changed.notify_all()

    def before_fork(self) -> None:
        self._changed.acquire()
        self._forking.append(threading.get_ident())
        self._changed.wait_for(lambda: self._compiling.issubset(self._forking))
        # A model that is dropped calls LLVM too, from any thread.
        if library := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None):
            self._held.enter_context(library._lock)

    def in_parent(self) -> None:
        self._held.close()
        self._forking.remove(threading.get_ident())
        self._changed.notify_all()
        self._changed.release()

    def in_child(self) -> None:
        self._held.close()
        self._changed, self._forking = threading.Condition(), []
        self._compiling &= {threading.get_ident()}


_barrier = _ForkBarrier()
delaying_forks = _barrier.delaying_forks
"""A context manager, or with `()` a decorator, for work that a fork must not interrupt."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_barrier.before_fork, after_in_parent=_barrier.in_parent, after_in_child=_barrier.in_child
    )
