"""Workspaces and their regions of memory, in generated code. `layout.py` describes the words."""

from __future__ import annotations

import numpy as np

from fusewright.codegen.language import (
    INDEX,
    POINTER,
    Buffer,
    Expression,
    Function,
    Variable,
    at_least,
    call,
    define,
    forever,
    leave,
    let,
    loop,
    stop,
    when,
)
from fusewright.ir import Dimension
from fusewright.ir.types import LARGEST_TENSOR_BYTES
from fusewright.runtime.failures import fail, has_failed
from fusewright.runtime.layout import Output, Region, Status, Word
from fusewright.runtime.system import System
from fusewright.runtime.words import Number, atomic, copy_bytes, leave_if, null, words

LARGEST_REGION_BYTES = 4 * LARGEST_TENSOR_BYTES


def output_record(workspace: Expression, position: Dimension) -> Buffer:
    return words(workspace) + Word.OUTPUTS + position * Output.WORDS


def region_of(workspace: Expression, number: Number) -> Buffer:
    return words(workspace) + let(words(workspace)[Word.REGION_ZERO]) + let(number, low=-(2**31)) * Region.WORDS


def reserve(workspace: Expression, region: int | Buffer, size: Number, kept: Number = 0) -> Expression:
    """For the driver: the address of at least `size` bytes. The run ends if they cannot be had.

    `region` is the number of one in the workspace, or any `Region`. If it moves, its first `kept` bytes move with it.
    """
    region = region_of(workspace, region) if isinstance(region, int) else region
    pointer = call("grow_region", workspace, region.address(), size, kept, result=POINTER)
    leave_if(pointer.equals(0))
    return pointer


def count_call(workspace: Expression, region: int) -> Expression:
    """How often any call of the model has come here before.

    The count stands in the first workspace, as the capacity of a `region` that must never be given memory.
    """
    first = atomic("load", words(words(workspace)[Word.MODEL]), Word.NEXT).to(POINTER)
    return atomic("add", region_of(first, region), Region.CAPACITY, 1)


def release_region(model: Expression, region: Buffer) -> None:
    with when(region[Region.DATA].differs(0)):
        call(words(model)[Word.RELEASE].to(POINTER), region[Region.DATA].to(POINTER), region[Region.CAPACITY])


def poll(workspace: Expression) -> None:
    """For the driver's loops: ends the run if the caller has been interrupted."""
    function = words(workspace)[Word.POLL]
    with when(function.differs(0)):
        call(function.to(POINTER), workspace)
        leave_if(has_failed(workspace))


def _grow_region(workspace: Expression, address: Expression, size: Expression, kept: Expression) -> Expression:
    region, unsigned = words(address), size.to(np.uint64)
    with when(region[Region.CAPACITY].to(np.uint64) <= unsigned):
        capacity, memory = at_least(size + 1, region[Region.CAPACITY] * 3 / 2), Variable(null())
        with when(unsigned <= LARGEST_REGION_BYTES):
            memory.value = call(words(workspace)[Word.ALLOCATE].to(POINTER), capacity, result=POINTER)
        with when(memory.value.equals(0)):
            fail(workspace, "these inputs need \1 MiB of working memory, which cannot be had", size >> 20)
            leave(null())
        copy_bytes(memory.value, region[Region.DATA], kept)
        release_region(workspace, region)
        region[Region.DATA], region[Region.CAPACITY] = memory.value.to(INDEX), capacity
    return region[Region.DATA].to(POINTER)


def _reserve_scratch(workspace: Expression, number: Expression, size: Expression) -> Expression:
    return call("grow_region", workspace, region_of(workspace, number).address(), size, 0, result=POINTER)


def _take_workspace(model: Expression) -> Expression:
    """An idle workspace, a new one if all are busy, or null. It takes no lock, so a fork cannot leave one held."""
    last = Variable(model)
    with forever():
        following = atomic("load", words(last.value), Word.NEXT)
        stop(following.equals(0))
        last.value = following.to(POINTER)
        leave_if(atomic("replace", words(following), Word.BUSY, 0, 1).equals(0), last.value)
    new = call("allocate_pages", 8 * words(model)[Word.LENGTH], result=POINTER)
    leave_if(new.equals(0), null())
    copy_bytes(new, model, 8 * Word.NEXT)
    words(new)[Word.BUSY], words(new)[Word.MODEL] = 1, model.to(INDEX)
    with forever():
        following = atomic("replace", words(last.value), Word.NEXT, 0, new.to(INDEX))
        stop(following.equals(0))
        last.value = following.to(POINTER)
    return new


def give_back(workspace: Expression) -> None:
    words(workspace)[Word.STATUS] = int(Status.FINE)
    atomic("store", words(workspace), Word.BUSY, 0)


def _free_workspaces(model: Expression) -> None:
    with forever():
        workspace = words(model)[Word.NEXT].to(POINTER)
        stop(workspace.equals(0))
        header = words(workspace)
        first, length, words(model)[Word.NEXT] = header[Word.FIRST_REGION], header[Word.LENGTH], header[Word.NEXT]
        for number in loop(let((length - first) / Region.WORDS)):
            release_region(model, header + let(first) + number * Region.WORDS)
        call("release_pages", workspace, 8 * length)


def functions(system: System) -> list[Function]:
    return [
        define("allocate_pages", [INDEX], system.allocate, POINTER),
        define("release_pages", [POINTER, INDEX], system.release),
        define("grow_region", [POINTER, POINTER, INDEX, INDEX], _grow_region, POINTER),
        define("reserve_scratch", [POINTER, INDEX, INDEX], _reserve_scratch, POINTER),
        define("take_workspace", [POINTER], _take_workspace, POINTER),
        define("free_workspaces", [POINTER], _free_workspaces),
    ]
