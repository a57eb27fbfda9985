"""Tensors that an exported model keeps between calls, in generated code: its outputs, its state and its KV caches.

A call writes each result into a spare region, and the regions change places only once nothing can fail. So a failed
call changes nothing, and a caller may pass one call's outputs to the next.
"""

from __future__ import annotations

from enum import IntEnum

from fusewright.codegen.language import (
    BYTE,
    INDEX,
    INT,
    POINTER,
    Buffer,
    Expression,
    Function,
    Variable,
    at_least,
    call,
    clamp,
    define,
    let,
    lift,
    loop,
    no_more_than,
    when,
)
from fusewright.ir import Dimension
from fusewright.ir.types import LARGEST_RANK
from fusewright.runtime.layout import SIZE_NOT_KNOWN, Output, Region, Tensor
from fusewright.runtime.words import Number, c_int, copy_bytes, leave_if, words
from fusewright.runtime.workspace import release_region, reserve

SPARE_POSITIONS = 64


class Held(IntEnum):
    CURRENT = 0
    SPARE = Region.WORDS
    """Two `Region`s."""
    RANK = 2 * Region.WORDS
    SHAPE = RANK + 1
    WORDS = SHAPE + LARGEST_RANK


def _current(held: Buffer) -> Buffer:
    return Buffer(held[Held.CURRENT + Region.DATA].to(POINTER), BYTE)


def _swap(held: Buffer) -> None:
    for word in Region.DATA, Region.CAPACITY:
        held[Held.CURRENT + word], held[Held.SPARE + word] = held[Held.SPARE + word], held[Held.CURRENT + word]


def clear_bytes(address: Expression, count: Number) -> None:
    call("memset", address, c_int(0), at_least(count, 0), result=POINTER)


def describe(tensor: Buffer, data: Expression, shape: Expression, rank: Number) -> None:
    tensor[Tensor.DATA], tensor[Tensor.SHAPE] = data.to(INDEX), shape.to(INDEX)
    (tensor + Tensor.RANK).view(INT)[0] = lift(rank).to(INT)


def describe_held(tensor: Buffer, held: Buffer) -> None:
    describe(tensor, _current(held).pointer, held.address(Held.SHAPE), held[Held.RANK])


def release_held(model: Expression, held: Buffer) -> None:
    for region in Held.CURRENT, Held.SPARE:
        release_region(model, held + region)


def provide(workspace: Expression, held: Buffer, output: Buffer) -> None:
    """Before a run: the spare region becomes the output's memory, if its size is known."""
    with when(output[Output.BYTES].differs(SIZE_NOT_KNOWN)):
        output[Output.DATA] = reserve(workspace, held + Held.SPARE, output[Output.BYTES]).to(INDEX)


def collect(workspace: Expression, held: Buffer, output: Buffer) -> None:
    """After a run: an output that the model placed itself is copied into the spare region."""
    with when(output[Output.DATA].differs(held[Held.SPARE + Region.DATA])):
        size = output[Output.BYTES]
        copy_bytes(reserve(workspace, held + Held.SPARE, size), output[Output.DATA], size)


def commit(held: Buffer, output: Buffer) -> None:
    _swap(held)
    held[Held.RANK] = output[Output.RANK]
    for axis in loop(let(output[Output.RANK])):
        held[Held.SHAPE + axis] = output[Output.SHAPE + axis]


def _around(held: Buffer, axis: Expression, item_bytes: Expression) -> tuple[Dimension, Dimension]:
    """The number of runs along the axis, and the bytes of one position in a run."""
    runs, position = Variable(1), Variable(item_bytes)
    for other in loop(let(held[Held.RANK])):
        with when(axis > other):
            runs.value *= held[Held.SHAPE + other]
        with when(axis < other):
            position.value *= held[Held.SHAPE + other]
    return let(runs.value), let(position.value)


def _make_room(
    workspace: Expression,
    address: Expression,
    axis: Expression,
    item_bytes: Expression,
    kept: Expression,
    needed: Expression,
) -> None:
    """Lengthens a cache to half as much again as is `needed`, so that copies are rare."""
    held = words(address)
    old = let(held[Held.SHAPE + let(axis)])
    leave_if(needed <= old)
    (runs, position), new = _around(held, axis, item_bytes), let(needed + (needed >> 1) + SPARE_POSITIONS)
    moved = Buffer(reserve(workspace, held + Held.SPARE, runs * new * position), BYTE)
    for run in loop(runs):
        copy_bytes(moved.address(run * new * position), _current(held).address(run * old * position), kept * position)
    _swap(held)
    release_region(workspace, held + Held.SPARE)
    held[Held.SPARE + Region.DATA] = held[Held.SPARE + Region.CAPACITY] = 0
    held[Held.SHAPE + let(axis)] = new


def _append(
    address: Expression,
    addition: Expression,
    axis: Expression,
    item_bytes: Expression,
    length: Expression,
    placement: Expression,
    start_count: Expression,
    end: Expression,
) -> None:
    """Writes new positions into a cache that has room. `placement` has the start for each batch entry."""
    held, added, starts = words(address), words(addition), words(placement)
    runs, position = _around(held, axis, item_bytes)
    capacity, count = (let(tensor[Held.SHAPE + let(axis)]) for tensor in (held, added))
    runs_of_entry = at_least(runs / at_least(held[Held.SHAPE], 1), 1)
    for run in loop(runs):
        start = let(clamp(starts[let(run / runs_of_entry % at_least(start_count, 1))], 0, end))
        row, copied = _current(held) + run * capacity * position, let(no_more_than(count, end - start))
        clear_bytes(row.address(let(length) * position), (start - length) * position)
        copy_bytes(row.address(start * position), _current(added).address(run * count * position), copied * position)
        clear_bytes(row.address((start + copied) * position), (end - (start + copied)) * position)


def functions() -> list[Function]:
    return [
        define("make_room", [POINTER, POINTER, INDEX, INDEX, INDEX, INDEX], _make_room),
        define("append_positions", [POINTER, POINTER, INDEX, INDEX, INDEX, POINTER, INDEX, INDEX], _append),
    ]
