"""Formatting strings in generated code. The C library's `snprintf` is not exported on every system."""

from __future__ import annotations

import numpy as np

from fusewright.codegen.language import (
    BYTE,
    INDEX,
    POINTER,
    Buffer,
    Expression,
    Function,
    Variable,
    call,
    define,
    forever,
    let,
    lift,
    local,
    otherwise,
    select,
    stop,
    when,
)
from fusewright.runtime.words import Number

MOST_NUMBERS = 3


def padded_numbers(numbers: tuple[Number, ...]) -> tuple[Number, ...]:
    return numbers + (0,) * (MOST_NUMBERS - len(numbers))


def format_text(into: Buffer, capacity: Number, template: Expression, *numbers: Number) -> Expression:
    """Writes as much of a string as fits, with the numbers in place of the bytes 1, 2 and 3. Gives its length."""
    return call("format_text", into.address(), capacity, template, *padded_numbers(numbers), result=INDEX)


def _format_text(into: Expression, capacity: Expression, template: Expression, *numbers: Expression) -> Expression:
    text, length, position, values = Buffer(into, BYTE), Variable(0), Variable(0), local(INDEX, MOST_NUMBERS)
    for place, number in enumerate(numbers):
        values[place] = number

    def append(character: Expression) -> None:
        with when(length.value < capacity - 1):
            text[let(length.value)] = character.to(BYTE)
            length.value += 1

    with forever():
        character = Buffer(template, BYTE)[let(position.value)]
        stop(character.equals(0))
        position.value += 1
        with when(character > MOST_NUMBERS):
            append(character)
        with otherwise():
            number = values[let(character.to(INDEX) - 1)]
            with when(number < 0):
                append(lift(ord("-")))
            magnitude, power = select(number < 0, -number, number).to(np.uint64), Variable(1, np.uint64)
            with forever():
                stop(magnitude / power.value < 10)
                power.value *= 10
            with forever():
                append(magnitude / power.value % 10 + ord("0"))
                power.value /= 10
                stop(power.value.equals(0))
    text[let(length.value)] = 0
    return length.value


def functions() -> list[Function]:
    return [define("format_text", [POINTER, INDEX, POINTER, *[INDEX] * MOST_NUMBERS], _format_text, INDEX)]
