"""A progress bar for long compiles."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
PATIENCE_SECONDS = 0.5


def progress(items: Sequence[Item], description: str) -> Iterator[Item]:
    """The items. If going through them takes long and standard error is a terminal, a bar shows there meanwhile."""
    start, is_terminal = time.monotonic(), sys.stderr and sys.stderr.isatty()
    for position, item in enumerate(items):
        if is_terminal and time.monotonic() - start > PATIENCE_SECONDS:
            from rich.console import Console
            from rich.progress import track

            yield from track(
                items[position:], description, len(items), position, console=Console(stderr=True), transient=True
            )
            return
        yield item
