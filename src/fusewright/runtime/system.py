"""What the runtime needs of each operating system, as calls of its C library from generated code.

None of these functions is called with variable arguments, which Apple's ARM64 passes differently.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

from fusewright.codegen.language import (
    BYTE,
    INDEX,
    INT,
    POINTER,
    Buffer,
    Expression,
    call,
    let,
    lift,
    local,
    select,
    when,
)
from fusewright.machine import Machine
from fusewright.runtime.memory import HUGE_PAGE
from fusewright.runtime.words import Number, c_int, c_string, leave_if, null

NANOSECONDS = 10**9
CORE_SET_WORDS = 64


class System(ABC):
    """A `semaphore` is four words. Functions that give memory return from the function being traced if they fail."""

    @abstractmethod
    def allocate(self, size: Expression) -> Expression:
        """Zeroed pages, which take no memory until they are touched."""

    @abstractmethod
    def release(self, address: Expression, size: Expression) -> None: ...

    @abstractmethod
    def map_file(self, path: Expression, size: Buffer) -> Expression:
        """The file's bytes, shared and read-only. Their number goes to `size`."""

    @abstractmethod
    def unmap_file(self, address: Expression, size: Number) -> None: ...

    @abstractmethod
    def nanoseconds(self) -> Expression: ...

    @abstractmethod
    def seconds(self) -> Expression:
        """A clock that is quicker to read."""

    @abstractmethod
    def start_thread(self, handle: Buffer, function: Expression, argument: Expression) -> Expression:
        """Says whether it started."""

    @abstractmethod
    def join_thread(self, handle: Buffer) -> None: ...

    @abstractmethod
    def create_semaphore(self, semaphore: Buffer) -> None: ...

    @abstractmethod
    def destroy_semaphore(self, semaphore: Buffer) -> None: ...

    @abstractmethod
    def wait(self, semaphore: Buffer) -> None: ...

    @abstractmethod
    def post(self, semaphore: Buffer) -> None: ...

    def name_thread(self, name: str) -> None:  # noqa: B027
        """For debuggers and process lists."""

    def current_core(self) -> Expression:
        return lift(0)

    def avoid_core(self, core: Expression) -> None:  # noqa: B027
        """Moves this thread if the system has woken it on that core."""


class Posix(System):
    MAP_ANONYMOUS: int
    MONOTONIC_CLOCK: int
    READ, READ_AND_WRITE, MAP_SHARED, MAP_PRIVATE = 1, 3, 1, 2

    def _map(self, size: Expression, access: int, flags: int, file: Expression) -> Expression:
        """The address, or -1."""
        return call("mmap", null(), size, c_int(access), c_int(flags), file, 0, result=POINTER).to(INDEX)

    def _unmap(self, address: Expression, size: Number) -> None:
        call("munmap", address.to(POINTER), size, result=INT)

    def allocate(self, size: Expression) -> Expression:
        address = self._map(size, self.READ_AND_WRITE, self.MAP_PRIVATE | self.MAP_ANONYMOUS, c_int(-1))
        leave_if(address.equals(-1), null())
        return address.to(POINTER)

    def release(self, address: Expression, size: Expression) -> None:
        self._unmap(address, size)

    def map_file(self, path: Expression, size: Buffer) -> Expression:
        read_only, from_the_end = c_int(0), c_int(2)
        file = call("open", path, read_only, result=INT)
        leave_if(file < 0, null())
        size[0] = call("lseek", file, 0, from_the_end, result=INDEX)
        address = self._map(size[0], self.READ, self.MAP_SHARED, file)
        call("close", file, result=INT)
        leave_if(address.equals(-1), null())
        return address.to(POINTER)

    def unmap_file(self, address: Expression, size: Number) -> None:
        self._unmap(address, size)

    def nanoseconds(self) -> Expression:
        time = local(INDEX, 2)
        call("clock_gettime", c_int(self.MONOTONIC_CLOCK), time.address(), result=INT)
        return time[0] * NANOSECONDS + time[1]

    def seconds(self) -> Expression:
        return call("time", null(), result=INDEX)

    def start_thread(self, handle: Buffer, function: Expression, argument: Expression) -> Expression:
        return call("pthread_create", handle.address(), null(), function, argument, result=INT).equals(0)

    def join_thread(self, handle: Buffer) -> None:
        call("pthread_join", handle[0], null(), result=INT)


