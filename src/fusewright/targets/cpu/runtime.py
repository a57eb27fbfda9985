"""The workspace of one call, and the functions through which generated code uses it.

A workspace is an array of words: those of `Word`, then a pointer and a capacity for each region of memory.
Python allocates the regions, when generated code finds one too small.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from fusewright.codegen.language import (
    INDEX,
    INT,
    POINTER,
    Buffer,
    Expression,
    Function,
    call,
    define,
    leave,
    let,
    lift,
    when,
)
from fusewright.ir import Dimension
from fusewright.machine import Machine
from fusewright.targets.cpu import pool
from fusewright.targets.cpu.interface import SCRATCH_REGIONS, Status, Word


def words(workspace: Expression) -> Buffer:
    return Buffer(workspace, INDEX)


def report(workspace: Expression, status: Status, first: Any = 0, second: Any = 0) -> None:
    state = words(workspace)
    state[Word.FIRST], state[Word.SECOND], state[Word.STATUS] = first, second, int(status)


def _reserve(workspace: Expression, region: Expression, size: Expression) -> Expression:
    """A region of at least `size` bytes that keeps its contents as it grows, or null."""
    state = words(workspace)
    entry = state + Word.REGIONS + 2 * let(region)
    with when(entry[1].to(np.uint64) <= size.to(np.uint64)):
        state[Word.FIRST], state[Word.SECOND] = region, size
        held = call("PyGILState_Ensure", result=INT)
        result = call("PyObject_CallNoArgs", state[Word.GROW].to(POINTER), result=POINTER)
        call("Py_DecRef", result)
        call("PyGILState_Release", held)
        with when(result.equals(0)):
            report(workspace, Status.RAISED)
            leave(result)
    return entry[0].to(POINTER)


def reserve(workspace: Expression, region: int, size: Dimension | Expression) -> Expression:
    """For the driver: a region's address. The run ends if it cannot be had."""
    pointer = call("reserve", workspace, SCRATCH_REGIONS + region, size, result=POINTER)
    with when(pointer.equals(0)):
        leave()
    return pointer


def _poll(workspace: Expression) -> None:
    """Lets Python handle signals, at most once a second, since taking its lock can mean waiting."""
    state, now = words(workspace), call("time", lift(0, POINTER), result=INDEX)
    with when(now.differs(state[Word.LAST_POLL])):
        state[Word.LAST_POLL] = now
        held = call("PyGILState_Ensure", result=INT)
        with when(call("PyErr_CheckSignals", result=INT).differs(0)):
            report(workspace, Status.RAISED)
        call("PyGILState_Release", held)


def _share(machine: Machine, workspace: Expression, *job: Expression) -> None:
    pool.share(machine, Buffer(words(workspace)[Word.POOL].to(POINTER), INDEX), words(workspace)[Word.THREADS], *job)


def functions(machine: Machine) -> list[Function]:
    return [
        define("share", [POINTER, POINTER, POINTER, INDEX, INDEX], partial(_share, machine)),
        define("reserve", [POINTER, INDEX, INDEX], _reserve, POINTER),
        define(
            "report_index",
            [POINTER, INDEX, INDEX],
            lambda workspace, *numbers: report(workspace, Status.BAD_INDEX, *numbers),
        ),
        define("poll_signals", [POINTER], _poll),
        pool.serving_function(machine),
    ]
