"""The CPython function through which every model is called, in generated code.

It unpacks the arrays, has the model check them, makes the outputs and runs the model without the GIL. Anything but
plain arrays that suit the model goes to Python, which converts them or says what is wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from fusewright.codegen.language import (
    INDEX,
    INT,
    POINTER,
    Buffer,
    Expression,
    Function,
    Variable,
    call,
    choose,
    define,
    leave,
    let,
    lift,
    loop,
    otherwise,
    when,
)
from fusewright.ir import Dimension
from fusewright.runtime.failures import has_failed
from fusewright.runtime.layout import SIZE_NOT_KNOWN, Output, Status, Table, Tensor, Word
from fusewright.runtime.output_memory import SMALLEST_LOAN
from fusewright.runtime.system import System
from fusewright.runtime.words import Number, copy_bytes, leave_if, null, words
from fusewright.runtime.workspace import give_back, output_record

HEADER = object.__basicsize__ // 8
TYPE, DATA, RANK, SHAPE, BASE, DTYPE, FLAGS = (HEADER + word for word in (-1, 0, 1, 2, 4, 5, 6))
"""The words of NumPy's array struct, which is part of its stable binary interface."""
ORDERED_AND_ALIGNED, WRITEABLE = 0x101, 0x400


def _python(name: str, *arguments: Number) -> Expression:
    return call(name, *arguments, result=POINTER)


def _same_dtype(*dtypes: Expression) -> Expression:
    """Unpickled dtypes are copies, so this compares their scalar types, and the bytes of kind, code and byte order."""
    first, second = (words(dtype) + HEADER for dtype in dtypes)
    return first[0].equals(second[0]) & ((first[1] ^ second[1]) & 0xFFFFFF).equals(0)


class _Call:
    """One call's view of the model's `Table` and of its workspace. Ports are the inputs and then the outputs."""

    def __init__(self, table: Expression, workspace: Expression) -> None:
        self.table, self.workspace = words(table), workspace
        self.input_count, self.output_count = let(self.table[Table.INPUT_COUNT]), let(self.table[Table.OUTPUT_COUNT])
        own = words(workspace) + let(self.table[Table.ENTRY_WORDS])
        self.arrays = own.view(POINTER)
        """A reference to each port's array, or null."""
        self.tensors = own + self.input_count + self.output_count

    def pointer(self, word: Dimension) -> Expression:
        return self.table[word].to(POINTER)

    def name(self, port: Dimension) -> Expression:
        return self.pointer(Table.PORTS + 2 * port)

    def dtype(self, port: Dimension) -> Expression:
        return self.pointer(Table.PORTS + 2 * port + 1)

    def outputs(self) -> Iterator[tuple[Dimension, Buffer]]:
        for position in loop(self.output_count):
            yield self.input_count + position, output_record(self.workspace, position)

    def hold(self, port: Dimension, array: Expression) -> None:
        earlier, self.arrays[port] = self.arrays[port], array
        with when(earlier.differs(0)):
            call("Py_DecRef", earlier)

    def call_model(self, function: Word) -> None:
        call(words(self.workspace)[function].to(POINTER), self.workspace, self.tensors.address())


def _accept(table: Expression, workspace: Expression, given: Expression, positional: Expression) -> Expression:
    """Whether `given` is a complete tuple or dict of arrays that the model can take as they are."""
    frame, refused = _Call(table, workspace), lift(0)

    def from_tuple(port: Dimension) -> Expression:
        call("Py_IncRef", array := _python("PyTuple_GetItem", given, port))
        return array

    leave_if(positional.equals(0) & words(given)[TYPE].differs(frame.table[Table.DICT_TYPE]), refused)
    leave_if(call("PyObject_Size", given, result=INDEX).differs(frame.input_count), refused)
    for port in loop(frame.input_count):
        # A reference of our own keeps the array alive if another thread changes the dict.
        item = choose(
            positional.differs(0),
            lambda: from_tuple(port),
            lambda: _python("PyObject_GetItem", given, frame.name(port)),
            POINTER,
        )
        frame.hold(port, item)
        with when(item.equals(0)):
            call("PyErr_Clear")
            leave(refused)
        array, tensor = words(item), frame.tensors + port * Tensor.WORDS
        leave_if(array[TYPE].differs(frame.table[Table.ARRAY_TYPE]), refused)
        plain = ((array + FLAGS).view(INT)[0] & ORDERED_AND_ALIGNED).equals(ORDERED_AND_ALIGNED)
        leave_if(~(plain & _same_dtype(array[DTYPE], frame.dtype(port))), refused)
        tensor[Tensor.DATA], tensor[Tensor.SHAPE], tensor[Tensor.RANK] = array[DATA], array[SHAPE], array[RANK]
    words(workspace)[Word.STATUS] = int(Status.FINE)
    frame.call_model(Word.CHECK)
    return (~has_failed(workspace)).to(INDEX)


