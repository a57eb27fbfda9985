"""The four functions of an exported header, in generated code. A handle has its own threads, workspace and state."""

from __future__ import annotations

from enum import IntEnum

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
    loop,
    select,
    when,
)
from fusewright.ir.dimensions import round_up
from fusewright.machine import Machine
from fusewright.runtime.failures import has_failed
from fusewright.runtime.held_tensors import release_held
from fusewright.runtime.layout import POOL_BYTES, Layout, Status, Word
from fusewright.runtime.pool import stop_threads
from fusewright.runtime.processor_check import feature_tests
from fusewright.runtime.system import system_of
from fusewright.runtime.weights_file import HEADER, MAGIC, WeightsFile
from fusewright.runtime.words import address_of, c_string, leave_if, null, words
from fusewright.targets.cpu.export.session import STARTED, Session


class Handle(IntEnum):
    """A handle starts with the words that describe a model, and ends with its session and then its pool."""

    FILE = Word.BUSY
    FILE_BYTES = FILE + 1
    SESSION = FILE + 2


class CEntry:
    def __init__(
        self, name: str, machine: Machine, layout: Layout, session: Session, file: WeightsFile, threads: int | None
    ) -> None:
        self.name, self.machine, self.system = name, machine, system_of(machine)
        self.layout, self.session, self.file, self.default_threads = layout, session, file, threads or 0
        self.pool_offset = round_up(8 * (Handle.SESSION + session.words), 4096)

    def helpers(self) -> list[Function]:
        return [
            define("map_file", [POINTER] * 2, lambda path, size: self.system.map_file(path, words(size)), POINTER),
            define("fill_handle", [POINTER, POINTER, INDEX], self._fill, POINTER),
        ]

    def public(self) -> list[Function]:
        return [
            define(f"{self.name}_open", [POINTER, INT, POINTER], self._open, POINTER),
            define(f"{self.name}_run", [POINTER] * 3, self._run, POINTER),
            define(f"{self.name}_reset", [POINTER], self._reset),
            define(f"{self.name}_close", [POINTER], self._close),
        ]

    def _open(self, path: Expression, threads: Expression, error: Expression) -> Expression:
        def report(message: Expression) -> None:
            with when(error.differs(0)):
                Buffer(error, POINTER)[0] = message

        handle = call("allocate_pages", self.pool_offset + POOL_BYTES, result=POINTER)
        with when(handle.equals(0)):
            report(c_string("there is not enough memory for the model"))
            leave(null())
        report(problem := call("fill_handle", handle, path, threads.to(INDEX), result=POINTER))
        leave_if(problem.equals(0), handle)
        call(f"{self.name}_close", handle)
        return null()

    def _fill(self, address: Expression, path: Expression, threads: Expression) -> Expression:
        """Gives null, or what is wrong."""

        def refuse_unless(condition: Expression, message: str) -> None:
            leave_if(~condition, c_string(message))

        handle, file = words(address), self.file
        refuse_unless(threads >= 0, "the number of threads must be 0, for all cores, or positive")
        refuse_unless(path.differs(0), "the path of the weights file is null")
        for feature, is_present in feature_tests(self.machine):
            refuse_unless(is_present, f"this processor lacks {feature}; export the model again for an older cpu")
        mapped = call("map_file", path, handle.address(Handle.FILE_BYTES), result=POINTER)
        refuse_unless(mapped.differs(0), "the weights file cannot be read: it is missing, empty or not permitted")
        handle[Handle.FILE], size = mapped.to(INDEX), handle[Handle.FILE_BYTES]
        refuse_unless(size >= HEADER.size, "the weights file is damaged: it is cut short")
        refuse_unless(file.starts_with_header(mapped, len(MAGIC)), "this is not a weights file, or it is damaged")
        refuse_unless(file.starts_with_header(mapped), "the weights file belongs to another export, or is damaged")
        refuse_unless(size.equals(file.size), "the weights file is damaged: its length is wrong")
        refuse_unless(file.has_right_checksum(mapped), "the weights file is damaged: its checksum is wrong")
        wanted = select(threads > 0, threads, self.default_threads)
        handle[Word.THREADS] = call("count_threads", wanted, c_string(""), result=INDEX)
        handle[Word.POOL], handle[Word.WEIGHTS] = address.to(INDEX) + self.pool_offset, mapped.to(INDEX) + HEADER.size
        handle[Word.ALLOCATE] = address_of("allocate_pages").to(INDEX)
        handle[Word.RELEASE] = address_of("release_pages").to(INDEX)
        for word, offset in self.layout.offsets().items():
            handle[word] = offset
        refuse_unless(
            call("take_workspace", address, result=POINTER).differs(0), "there is not enough memory for the model"
        )
        return null()

    def _run(self, address: Expression, inputs: Expression, outputs: Expression) -> Expression:
        plan = self.session.plan
        for role, pointer, needed in (
            ("handle", address, True),
            ("inputs", inputs, plan.inputs),
            ("outputs", outputs, plan.outputs),
        ):
            if needed:
                leave_if(pointer.equals(0), c_string(f"the pointer to the {role} is null"))
        workspace = words(address)[Word.NEXT].to(POINTER)
        words(workspace)[Word.STATUS] = int(Status.FINE)
        call("run_session", workspace, words(address).address(Handle.SESSION), inputs, outputs)
        message: Expression = select(has_failed(workspace), words(workspace).address(Word.TEXT), null())
        return message

    def _reset(self, address: Expression) -> None:
        with when(address.differs(0)):
            words(address)[Handle.SESSION + STARTED] = 0

    def _close(self, address: Expression) -> None:
        leave_if(address.equals(0))
        handle = words(address)
        stop_threads(self.system, handle + self.pool_offset // 8)
        for number in loop(self.session.held_count):
            release_held(address, self.session.held(handle + Handle.SESSION, number))
        call("free_workspaces", address)
        with when(handle[Handle.FILE].differs(0)):
            self.system.unmap_file(handle[Handle.FILE], handle[Handle.FILE_BYTES])
        call("release_pages", address, self.pool_offset + POOL_BYTES)
