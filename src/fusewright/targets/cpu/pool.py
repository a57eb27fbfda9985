"""How the pool's threads wait and share work, in generated code.

Each thread has a mailbox of one cache line. A caller posts a job there, does its own part, helps with the others'
parts, and withdraws the job from any thread that has not begun. So a sleeping or descheduled thread delays nobody.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from fusewright.codegen.language import (
    BOOL,
    INDEX,
    INT,
    POINTER,
    VOID,
    Buffer,
    Effect,
    Expression,
    Function,
    Variable,
    Worth,
    at_least,
    call,
    choose,
    define,
    emit,
    forever,
    leave,
    let,
    lift,
    local,
    loop,
    no_more_than,
    select,
    stop,
    when,
)
from fusewright.ir import Dimension
from fusewright.machine import Machine
from fusewright.targets.cpu.interface import WORDS, Mail

SPINS = 20_000
"""How often an idle thread looks at its mailbox before it sleeps: a few hundred microseconds."""

PROBES, JOBS_BETWEEN_PROBES, JOBS_WHILE_WAKING = 3, 2048, 16
NEAR_NANOSECONDS, UNANSWERED = 280, 2500
"""An empty job takes about 120 ns between cores that share a cache, and 400 ns or more between others."""

CORE_SET_WORDS = 16
IDLE, POSTED, RUNNING = range(3)
JOB = range(Mail.FUNCTION, Mail.NEXT)


def _atomic(operation: str, words: Buffer, offset: Dimension, *values: Any) -> Expression:
    """Gives the word's earlier value. "replace" stores its second value only over its first."""
    return emit("atomic", INDEX, 1, [words.address(offset), *map(lift, values)], operation, Effect.ORDERED)


def _pause() -> None:
    emit("pause", VOID, effect=Effect.ORDERED)


def _take_part(
    pool: Buffer, thread: Any, function: Expression, record: Expression, count: Expression, threads: Expression
) -> None:
    """Runs the thread's own part, whose data its cache may hold, and then what is left of the others."""
    chunk, single = at_least(count / (threads * 8), 1), count.equals(threads)
    with when(single):  # There is nothing to take over, so no other thread's mailbox need be fetched.
        call(function, record, thread, thread + 1, thread)
    for turn in loop(let(select(single, 0, threads))):
        owner = lift(turn + thread)
        owner = select(owner < threads, owner, owner - threads)
        first, end, taken = count * owner / threads, count * (owner + 1) / threads, let(owner) * WORDS + Mail.NEXT
        with forever():
            stop(first + _atomic("load", pool, taken) >= end)
            start = first + _atomic("add", pool, taken, chunk)
            stop(start >= end)
            call(function, record, start, no_more_than(start + chunk, end), thread)


def _post(mailbox: Buffer, *job: Any) -> None:
    for word, value in zip(JOB, job, strict=True):
        mailbox[word] = lift(value).to(INDEX)
    _atomic("store", mailbox, Mail.STATE, POSTED)


def _collect(mailbox: Buffer) -> Expression:
    """Waits for a posted job to end, or withdraws it if it has not begun. Says whether it was withdrawn."""
    withdrawn = Variable(False, BOOL)
    with when(_atomic("load", mailbox, Mail.STATE).equals(POSTED)):
        withdrawn.value = _atomic("replace", mailbox, Mail.STATE, POSTED, IDLE).equals(POSTED)
    with forever():
        stop(_atomic("load", mailbox, Mail.STATE).differs(RUNNING))
        _pause()
    return withdrawn.value


def _is_asleep(mailbox: Buffer) -> Expression:
    return _atomic("load", mailbox, Mail.ASLEEP).differs(0)


def _wake(machine: Machine, mailbox: Buffer) -> None:
    """A thread that falls asleep just now misses this job, and the next one wakes it."""
    with when(_is_asleep(mailbox)):
        _atomic("store", mailbox, Mail.ASLEEP, 0)
        mailbox[Mail.WAKER] = call("sched_getcpu", result=INT).to(INDEX) if _is_linux(machine) else 0
        call("PyThread_release_lock", mailbox[Mail.LOCK].to(POINTER))


def _helpers(pool: Buffer, threads: Expression) -> Iterator[tuple[Dimension, Buffer]]:
    for helper in loop(let(threads - 1)):
        yield helper + 1, pool + (helper + 1) * WORDS


def _nanoseconds() -> Expression:
    time = local(INDEX, 2)
    call("timespec_get", time.address(), lift(1, INT), result=INT)
    return time[0] * 10**9 + time[1]


