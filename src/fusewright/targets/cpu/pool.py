"""How the pool's threads wait and share work, in generated code.

Each thread has a mailbox of one cache line. A caller posts a job there, does its own part, helps with the others'
parts, and withdraws the job from any thread that has not begun. So a sleeping or descheduled thread delays nobody.
"""

from __future__ import annotations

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
from fusewright.targets.cpu.interface import WORDS, Mail

SPINS = 20_000
"""How often an idle thread looks at its mailbox before it sleeps: a few hundred microseconds."""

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