def _new_array(address: Expression, dtype: Expression, record: Expression) -> Expression:
    """For an `Output`. A small array owns its memory, and a large one borrows it."""
    table, output = words(address), words(record)
    loan, data, flags = Variable(null()), Variable(null()), Variable(0, INT)
    with when(output[Output.BYTES] >= SMALLEST_LOAN):
        number = _python("PyLong_FromLongLong", output[Output.BYTES])
        loan.value = _python("PyObject_CallOneArg", table[Table.LEND].to(POINTER), number)
        call("Py_DecRef", number)
        leave_if(loan.value.equals(0), null())
        data.value, flags.value = words(loan.value)[DATA].to(POINTER), WRITEABLE
    call("Py_IncRef", dtype)
    kind, maker = (table[word].to(POINTER) for word in (Table.ARRAY_TYPE, Table.NEW_ARRAY))
    rank, shape = output[Output.RANK].to(INT), output.address(Output.SHAPE)
    array = call(maker, kind, dtype, rank, shape, null(), data.value, flags.value, null(), result=POINTER)
    with when(array.equals(0)):
        call("Py_DecRef", loan.value)
    with otherwise():
        words(array)[BASE] = loan.value.to(INDEX)
    return array


def _take_inputs(frame: _Call, given: Expression, positional: Expression) -> None:
    def is_refused(feed: Expression, positional: Number) -> Expression:
        return call("accept", frame.table.address(), frame.workspace, feed, positional, result=INDEX).equals(0)

    with when(is_refused(given, positional)):
        prepared = _python("PyObject_CallOneArg", frame.pointer(Table.PREPARE_NAMED + let(positional)), given)
        leave_if(prepared.equals(0), null())
        refused = is_refused(prepared, 1)
        with when(refused):
            _python("PyObject_CallOneArg", frame.pointer(Table.REFUSE), prepared)
        call("Py_DecRef", prepared)
        leave_if(refused, null())


def _run(table: Expression, workspace: Expression, given: Expression, positional: Expression) -> Expression:
    frame = _Call(table, workspace)

    def new_output(port: Dimension, output: Buffer) -> Expression:
        frame.arrays[port] = array = _python("new_array", table, frame.dtype(port), output.address())
        leave_if(array.equals(0), null())
        return words(array)[DATA]

    _take_inputs(frame, given, positional)
    for port, output in frame.outputs():
        with when(output[Output.BYTES].differs(SIZE_NOT_KNOWN)):
            output[Output.DATA] = new_output(port, output)
    thread = _python("PyEval_SaveThread")
    frame.call_model(Word.RUN)
    call("PyEval_RestoreThread", thread)
    with when(has_failed(workspace)):
        with when(words(workspace)[Word.STATUS].differs(int(Status.INTERRUPTED))):
            call("PyErr_SetString", frame.pointer(Table.ERROR_TYPE), words(workspace).address(Word.TEXT))
        leave(null())
    for port, output in frame.outputs():
        with when(frame.arrays[port].equals(0)):
            copy_bytes(new_output(port, output), output[Output.DATA], output[Output.BYTES])
    return _results(frame, positional)


def _results(frame: _Call, positional: Expression) -> Expression:
    def hand_over(port: Dimension) -> Expression:
        array, frame.arrays[port] = frame.arrays[port], 0
        return array

    with when(positional.differs(0)):
        with when(lift(frame.output_count).equals(1)):
            leave(hand_over(frame.input_count))
        packed = _python("PyTuple_New", frame.output_count)
        leave_if(packed.equals(0), null())
        for port, _ in frame.outputs():
            call("PyTuple_SetItem", packed, port - frame.input_count, hand_over(port), result=INT)
        leave(packed)
    named = _python("PyDict_New")
    leave_if(named.equals(0), null())
    for port, _ in frame.outputs():
        with when(call("PyDict_SetItem", named, frame.name(port), frame.arrays[port], result=INT).differs(0)):
            call("Py_DecRef", named)
            leave(null())
    return named


def _entry(positional: bool) -> Callable[[Expression, Expression], Expression]:
    def enter(instance: Expression, given: Expression) -> Expression:
        table = words(instance)[DATA].to(POINTER)
        model = words(table)[Table.MODEL].to(POINTER)
        workspace = call("take_workspace", model, result=POINTER)
        with when(workspace.equals(0)):
            leave(_python("PyErr_NoMemory"))
        frame, header, threads = _Call(table, workspace), words(workspace), words(model)[Word.THREADS]
        with when(header[Word.THREADS].differs(threads)):
            header[Word.THREADS] = threads
        result = _python("run_from_python", table, workspace, given, int(positional))
        for port in loop(frame.input_count + frame.output_count):
            frame.hold(port, null())
        give_back(workspace)
        return result

    return enter


def _poll_signals(system: System, workspace: Expression) -> None:
    """Lets Python handle signals, at most once a second, since taking the GIL can mean waiting."""
    header, now = words(workspace), system.seconds()
    with when(now.differs(header[Word.LAST_POLL])):
        header[Word.LAST_POLL] = now
        held = call("PyGILState_Ensure", result=INT)
        with when(call("PyErr_CheckSignals", result=INT).differs(0)):
            header[Word.STATUS] = int(Status.INTERRUPTED)
        call("PyGILState_Release", held)


def entry_functions(system: System) -> list[Function]:
    return [
        define("accept", [POINTER, POINTER, POINTER, INDEX], _accept, INDEX),
        define("new_array", [POINTER] * 3, _new_array, POINTER),
        define("run_from_python", [POINTER, POINTER, POINTER, INDEX], _run, POINTER),
        define("run_named", [POINTER] * 2, _entry(positional=False), POINTER),
        define("run_positional", [POINTER] * 2, _entry(positional=True), POINTER),
        define("poll_signals", [POINTER], partial(_poll_signals, system)),
    ]
