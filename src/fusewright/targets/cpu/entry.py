"""The model as a CPython function: it checks the arrays, makes the outputs and calls the driver without the GIL.

Anything but plain arrays that suit the model goes to Python, which converts them or says what is wrong.
"""

from __future__ import annotations

import math
from typing import Any

from fusewright.codegen.language import (
    INDEX,
    INT,
    POINTER,
    Buffer,
    Expression,
    Function,
    Variable,
    all_of,
    builder,
    call,
    define,
    leave,
    let,
    lift,
    local,
    loop,
    otherwise,
    when,
)
from fusewright.ir import Requirement, Value
from fusewright.ir.attributes import symbols_in
from fusewright.ir.dimensions import LARGEST_SIZE, as_symbol
from fusewright.lower import Program
from fusewright.machine import Machine
from fusewright.targets.cpu import guards
from fusewright.targets.cpu.driver import Arguments
from fusewright.targets.cpu.interface import Mail, Status, Table, Word
from fusewright.targets.cpu.outputs import SMALLEST_LOAN
from fusewright.targets.cpu.runtime import words

HEADER = object.__basicsize__ // 8
TYPE, DATA, RANK, SHAPE, BASE, DTYPE, FLAGS = (HEADER + word for word in (-1, 0, 1, 2, 4, 5, 6))
"""The words of NumPy's array struct, which is part of its stable binary interface."""
ORDERED_AND_ALIGNED, WRITEABLE = 0x101, 0x400


def _python(name: str, *arguments: Any) -> Expression:
    return call(name, *arguments, result=POINTER)


def _fields(instance: Expression) -> Buffer:
    return Buffer(instance, INDEX)


def _same_dtype(*dtypes: Expression) -> Expression:
    """Unpickled dtypes are copies, so this compares their scalar types, and the bytes of kind, code and byte order."""
    first, second = (_fields(dtype.to(POINTER)) + HEADER for dtype in dtypes)
    return first[0].equals(second[0]) & ((first[1] ^ second[1]) & 0xFFFFFF).equals(0)


def _bytes(value: Value, shape: Buffer) -> Expression:
    return math.prod((shape[axis] for axis in range(value.rank)), start=lift(value.dtype.itemsize))


def _new_array(
    address: Expression, dtype: Expression, rank: Expression, shape: Expression, size: Expression
) -> Expression:
    """A small array owns its memory, and a large one borrows it."""
    table, null = _fields(address), lift(0, POINTER)
    loan, data, flags = Variable(null), Variable(null), Variable(0, INT)
    with when(size >= SMALLEST_LOAN):
        number = _python("PyLong_FromLongLong", size)
        loan.value = _python("PyObject_CallOneArg", table[Table.LEND].to(POINTER), number)
        call("Py_DecRef", number)
        with when(loan.value.equals(0)):
            leave(null)
        data.value, flags.value = _fields(loan.value)[DATA].to(POINTER), WRITEABLE
    call("Py_IncRef", dtype)
    kind, maker = (table[word].to(POINTER) for word in (Table.ARRAY_TYPE, Table.NEW_ARRAY))
    array = call(maker, kind, dtype, rank.to(INT), shape, null, data.value, flags.value, null, result=POINTER)
    with when(array.equals(0)):
        call("Py_DecRef", loan.value)
    with otherwise():
        _fields(array)[BASE] = loan.value.to(INDEX)
    return array