class Linux(Posix):
    MAP_ANONYMOUS, MONOTONIC_CLOCK, MADV_HUGEPAGE = 0x20, 1, 14

    def _in_pages(self, size: Expression) -> tuple[Expression, Expression]:
        """Whether so many bytes get huge pages, and their number rounded up to those if so."""
        huge = size >= HUGE_PAGE // 2
        return huge, select(huge, (size + (HUGE_PAGE - 1)) & -HUGE_PAGE, size)

    def allocate(self, size: Expression) -> Expression:
        huge, size = self._in_pages(size)
        first = super().allocate(size + select(huge, HUGE_PAGE, 0)).to(INDEX)
        skipped = select(huge, -first & (HUGE_PAGE - 1), 0)
        with when(skipped > 0):
            self._unmap(first, skipped)
        with when(huge):
            self._unmap(first + skipped + size, HUGE_PAGE - skipped)
            call("madvise", (first + skipped).to(POINTER), size, c_int(self.MADV_HUGEPAGE), result=INT)
        return (first + skipped).to(POINTER)

    def release(self, address: Expression, size: Expression) -> None:
        self._unmap(address, self._in_pages(size)[1])

    def map_file(self, path: Expression, size: Buffer) -> Expression:
        address = super().map_file(path, size)
        call("madvise", address, size[0], c_int(self.MADV_HUGEPAGE), result=INT)
        return address

    def create_semaphore(self, semaphore: Buffer) -> None:
        call("sem_init", semaphore.address(), c_int(0), c_int(0), result=INT)

    def destroy_semaphore(self, semaphore: Buffer) -> None:
        call("sem_destroy", semaphore.address(), result=INT)

    def wait(self, semaphore: Buffer) -> None:
        call("sem_wait", semaphore.address(), result=INT)

    def post(self, semaphore: Buffer) -> None:
        call("sem_post", semaphore.address(), result=INT)

    def name_thread(self, name: str) -> None:
        call("pthread_setname_np", call("pthread_self", result=INDEX), c_string(name), result=INT)

    def current_core(self) -> Expression:
        return call("sched_getcpu", result=INT).to(INDEX)

    def avoid_core(self, core: Expression) -> None:
        """Linux may leave a thread and its waker to take turns on one core. This moves it without pinning it."""
        allowed = local(INDEX, CORE_SET_WORDS)
        arguments = c_int(0), 8 * CORE_SET_WORDS, allowed.address()
        with (
            when(self.current_core().equals(core) & (core >= 0) & (core < 64 * CORE_SET_WORDS)),
            when(call("sched_getaffinity", *arguments, result=INT).equals(0)),
        ):
            for _ in range(2):
                allowed[let(core >> 6)] ^= 1 << (core & 63)
                call("sched_setaffinity", *arguments, result=INT)


class MacOS(Posix):
    """It has no unnamed POSIX semaphores, and CLOCK_UPTIME_RAW is its clock that counts less than microseconds."""

    MAP_ANONYMOUS, MONOTONIC_CLOCK, FOREVER = 0x1000, 8, -1

    def create_semaphore(self, semaphore: Buffer) -> None:
        semaphore[0] = call("dispatch_semaphore_create", 0, result=INDEX)

    def destroy_semaphore(self, semaphore: Buffer) -> None:
        call("dispatch_release", semaphore[0])

    def wait(self, semaphore: Buffer) -> None:
        call("dispatch_semaphore_wait", semaphore[0], self.FOREVER, result=INDEX)

    def post(self, semaphore: Buffer) -> None:
        call("dispatch_semaphore_signal", semaphore[0], result=INDEX)


