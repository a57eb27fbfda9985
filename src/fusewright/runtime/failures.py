"""How generated code ends a call with an error: it leaves a status and a message in the workspace, and returns."""

from __future__ import annotations

from fusewright.codegen.language import BYTE, INDEX, POINTER, Expression, Function, call, define, leave, when
from fusewright.runtime.layout import TEXT_BYTES, Status, Word
from fusewright.runtime.text import MOST_NUMBERS, format_text, padded_numbers
from fusewright.runtime.words import Number, atomic, c_string, words

LONGEST_TEMPLATE = TEXT_BYTES - 24 * MOST_NUMBERS


def _template(message: str) -> Expression:
    """A message that is too long loses its middle, between characters."""
    data, half = message.encode(errors="backslashreplace"), LONGEST_TEMPLATE // 2
    return c_string(message if len(data) <= 2 * half else (data[:half] + b"..." + data[-half:]).decode(errors="ignore"))


def fail(workspace: Expression, message: str, *numbers: Number) -> None:
    """Marks the call as failed. The characters 1, 2 and 3 in the message stand for the numbers."""
    call("report_failure", workspace, _template(message), *padded_numbers(numbers))


def insist(workspace: Expression, condition: Expression | bool, message: str, *numbers: Number) -> None:
    """Fails and returns unless the condition holds."""
    with when(not condition if isinstance(condition, bool) else ~condition):
        fail(workspace, message, *numbers)
        leave()


def has_failed(workspace: Expression) -> Expression:
    return words(workspace)[Word.STATUS].differs(0)


def leave_if_kernel_failed(workspace: Expression, label: str) -> None:
    with when(has_failed(workspace)):
        call("explain_index", workspace, _template(f"{label}: the index \1 is out of range for an axis of length \2"))
        leave()


def _report_failure(workspace: Expression, template: Expression, *numbers: Expression) -> None:
    format_text((words(workspace) + Word.TEXT).view(BYTE), TEXT_BYTES, template, *numbers)
    words(workspace)[Word.STATUS] = int(Status.FAILED)


def _report_index(workspace: Expression, index: Expression, length: Expression) -> None:
    """Several threads may meet a bad index at once. The first one reports."""
    header = words(workspace)
    with when(atomic("replace", header, Word.STATUS, int(Status.FINE), int(Status.BAD_INDEX)).equals(0)):
        header[Word.INDEX], header[Word.AXIS_LENGTH] = index, length


def _explain_index(workspace: Expression, template: Expression) -> None:
    header = words(workspace)
    with when(header[Word.STATUS].equals(int(Status.BAD_INDEX))):
        _report_failure(workspace, template, header[Word.INDEX], header[Word.AXIS_LENGTH])


def functions() -> list[Function]:
    return [
        define("report_failure", [POINTER, POINTER, *[INDEX] * MOST_NUMBERS], _report_failure),
        define("report_index", [POINTER, INDEX, INDEX], _report_index),
        define("explain_index", [POINTER, POINTER], _explain_index),
    ]
