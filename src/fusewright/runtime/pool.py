"""How the pool's threads wait and share work, in generated code.

Each thread has a mailbox of one cache line. A caller posts a job there, does its own part, helps with the others'
parts, and withdraws the job from any thread that has not begun. So a sleeping or descheduled thread delays nobody.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from fusewright.codegen.language import (
    BOOL,
    INDEX,
    POINTER,
    Buffer,
    Expression,
    Function,
    Variable,
    Worth,
    at_least,
    call,
    choose,
    define,
    forever,
    let,
    lift,
    loop,
    no_more_than,
    select,
    stop,
    when,
)
from fusewright.ir import Dimension
from fusewright.runtime.layout import MAILBOX_WORDS, Mail, Word
from fusewright.runtime.system import System
from fusewright.runtime.words import Number, address_of, atomic, leave_if, null, pause, words

SPINS = 20_000
"""How often an idle thread looks at its mailbox before it sleeps: a few hundred microseconds."""

PROBES, JOBS_BETWEEN_PROBES, JOBS_WHILE_WAKING = 3, 2048, 16
NEAR_NANOSECONDS, UNANSWERED = 280, 2500
"""An empty job takes about 120 ns between cores that share a cache, and 400 ns or more between others."""

IDLE, POSTED, RUNNING, STOPPED = range(4)
JOB = range(Mail.FUNCTION, Mail.NEXT)


def _take_part(
    pool: Buffer, thread: Dimension, function: Expression, record: Expression, count: Expression, threads: Expression
) -> None:
    """Runs the thread's own part, whose data its cache may hold, and then what is left of the others."""
    chunk, single = at_least(count / (threads * 8), 1), count.equals(threads)
    with when(single):  # There is nothing to take over, so no other thread's mailbox need be fetched.
        call(function, record, thread, thread + 1, thread)
    for turn in loop(let(select(single, 0, threads))):
        owner = lift(turn + thread)
        owner = select(owner < threads, owner, owner - threads)
        first, end, taken = (
            count * owner / threads,
            count * (owner + 1) / threads,
            let(owner) * MAILBOX_WORDS + Mail.NEXT,
        )
        with forever():
            stop(first + atomic("load", pool, taken) >= end)
            start = first + atomic("add", pool, taken, chunk)
            stop(start >= end)
            call(function, record, start, no_more_than(start + chunk, end), thread)


def _post(mailbox: Buffer, *job: Number) -> None:
    for word, value in zip(JOB, job, strict=True):
        mailbox[word] = lift(value).to(INDEX)
    atomic("store", mailbox, Mail.STATE, POSTED)


def _collect(mailbox: Buffer) -> Expression:
    """Waits for a posted job to end, or withdraws it if it has not begun. Says whether it was withdrawn."""
    withdrawn = Variable(False, BOOL)
    with when(atomic("load", mailbox, Mail.STATE).equals(POSTED)):
        withdrawn.value = atomic("replace", mailbox, Mail.STATE, POSTED, IDLE).equals(POSTED)
    with forever():
        stop(atomic("load", mailbox, Mail.STATE).differs(RUNNING))
        pause()
    return withdrawn.value


def _is_asleep(mailbox: Buffer) -> Expression:
    return atomic("load", mailbox, Mail.ASLEEP).differs(0)


def _wake(system: System, mailbox: Buffer) -> None:
    """A thread that falls asleep just now misses this job, and the next one wakes it."""
    with when(_is_asleep(mailbox)):
        atomic("store", mailbox, Mail.ASLEEP, 0)
        mailbox[Mail.WAKER] = system.current_core()
        system.post(mailbox + Mail.SEMAPHORE)


def _helpers(pool: Buffer, threads: Expression) -> Iterator[tuple[Dimension, Buffer]]:
    for helper in loop(let(threads - 1)):
        yield helper + 1, pool + (helper + 1) * MAILBOX_WORDS


def _nanoseconds() -> Expression:
    return call("read_clock", result=INDEX)


def _are_near(system: System, pool: Buffer, threads: Expression) -> Expression:
    """Whether the other threads are awake and answer quickly, so that light work is worth sharing.

    Cores that share no cache take several times longer, and a virtual machine's cores move. So now and then this
    times a few empty jobs.
    """
    mailbox = pool + let(threads - 1) * MAILBOX_WORDS
    pool[Mail.UNTIL_PROBE] -= 1
    with when(pool[Mail.UNTIL_PROBE] < 0):
        for _, other in _helpers(pool, threads):
            _wake(system, other)
        quickest = Variable(UNANSWERED)
        for _ in loop(PROBES):
            start = _nanoseconds()
            _post(mailbox, 0, 0, 0, 0)
            with forever():
                stop(atomic("load", mailbox, Mail.STATE).equals(IDLE))
                stop((_nanoseconds() - start).to(np.uint64) > UNANSWERED)
            quickest.value = no_more_than(quickest.value, _nanoseconds() - start)
            _collect(mailbox)
        pool[Mail.NEAR] = (quickest.value < NEAR_NANOSECONDS).to(INDEX)
        pool[Mail.UNTIL_PROBE] = select(quickest.value < UNANSWERED, JOBS_BETWEEN_PROBES, JOBS_WHILE_WAKING)
    return pool[Mail.NEAR].differs(0) & ~_is_asleep(mailbox)


