"""How many threads a model uses, in generated code, so that Python and exported models agree.

The default is one for each physical core, since two threads on one core share its arithmetic units. A caller may ask
for as many as there are logical processors. Both counts stay within the process's affinity and its cgroups' quotas.
"""

from __future__ import annotations

from functools import partial

from fusewright.codegen.language import (
    BOOL,
    BYTE,
    INDEX,
    INT,
    POINTER,
    Buffer,
    Expression,
    Function,
    Variable,
    call,
    clamp,
    define,
    forever,
    let,
    lift,
    local,
    loop,
    no_more_than,
    select,
    stop,
    when,
)
from fusewright.runtime.layout import MOST_THREADS
from fusewright.runtime.system import CORE_SET_WORDS, Linux, MacOS, System
from fusewright.runtime.text import format_text
from fusewright.runtime.words import Number, c_int, c_string, leave_if, null

PATH_BYTES = FILE_BYTES = 4096
CGROUP_VERSIONS = {
    "0::": ("/sys/fs/cgroup", "/cpu.max", ""),
    ":cpu,cpuacct:": ("/sys/fs/cgroup/cpu", "/cpu.cfs_quota_us", "/cpu.cfs_period_us"),
    ":cpu:": ("/sys/fs/cgroup/cpu", "/cpu.cfs_quota_us", "/cpu.cfs_period_us"),
}
"""By what precedes the group in /proc/self/cgroup: the mount, and the files of the quota and the period."""
Counts = tuple[Expression, Expression]
"""Physical cores and logical processors."""