def _are_near(machine: Machine, pool: Buffer, threads: Expression) -> Expression:
    """Whether the other threads are awake and answer quickly, so that light work is worth sharing.

    Cores that share no cache take several times longer, and a virtual machine's cores move. So now and then this
    times a few empty jobs.
    """
    mailbox = pool + let(threads - 1) * WORDS
    pool[Mail.UNTIL_PROBE] -= 1
    with when(pool[Mail.UNTIL_PROBE] < 0):
        for _, other in _helpers(pool, threads):
            _wake(machine, other)
        quickest = Variable(UNANSWERED)
        for _ in loop(PROBES):
            start = _nanoseconds()
            _post(mailbox, 0, 0, 0, 0)
            with forever():
                stop(_atomic("load", mailbox, Mail.STATE).equals(IDLE))
                stop((_nanoseconds() - start).to(np.uint64) > UNANSWERED)
            quickest.value = no_more_than(quickest.value, _nanoseconds() - start)
            _collect(mailbox)
        pool[Mail.NEAR] = (quickest.value < NEAR_NANOSECONDS).to(INDEX)
        pool[Mail.UNTIL_PROBE] = select(quickest.value < UNANSWERED, JOBS_BETWEEN_PROBES, JOBS_WHILE_WAKING)
    return pool[Mail.NEAR].differs(0) & ~_is_asleep(mailbox)


def share(
    machine: Machine,
    pool: Buffer,
    most: Expression,
    function: Expression,
    record: Expression,
    count: Expression,
    worth: Expression,
) -> None:
    """Runs `function(record, start, end, thread)` over `count` iterations. If the pool is taken, it runs alone."""
    threads = no_more_than(count, most)
    with (
        when((threads > 1) & (worth > int(Worth.NEVER))),
        when(_atomic("replace", pool, Mail.STATE, IDLE, RUNNING).equals(IDLE)),
    ):
        shared = choose(worth.equals(int(Worth.ALWAYS)), lambda: True, partial(_are_near, machine, pool, threads), BOOL)
        with when(shared):
            for thread in loop(let(threads)):
                pool[thread * WORDS + Mail.NEXT] = 0
            for _, mailbox in _helpers(pool, threads):
                _post(mailbox, function, record, count, threads)
                _wake(machine, mailbox)
            _take_part(pool, 0, function, record, count, threads)
            for helper, mailbox in _helpers(pool, threads):
                with when(_collect(mailbox) & count.equals(threads)):
                    call(function, record, helper, helper + 1, 0)
        _atomic("store", pool, Mail.STATE, IDLE)
        with when(shared):
            leave()
    with when(count > 0):
        call(function, record, 0, count, 0)


def _is_linux(machine: Machine) -> bool:
    return "linux" in machine.triple


def _avoid_core(core: Expression) -> None:
    """Linux may wake a thread on its waker's core, and leave the two to take turns there. This moves it, unpinned."""
    allowed = local(INDEX, CORE_SET_WORDS)
    arguments = lift(0, INT), 8 * CORE_SET_WORDS, allowed.address()
    with (
        when(call("sched_getcpu", result=INT).to(INDEX).equals(core) & (core >= 0) & (core < 64 * CORE_SET_WORDS)),
        when(call("sched_getaffinity", *arguments, result=INT).equals(0)),
    ):
        for _ in range(2):
            allowed[let(core >> 6)] ^= 1 << (core & 63)
            call("sched_setaffinity", *arguments, result=INT)


def _serve(machine: Machine, address: Expression, number: Expression) -> None:
    pool, thread, spins = Buffer(address, INDEX), let(number), Variable(0)
    mailbox = pool + thread * WORDS
    with forever():
        spins.value += 1
        with when(_atomic("load", mailbox, Mail.STATE).equals(POSTED)):
            for word in (0, 8):
                Buffer(mailbox[Mail.RECORD].to(POINTER), INDEX).prefetch(word)
            with when(_atomic("replace", mailbox, Mail.STATE, POSTED, RUNNING).equals(POSTED)):
                function, record, count, threads = (mailbox[word] for word in JOB)
                with when(count > 0):
                    _take_part(pool, thread, function.to(POINTER), record.to(POINTER), count, threads)
                _atomic("store", mailbox, Mail.STATE, IDLE)
            spins.value = 0
        with when(spins.value > SPINS):
            _atomic("store", mailbox, Mail.ASLEEP, 1)
            call("PyThread_acquire_lock", mailbox[Mail.LOCK].to(POINTER), lift(1, INT), result=INT)
            if _is_linux(machine):
                _avoid_core(mailbox[Mail.WAKER])
            spins.value = 0
        _pause()


def serving_function(machine: Machine) -> Function:
    return define("serve", [POINTER, INDEX], partial(_serve, machine))
