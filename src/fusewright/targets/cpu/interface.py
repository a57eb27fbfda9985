"""What generated code and the Python that loads it agree on. Loading needs nothing else of the compiler."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from fusewright.ir import Array
from fusewright.machine import Machine
from fusewright.targets.model import Signature

SCRATCH_REGIONS = 32
WORDS = 32
"""The length of a mailbox. Processors fetch cache lines in pairs, so each of its two parts has a pair."""


class Mail(IntEnum):
    """The words of a mailbox. The caller's is the first: its `STATE` says that the pool is taken."""

    STATE = 0
    FUNCTION = 1
    RECORD = 2
    COUNT = 3
    THREADS = 4
    NEXT = 5
    """How much of this thread's part has been taken."""
    NEAR = 8
    UNTIL_PROBE = 9
    """In the first mailbox: whether light work is worth sharing, and for how many more jobs that is believed."""
    ASLEEP = 16
    LOCK = 17
    WAKER = 18
    """The core of the thread that woke this one."""
    STARTED = 19
    """In the first mailbox, the number of threads that exist besides the caller."""


class Word(IntEnum):
    """The words of a workspace."""

    THREADS = 0
    STATUS = 1
    MESSAGE = 2
    """Which of the model's messages tells what failed."""
    FIRST = 3
    SECOND = 4
    """Two numbers for the message, or the region and the size to `GROW`."""
    POOL = 5
    GROW = 6
    RAISE = 7
    LAST_POLL = 8
    NEXT_FREE = 9
    REGIONS = 16


class Status(IntEnum):
    FINE = 0
    FAILED = 1
    BAD_INDEX = 2
    RAISED = 3
    """Python's error indicator is set."""


class Table(IntEnum):
    """The words of the function's `self`. A name and a dtype for each input, then each output, follow them."""

    FREE = 0
    """The first idle workspace. The GIL guards this list."""
    WEIGHTS = 1
    POOL = 2
    ARRAY_TYPE = 3
    DICT_TYPE = 4
    NEW_ARRAY = 5
    THREADS = 6
    NEW_WORKSPACE = 7
    LEND = 8
    REFUSE = 9
    PREPARE = 10
    """For a dict, and in the next word for a tuple."""
    PORTS = 12


@dataclass
class Executable:
    """A compiled graph as plain data, which the cache stores and pickling sends."""

    signature: Signature
    machine: Machine
    objects: list[bytes]
    weights: Array
    regions: int
    messages: list[str]