class Windows(System):
    COMMIT_AND_RESERVE, MEM_RELEASE, PAGE_READONLY, PAGE_READWRITE, FILE_MAP_READ = 0x3000, 0x8000, 2, 4, 4
    GENERIC_READ, SHARE_READ_AND_DELETE, OPEN_EXISTING, INFINITE = -(2**31), 5, 3, -1
    UTF8, LONGEST_PATH = 65001, 32768

    def allocate(self, size: Expression) -> Expression:
        kind, access = c_int(self.COMMIT_AND_RESERVE), c_int(self.PAGE_READWRITE)
        address = call("VirtualAlloc", null(), size, kind, access, result=POINTER)
        leave_if(address.equals(0), null())
        return address

    def release(self, address: Expression, size: Expression) -> None:
        call("VirtualFree", address.to(POINTER), 0, c_int(self.MEM_RELEASE), result=INT)

    def map_file(self, path: Expression, size: Buffer) -> Expression:
        wide, zero = local(BYTE, 2 * self.LONGEST_PATH).address(), c_int(0)
        conversion = c_int(self.UTF8), zero, path, c_int(-1), wide, c_int(self.LONGEST_PATH)
        leave_if(call("MultiByteToWideChar", *conversion, result=INT).equals(0), null())
        access, sharing, mode = map(c_int, (self.GENERIC_READ, self.SHARE_READ_AND_DELETE, self.OPEN_EXISTING))
        file = call("CreateFileW", wide, access, sharing, null(), mode, zero, null(), result=INDEX)
        leave_if(file.equals(-1), null())
        call("GetFileSizeEx", file, size.address(), result=INT)
        mapping = call("CreateFileMappingW", file, null(), c_int(self.PAGE_READONLY), zero, zero, null(), result=INDEX)
        self._close(file)
        leave_if(mapping.equals(0), null())
        address = call("MapViewOfFile", mapping, c_int(self.FILE_MAP_READ), zero, zero, 0, result=POINTER)
        self._close(mapping)
        return address

    def unmap_file(self, address: Expression, size: Number) -> None:
        call("UnmapViewOfFile", address.to(POINTER), result=INT)

    def _close(self, handle: Expression) -> None:
        call("CloseHandle", handle, result=INT)

    def nanoseconds(self) -> Expression:
        clock = local(INDEX, 2)
        call("QueryPerformanceCounter", clock.address(0), result=INT)
        call("QueryPerformanceFrequency", clock.address(1), result=INT)
        ticks, rate = clock[0], clock[1]
        return ticks / rate * NANOSECONDS + ticks % rate * NANOSECONDS / rate

    def seconds(self) -> Expression:
        return call("GetTickCount64", result=INDEX) / 1000

    def start_thread(self, handle: Buffer, function: Expression, argument: Expression) -> Expression:
        handle[0] = call("CreateThread", null(), 0, function, argument, c_int(0), null(), result=INDEX)
        return handle[0].differs(0)

    def join_thread(self, handle: Buffer) -> None:
        self.wait(handle)
        self._close(handle[0])

    def create_semaphore(self, semaphore: Buffer) -> None:
        semaphore[0] = call("CreateSemaphoreW", null(), c_int(0), c_int(2**31 - 1), null(), result=INDEX)

    def destroy_semaphore(self, semaphore: Buffer) -> None:
        self._close(semaphore[0])

    def wait(self, semaphore: Buffer) -> None:
        call("WaitForSingleObject", semaphore[0], c_int(self.INFINITE), result=INT)

    def post(self, semaphore: Buffer) -> None:
        call("ReleaseSemaphore", semaphore[0], c_int(1), null(), result=INT)


def system_of(machine: Machine) -> System:
    return Windows() if "windows" in machine.triple else MacOS() if "apple" in machine.triple else Linux()
