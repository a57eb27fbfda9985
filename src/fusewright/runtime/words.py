"""Small helpers for the runtime's generated code: records of words, atomic operations and C strings."""

from __future__ import annotations

import numpy as np

from fusewright.codegen.language import (
    INDEX,
    INT,
    POINTER,
    VOID,
    Buffer,
    Effect,
    Expression,
    call,
    emit,
    leave,
    lift,
    table,
    when,
)
from fusewright.ir import Dimension

Number = Expression | Dimension


def words(address: Expression) -> Buffer:
    """The record at an address, which may be a pointer or a word."""
    return Buffer(address.to(POINTER), INDEX)


def null() -> Expression:
    return lift(0, POINTER)


def c_int(value: int) -> Expression:
    return lift(value, INT)


def c_string(text: str) -> Expression:
    return table(np.frombuffer(text.encode(errors="backslashreplace") + b"\0", np.uint8)).address()


def address_of(function: str) -> Expression:
    """A pointer to a function of the same module."""
    return emit("function_address", POINTER, detail=function)


def copy_bytes(destination: Expression, source: Expression, count: Number) -> None:
    with when(lift(count) > 0):
        call("memcpy", destination.to(POINTER), source.to(POINTER), count, result=POINTER)


def leave_if(condition: Expression, result: Expression | None = None) -> None:
    with when(condition):
        leave(result)


def atomic(operation: str, record: Buffer, offset: Dimension, *values: Number) -> Expression:
    """Gives the word's earlier value. "replace" stores its second value only over its first."""
    return emit("atomic", INDEX, 1, [record.address(offset), *map(lift, values)], operation, Effect.ORDERED)


def pause() -> None:
    emit("pause", VOID, effect=Effect.ORDERED)