def _start_threads(system: System, pool: Buffer, wanted: Expression) -> Expression:
    """Threads start when a loop first needs them. Gives how many there are, with the caller, up to `wanted`."""
    with forever():
        number = pool[Mail.STARTED] + 1
        stop(number >= wanted)
        mailbox = pool + let(number) * MAILBOX_WORDS
        mailbox[Mail.NUMBER], mailbox[Mail.WAKER] = number, system.current_core()
        system.create_semaphore(mailbox + Mail.SEMAPHORE)
        with when(~system.start_thread(mailbox + Mail.HANDLE, address_of("serve"), mailbox.address())):
            system.destroy_semaphore(mailbox + Mail.SEMAPHORE)
            stop()
        pool[Mail.STARTED] = number
    return no_more_than(wanted, pool[Mail.STARTED] + 1)


def _share(
    system: System,
    workspace: Expression,
    function: Expression,
    record: Expression,
    count: Expression,
    worth: Expression,
) -> None:
    """Runs `function(record, start, end, thread)` over `count` iterations. If the pool is taken, it runs alone."""
    pool, wanted = words(words(workspace)[Word.POOL]), no_more_than(count, words(workspace)[Word.THREADS])
    with (
        when((wanted > 1) & (worth > int(Worth.NEVER))),
        when(atomic("replace", pool, Mail.STATE, IDLE, RUNNING).equals(IDLE)),
    ):
        threads = _start_threads(system, pool, wanted)
        decided = worth.equals(int(Worth.ALWAYS)) | threads.equals(1)
        shared = choose(decided, lambda: threads > 1, partial(_are_near, system, pool, threads), BOOL)
        with when(shared):
            for thread in loop(let(threads)):
                pool[thread * MAILBOX_WORDS + Mail.NEXT] = 0
            for _, mailbox in _helpers(pool, threads):
                _post(mailbox, function, record, count, threads)
                _wake(system, mailbox)
            _take_part(pool, 0, function, record, count, threads)
            for helper, mailbox in _helpers(pool, threads):
                with when(_collect(mailbox) & count.equals(threads)):
                    call(function, record, helper, helper + 1, 0)
        atomic("store", pool, Mail.STATE, IDLE)
        leave_if(shared)
    with when(count > 0):
        call(function, record, 0, count, 0)


def _serve(system: System, address: Expression) -> Expression:
    mailbox, spins = words(address), Variable(0)
    thread = let(mailbox[Mail.NUMBER])
    pool = words(mailbox.address(-thread * MAILBOX_WORDS))
    system.name_thread("fusewright")
    system.avoid_core(mailbox[Mail.WAKER])
    with forever():
        spins.value += 1
        state = atomic("load", mailbox, Mail.STATE)
        stop(state.equals(STOPPED))
        with when(state.equals(POSTED)):
            for word in (0, 8):
                words(mailbox[Mail.RECORD]).prefetch(word)
            with when(atomic("replace", mailbox, Mail.STATE, POSTED, RUNNING).equals(POSTED)):
                function, record, count, threads = (mailbox[word] for word in JOB)
                with when(count > 0):
                    _take_part(pool, thread, function.to(POINTER), record.to(POINTER), count, threads)
                atomic("store", mailbox, Mail.STATE, IDLE)
            spins.value = 0
        with when(spins.value > SPINS):
            atomic("store", mailbox, Mail.ASLEEP, 1)
            system.wait(mailbox + Mail.SEMAPHORE)
            system.avoid_core(mailbox[Mail.WAKER])
            spins.value = 0
        pause()
    return null()


def stop_threads(system: System, pool: Buffer) -> None:
    for _, mailbox in _helpers(pool, pool[Mail.STARTED] + 1):
        atomic("store", mailbox, Mail.STATE, STOPPED)
        system.post(mailbox + Mail.SEMAPHORE)
        system.join_thread(mailbox + Mail.HANDLE)
        system.destroy_semaphore(mailbox + Mail.SEMAPHORE)


def functions(system: System) -> list[Function]:
    return [
        define("serve", [POINTER], partial(_serve, system), POINTER),
        define("share", [POINTER, POINTER, POINTER, INDEX, INDEX], partial(_share, system)),
    ]