def _read_file(
    root: Expression, first: Expression, second: Expression, third: Expression, into: Expression
) -> Expression:
    """Reads the file whose path is the four strings, as a string. Gives its length, which is 0 if there is no file."""
    path, content, used = local(BYTE, PATH_BYTES), Buffer(into, BYTE), lift(0)
    for part in (root, first, second, third):
        used = used + format_text(path + let(used), PATH_BYTES - used, part)
    content[0] = 0
    file = call("open", path.address(), c_int(0), result=INT)
    leave_if(file < 0, lift(0))
    length = clamp(call("read", file, into, FILE_BYTES // 2 - 1, result=INDEX), 0, FILE_BYTES)
    call("close", file, result=INT)
    content[let(length)] = 0
    return length


def _read(root: Expression, into: Buffer, *parts: str | Expression) -> Expression:
    strings = [c_string(part) if isinstance(part, str) else part for part in (*parts, "", "")[:3]]
    return call("read_file", root, *strings, into.address(), result=INDEX)


def _next_number(position: Buffer) -> Expression:
    """Parses the integer where `position` points, and moves it on. Other text, such as "max", gives 0."""
    return call("strtol", position[0], position.address(), c_int(10), result=INDEX)


def _within_quotas(root: Expression, cores: Expression) -> Expression:
    """A quota on any enclosing group holds too. Inside a container, only the mount's own folder may exist."""
    listing, content, position = local(BYTE, FILE_BYTES), local(BYTE, FILE_BYTES), local(POINTER, 1)
    least = Variable(cores)
    for marker, (mount, quota_file, period_file) in CGROUP_VERSIONS.items():
        _read(root, listing, "/proc/self/cgroup")
        found = call("strstr", listing.address(), c_string(marker + "/"), result=POINTER)
        with when(found.differs(0)):
            group = Buffer(found, BYTE) + len(marker)
            group[let(call("strcspn", group.address(), c_string("\n"), result=INDEX))] = 0
            with forever():
                length = _read(root, content, mount, group.address(), quota_file)
                if period_file:
                    _read(root, content + let(length), mount, group.address(), period_file)
                position[0] = content.address()
                quota, period = _next_number(position), _next_number(position)
                with when((quota > 0) & (period > 0)):
                    least.value = no_more_than(least.value, (quota + period - 1) / select(period > 0, period, 1))
                slash = call("strrchr", group.address(), c_int(ord("/")), result=POINTER)
                stop(slash.equals(0))
                Buffer(slash, BYTE)[0] = 0
    return least.value


def _bit(mask: Buffer, number: Number) -> Expression:
    return (mask[let(lift(number) >> 6)] >> (lift(number) & 63)) & 1


def _linux(root: Expression) -> Counts:
    """A physical core is known by the first logical processor in its list of siblings."""
    allowed, seen = local(INDEX, CORE_SET_WORDS), local(INDEX, CORE_SET_WORDS)
    name, content, position = local(BYTE, 128), local(BYTE, FILE_BYTES), local(POINTER, 1)
    physical, logical = Variable(0), Variable(0)
    for word in loop(CORE_SET_WORDS):
        allowed[word] = seen[word] = 0
    call("sched_getaffinity", c_int(0), 8 * CORE_SET_WORDS, allowed.address(), result=INT)
    for processor in loop(64 * CORE_SET_WORDS):
        with when(_bit(allowed, processor).differs(0)):
            format_text(name, 128, c_string("/sys/devices/system/cpu/cpu\1/topology/thread_siblings_list"), processor)
            length, position[0] = _read(root, content, name.address()), content.address()
            core = select(length > 0, _next_number(position), lift(processor)) & (64 * CORE_SET_WORDS - 1)
            physical.value += 1 - _bit(seen, core)
            logical.value += 1
            seen[let(core >> 6)] |= 1 << (core & 63)
    most = _within_quotas(root, logical.value)
    return no_more_than(physical.value, most), most


def sysctl(name: str) -> Expression:
    """One of macOS's integer settings, or 0 if it has none of that name."""
    result, size = local(INDEX, 1), local(INDEX, 1)
    result[0], size[0] = 0, 8
    call("sysctlbyname", c_string(name), result.address(), size.address(), null(), 0, result=INT)
    return result[0]


def _macos() -> Counts:
    """Only performance cores count by default, since every parallel loop would wait for an efficiency core."""
    fast = sysctl("hw.perflevel0.physicalcpu")
    return select(fast > 0, fast, sysctl("hw.physicalcpu")), sysctl("hw.logicalcpu")


def _windows() -> Counts:
    """Within the process's group of at most 64 processors. A record starts with a mask and a relationship."""
    record_words, most_records, processor_core = 4, 1024, 0
    masks, records, length = local(INDEX, 2), local(INDEX, record_words * most_records), local(INT, 1)
    physical, logical = Variable(0), Variable(0)
    masks[0], length[0] = 0, 8 * record_words * most_records
    process = call("GetCurrentProcess", result=INDEX)
    call("GetProcessAffinityMask", process, masks.address(0), masks.address(1), result=INT)
    allowed = select(masks[0].equals(0), -1, masks[0])  # It is 0 for a process with threads in several groups.
    with when(call("GetLogicalProcessorInformation", records.address(), length.address(), result=INT).differs(0)):
        for number in loop(let(length[0].to(INDEX) / (8 * record_words))):
            record = records + number * record_words
            mask = select((record + 1).view(INT)[0].equals(processor_core), record[0] & allowed, 0)
            physical.value += mask.to(BOOL).to(INDEX)
            for bit in loop(64):
                logical.value += (mask >> bit) & 1
    return physical.value, logical.value


def _count_threads(system: System, wanted: Expression, root: Expression) -> Expression:
    """`wanted` is 0 for the default. `root` goes before the paths of Linux's files, and is empty but in tests."""
    physical, logical = (
        _linux(root) if isinstance(system, Linux) else _macos() if isinstance(system, MacOS) else _windows()
    )
    return clamp(select(wanted > 0, no_more_than(wanted, logical), physical), 1, MOST_THREADS)


def functions(system: System) -> list[Function]:
    reading = [define("read_file", [POINTER] * 5, _read_file, INDEX)] if isinstance(system, Linux) else []
    return [*reading, define("count_threads", [INDEX, POINTER], partial(_count_threads, system), INDEX)]