class Entry:
    def __init__(self, program: Program, machine: Machine) -> None:
        self.program, self.machine, self.layout = program, machine, Arguments(program.graph)
        self.inputs, self.outputs = program.graph.inputs, tuple(program.graph.outputs.values())

    def functions(self) -> list[Function]:
        return [
            define("new_array", [POINTER, POINTER, INDEX, POINTER, INDEX], _new_array, POINTER),
            define("accepts", [POINTER] * 3, self._accepts, INDEX),
            define("enter", [POINTER, POINTER, INDEX], self._enter, POINTER),
            define("run_named", [POINTER] * 2, lambda *given: _python("enter", *given, 0), POINTER),
            define("run_positional", [POINTER] * 2, lambda *given: _python("enter", *given, 1), POINTER),
        ]

    def _accepts(self, address: Expression, objects: Expression, layout_address: Expression) -> Expression:
        """Whether the objects are arrays that the driver can take as they are. If so, it fills in their arguments."""
        table, arguments, bound = _fields(address), _fields(layout_address), builder().bound

        def insist(*conditions: Any) -> None:
            with when(False if (condition := all_of(*conditions)) is True else ~condition):
                leave(lift(0))

        insist(_fields(table[Table.POOL].to(POINTER))[Mail.STARTED] >= table[Table.THREADS] - 1)
        comparisons = []
        for position, value in enumerate(self.inputs):
            array = _fields(Buffer(objects, POINTER)[position])
            insist(array.pointer.differs(0))
            insist(array[TYPE].equals(table[Table.ARRAY_TYPE]))
            insist(
                _same_dtype(array[DTYPE], table[Table.PORTS + 2 * position + 1]),
                (array + RANK).view(INT)[0].equals(value.rank),
                ((array + FLAGS).view(INT)[0] & ORDERED_AND_ALIGNED).equals(ORDERED_AND_ALIGNED),
            )
            arguments[self.layout.pointers[value]] = array[DATA]
            for axis, declared in enumerate(value.shape):
                size, symbol = _fields(array[SHAPE].to(POINTER))[axis], as_symbol(declared)
                if symbol and symbol not in bound:
                    bound[symbol] = arguments[self.layout.sizes[symbol]] = size
                    insist(size <= LARGEST_SIZE)
                else:
                    comparisons.append((size, declared))
        insist(*(size.equals(declared) for size, declared in comparisons))
        requirements: list[Requirement] = [item for item in self.program.requirements if guards.is_known(item.symbols)]
        types = [type for type in guards.symbolic_types(self.program) if guards.is_known(symbols_in(type))]
        insist(*map(guards.holds, requirements), guards.within_limits(types))
        return lift(1)

    def _enter(self, instance: Expression, given: Expression, positional: Expression) -> Expression:
        table = _fields(_fields(instance)[DATA].to(POINTER))
        arguments, objects = (
            local(INDEX, self.layout.count + 1),
            local(POINTER, len(self.inputs) + len(self.outputs) + 1),
        )
        results = objects + len(self.inputs)
        for position in loop(len(self.outputs)):
            results[position] = 0
        self._find_inputs(table, given, positional, objects, arguments)

        def give_up_if(condition: Expression, workspace: Expression | None = None) -> None:
            with when(condition):
                if workspace is not None:
                    _put_back(table, workspace)
                _drop(objects, len(self.inputs) + len(self.outputs))
                leave(lift(0, POINTER))

        def new_output(position: int, value: Value, shape: Buffer, workspace: Expression | None = None) -> Expression:
            dtype = table[Table.PORTS + 2 * (len(self.inputs) + position) + 1].to(POINTER)
            arguments = table.address(), dtype, value.rank, shape.address(), _bytes(value, shape)
            results[position] = array = _python("new_array", *arguments)
            give_up_if(array.equals(0), workspace)
            return _fields(array)[DATA]

        self.layout.bind_sizes(arguments)
        shape = local(INDEX, max((value.rank for value in self.outputs), default=0) + 1)
        for position, value in enumerate(self.outputs):
            if value not in self.layout.shapes:
                for axis, size in enumerate(value.shape):
                    shape[axis] = size
                arguments[self.layout.pointers[value]] = new_output(position, value, shape)
        taken = Variable(table[Table.FREE].to(POINTER))
        with when(taken.value.equals(0)):
            number = _python("PyObject_CallNoArgs", table[Table.NEW_WORKSPACE].to(POINTER))
            give_up_if(number.equals(0))
            taken.value = _python("PyLong_AsVoidPtr", number)
            call("Py_DecRef", number)
        with otherwise():
            table[Table.FREE] = words(taken.value)[Word.NEXT_FREE]
        workspace, thread = taken.value, _python("PyEval_SaveThread")
        call("run_model", workspace, table[Table.WEIGHTS].to(POINTER), arguments.address())
        call("PyEval_RestoreThread", thread)
        status = words(workspace)[Word.STATUS]
        with when(status.differs(0) & status.differs(int(Status.RAISED))):
            _python("PyObject_CallNoArgs", words(workspace)[Word.RAISE].to(POINTER))
        give_up_if(status.differs(0), workspace)
        for value, word in self.layout.shapes.items():
            data = new_output(self.outputs.index(value), value, arguments + word, workspace)
            _python(
                "memcpy",
                data.to(POINTER),
                arguments[self.layout.pointers[value]].to(POINTER),
                _bytes(value, arguments + word),
            )
        _put_back(table, workspace)
        _drop(objects, len(self.inputs))
        return self._package(table, positional, results)

    def _find_inputs(
        self, table: Buffer, given: Expression, positional: Expression, objects: Buffer, arguments: Buffer
    ) -> None:
        """Leaves a reference of its own to each array in `objects`, as other threads may change the dict."""
        count, accepted = len(self.inputs), Variable(0)

        def accept(fetch: Any) -> None:
            for position in loop(count):
                objects[position] = fetch(position)
            accepted.value = call("accepts", table.address(), objects.address(), arguments.address(), result=INDEX)
            for position in loop(let(accepted.value * count)):
                call("Py_IncRef", objects[position])

        with when(positional.differs(0)), when(call("PyTuple_Size", given, result=INDEX).equals(count)):
            accept(lambda position: _python("PyTuple_GetItem", given, position))
        with (
            when(_fields(given)[TYPE].equals(table[Table.DICT_TYPE])),
            when(call("PyDict_Size", given, result=INDEX).equals(count)),
        ):
            accept(lambda position: _python("PyDict_GetItem", given, table[Table.PORTS + 2 * position].to(POINTER)))
        with when(accepted.value.equals(0)):
            prepared = _python("PyObject_CallOneArg", table[Table.PREPARE + let(positional)].to(POINTER), given)
            with when(prepared.differs(0)):
                accept(lambda position: _python("PyTuple_GetItem", prepared, position))
                with when(accepted.value.equals(0)):
                    _python("PyObject_CallOneArg", table[Table.REFUSE].to(POINTER), prepared)
                call("Py_DecRef", prepared)
            with when(accepted.value.equals(0)):
                leave(lift(0, POINTER))

    def _package(self, table: Buffer, positional: Expression, results: Buffer) -> Expression:
        count = len(self.outputs)
        with when(positional.differs(0)):
            if count == 1:
                leave(results[0])
            else:
                packed = _python("PyTuple_New", count)
                for position in loop(count):
                    call("PyTuple_SetItem", packed, position, results[position], result=INT)
                leave(packed)
        named = _python("PyDict_New")
        for position in loop(count):
            call(
                "PyDict_SetItem",
                named,
                table[Table.PORTS + 2 * (len(self.inputs) + position)].to(POINTER),
                results[position],
                result=INT,
            )
        _drop(results, count)
        return named


def _drop(objects: Buffer, count: int) -> None:
    for position in loop(count):
        call("Py_DecRef", objects[position])


def _put_back(table: Buffer, workspace: Expression) -> None:
    state = words(workspace)
    state[Word.STATUS], state[Word.NEXT_FREE], table[Table.FREE] = 0, table[Table.FREE], workspace.to(INDEX)
