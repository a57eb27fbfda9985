"""The process's thread pool. Its threads wait, and share work, inside generated code.

Each thread has a mailbox of one cache line. A caller posts a job there, does its own part, helps with the others'
parts, and withdraws the job from any thread that has not begun. So a sleeping or descheduled thread delays nobody.
"""

from __future__ import annotations

import ctypes
import os
import threading
from enum import IntEnum
from typing import Any

import numpy as np

from fusewright.ir import Dimension
from fusewright.kernels.language import (
    INDEX,
    POINTER,
    VOID,
    Buffer,
    Effect,
    Expression,
    Function,
    Variable,
    at_least,
    call,
    define,
    emit,
    forever,
    leave,
    let,
    lift,
    loop,
    no_more_than,
    select,
    stop,
    when,
)
from fusewright.kernels.machine import Machine
from fusewright.targets.cpu.engine import Engine, compile_module
from fusewright.targets.cpu.memory import allocate

MOST_THREADS = 1024
SPINS = 20_000
"""How often an idle thread looks at its mailbox before it sleeps: a few hundred microseconds."""

WORDS = 32
"""The length of a mailbox. Processors fetch cache lines in pairs, so each of its two parts has a pair."""


class Mail(IntEnum):
    """The words of a mailbox. The caller's is the first: its `STATE` says that the pool is taken."""

    STATE = 0
    FUNCTION = 1
    RECORD = 2
    COUNT = 3
    THREADS = 4
    LOCK = 5
    STARTED = 6
    """In the first mailbox, the number of threads that exist besides the caller."""
    NEXT = 16
    """How much of this thread's part has been taken."""


IDLE, POSTED, RUNNING, ASLEEP = range(4)


def _atomic(operation: str, words: Buffer, offset: Dimension, *values: Any) -> Expression:
    """Gives the word's earlier value. "replace" stores its second value only over its first."""
    return emit("atomic", INDEX, 1, [words.address(offset), *map(lift, values)], operation, Effect.ORDERED)


def _pause() -> None:
    emit("pause", VOID, effect=Effect.ORDERED)


def _take_part(
    pool: Buffer, thread: Any, function: Expression, record: Expression, count: Expression, threads: Expression
) -> None:
    """Runs the thread's own part of the iterations, which keeps its data in its cache, then what is left of the others."""
    chunk = at_least(count / (threads * 8), 1)
    for turn in loop(let(threads)):
        owner = lift(turn + thread)
        owner = select(owner < threads, owner, owner - threads)
        first, end, taken = count * owner / threads, count * (owner + 1) / threads, let(owner) * WORDS + Mail.NEXT
        with forever():
            stop(first + _atomic("load", pool, taken) >= end)
            start = first + _atomic("add", pool, taken, chunk)
            stop(start >= end)
            call(function, record, start, no_more_than(start + chunk, end), thread)


def share(pool: Buffer, function: Expression, record: Expression, count: Expression, threads: Expression) -> None:
    """Runs `function(record, start, end, thread)` over `count` iterations. If the pool is taken, the caller does all."""
    with when(count <= 0):
        leave()
    threads, alone = no_more_than(threads, count), Variable(1)
    with when(threads > 1):
        alone.value = _atomic("replace", pool, Mail.STATE, IDLE, RUNNING)
    with when(alone.value.differs(IDLE)):
        call(function, record, 0, count, 0)
        leave()
    for thread in loop(let(threads)):
        pool[thread * WORDS + Mail.NEXT] = 0
    for helper in loop(let(threads - 1)):
        mailbox = pool + (helper + 1) * WORDS
        for word, value in zip(range(Mail.FUNCTION, Mail.LOCK), (function, record, count, threads), strict=True):
            mailbox[word] = value.to(INDEX)
        with when(_atomic("xchg", mailbox, Mail.STATE, POSTED).equals(ASLEEP)):
            call("PyThread_release_lock", mailbox[Mail.LOCK].to(POINTER))
    _take_part(pool, 0, function, record, count, threads)
    for helper in loop(let(threads - 1)):
        mailbox = pool + (helper + 1) * WORDS
        with when(_atomic("load", mailbox, Mail.STATE).equals(POSTED)):
            _atomic("replace", mailbox, Mail.STATE, POSTED, IDLE)
        with forever():
            stop(_atomic("load", mailbox, Mail.STATE).differs(RUNNING))
            _pause()
    _atomic("store", pool, Mail.STATE, IDLE)


def _serve(address: Expression, number: Expression) -> None:
    pool, thread, spins = Buffer(address, INDEX), let(number), Variable(0)
    mailbox = pool + thread * WORDS
    with forever():
        spins.value += 1
        with (
            when(_atomic("load", mailbox, Mail.STATE).equals(POSTED)),
            when(_atomic("replace", mailbox, Mail.STATE, POSTED, RUNNING).equals(POSTED)),
        ):
            function, record, count, threads = (mailbox[word] for word in range(Mail.FUNCTION, Mail.LOCK))
            _take_part(pool, thread, function.to(POINTER), record.to(POINTER), count, threads)
            _atomic("store", mailbox, Mail.STATE, IDLE)
            spins.value = 0
        with when(spins.value > SPINS), when(_atomic("replace", mailbox, Mail.STATE, IDLE, ASLEEP).equals(IDLE)):
            call(
                "PyThread_acquire_lock",
                mailbox[Mail.LOCK].to(POINTER),
                lift(1, np.dtype(np.int32)),
                result=np.dtype(np.int32),
            )
            spins.value = 0
        _pause()


def serving_function() -> Function:
    return define("serve", [POINTER, INDEX], _serve)


class Pool:
    def __init__(self) -> None:
        self.words = allocate(MOST_THREADS * WORDS * 8).view(np.int64)
        self._lock = threading.Lock()
        self._serve: Any = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_threads)

    def _forget_threads(self) -> None:
        self.words[:], self._lock = 0, threading.Lock()

    def grow(self, machine: Machine) -> None:
        """Starts threads until there are as many as the machine uses."""
        with self._lock:
            while (thread := int(self.words[Mail.STARTED]) + 1) < machine.threads:
                if self._serve is None:
                    engine = Engine(machine, [compile_module([serving_function()], machine)])
                    # The threads outlive the interpreter, so their code and mailboxes must never be freed.
                    ctypes.pythonapi.Py_IncRef(ctypes.py_object((engine, self.words)))
                    self._serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(engine.address("serve"))
                lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
                ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 0)
                self.words[thread * WORDS + Mail.LOCK] = lock
                arguments = (self.words.ctypes.data, thread)
                threading.Thread(target=self._serve, args=arguments, name=f"fusewright-{thread}", daemon=True).start()
                self.words[Mail.STARTED] = thread


POOL = Pool()
