"""The records that the runtime, a model's code and Python share. Each is an array of 64-bit words."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from fusewright.ir.types import LARGEST_RANK

MOST_THREADS = 2048
MAILBOX_WORDS = 32
"""Processors fetch cache lines in pairs, so each half of a mailbox fills a pair."""
POOL_BYTES = 8 * MOST_THREADS * MAILBOX_WORDS
TEXT_BYTES = 1024
SIZE_NOT_KNOWN = -1


class Mail(IntEnum):
    """A pool is a mailbox for each thread. The first is the caller's, and its `STATE` says that the pool is taken."""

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
    WAKER = 17
    """The core of the thread that woke this one."""
    STARTED = 18
    """In the first mailbox: the number of threads besides the caller."""
    NUMBER = 19
    HANDLE = 20
    SEMAPHORE = 24


class Word(IntEnum):
    """The header of a workspace, which is the memory of one call at a time.

    The words before `BUSY` describe the model. A loaded model is just those words, and each of its workspaces starts
    as a copy. The later words change in every call, so they are kept off the cache lines that other threads read.
    """

    THREADS = 0
    POOL = 1
    WEIGHTS = 2
    CHECK = 3
    RUN = 4
    """The model's two functions. Each takes a workspace and an array of `Tensor`s, and leaves a `STATUS`."""
    ALLOCATE = 5
    RELEASE = 6
    """The functions that get and free the memory of regions."""
    POLL = 7
    """A function that long loops call with the workspace, so that they can be interrupted, or null."""
    FIRST_REGION = 8
    REGION_ZERO = 9
    LENGTH = 10
    """Offsets in words; see `Layout`."""
    NEXT = 11
    """A model's workspaces form a list, which only grows."""
    BUSY = 16
    STATUS = 17
    INDEX = 18
    AXIS_LENGTH = 19
    """The numbers of a `BAD_INDEX`."""
    LAST_POLL = 20
    MODEL = 21
    """The words of which this workspace began as a copy."""
    TEXT = 32
    """The message of a call that `FAILED`."""
    OUTPUTS = TEXT + TEXT_BYTES // 8


class Status(IntEnum):
    FINE = 0
    FAILED = 1
    BAD_INDEX = 2
    """A kernel met an index out of range. The driver turns this into `FAILED`, with the node's name."""
    INTERRUPTED = 3


class Tensor(IntEnum):
    """An input. It is `model_tensor` of an exported header, so the rank is a 32-bit integer."""

    DATA = 0
    SHAPE = 1
    RANK = 2
    WORDS = 3


class Output(IntEnum):
    """The check fills in an output's shape, and then the caller sets `DATA`.

    If the shape depends on data, `BYTES` is `SIZE_NOT_KNOWN` until the run, which then sets `DATA` too.
    """

    DATA = 0
    BYTES = 1
    RANK = 2
    SHAPE = 3
    WORDS = SHAPE + LARGEST_RANK


class Region(IntEnum):
    """A block of working memory that grows on request."""

    DATA = 0
    CAPACITY = 1
    WORDS = 2


class Table(IntEnum):
    """What the Python entry knows of a model. A name and a dtype follow for each input, and then each output."""

    MODEL = 0
    INPUT_COUNT = 1
    OUTPUT_COUNT = 2
    ENTRY_WORDS = 3
    NEW_ARRAY = 4
    ARRAY_TYPE = 5
    DICT_TYPE = 6
    ERROR_TYPE = 7
    LEND = 8
    REFUSE = 9
    PREPARE_NAMED = 10
    PREPARE_POSITIONAL = 11
    PORTS = 12


@dataclass
class Layout:
    """A workspace holds the header, an `Output` for each output, the open sizes, the entry's words and the regions.

    Kernels number their scratch regions from 0 up, and the driver numbers its own from -1 down.
    """

    inputs: int
    outputs: int
    sizes: int
    driver_regions: int = 0
    scratch_regions: int = 0

    @property
    def first_size(self) -> int:
        return Word.OUTPUTS + self.outputs * Output.WORDS

    @property
    def entry_words(self) -> int:
        """Where the Python entry keeps a reference to each input and output, and then a `Tensor` for each input."""
        return self.first_size + self.sizes

    def new_region(self) -> int:
        self.driver_regions += 1
        return -self.driver_regions

    def offsets(self) -> dict[Word, int]:
        first = self.entry_words + self.inputs + self.outputs + self.inputs * Tensor.WORDS
        zero = first + self.driver_regions * Region.WORDS
        return {
            Word.FIRST_REGION: first,
            Word.REGION_ZERO: zero,
            Word.LENGTH: zero + self.scratch_regions * Region.WORDS,
        }
