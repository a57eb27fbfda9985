"""Printing. Everything is plain text, so no name from a model is ever read as markup or as a control sequence."""

from __future__ import annotations

import dataclasses
import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fusewright.tools import tables

DIFFERENCE_FOUND, USER_ERROR = 1, 2
UNLIMITED_WIDTH = 10_000
IN_ASCII = str.maketrans({"│": "|", "←": "<-"})


def printable(text: str) -> str:
    """Escapes control characters, and those that the output's encoding lacks. On Windows, a pipe's is not UTF-8."""
    text = "".join(item if item.isprintable() or item == "\n" else repr(item)[1:-1] for item in text)
    if (encoding := sys.stdout.encoding or "utf-8").lower().startswith("utf"):
        return text
    return text.translate(IN_ASCII).encode(encoding, "backslashreplace").decode(encoding)


def say(text: str = "", style: str = "") -> None:
    Console(soft_wrap=True).print(Text(printable(text), style))


def warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr)


def complain(problem: Exception) -> None:
    message = str(problem)
    if isinstance(problem, OSError) and problem.filename:
        message = f"{problem.filename}: {problem.strerror}"
    print(f"error: {printable(message) or type(problem).__name__}", file=sys.stderr)


def print_rows(columns: Sequence[str], rows: Iterable[Sequence[str]], figures: Sequence[str] = ()) -> None:
    """On a terminal, long cells fold to fit. In a pipe or a file, each row is one line."""
    headers = [
        Column(Text(name), justify="right", no_wrap=True) if name in figures else Column(Text(name), overflow="fold")
        for name in columns
    ]
    table = Table(*headers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if Console().is_terminal else UNLIMITED_WIDTH)
    with console.capture() as drawn:
        console.print(table)
    print("\n".join(map(str.rstrip, drawn.get().splitlines())))


def print_table(table: tables.Table) -> None:
    if table.heading:
        say(table.heading, "bold")
    rows = []
    for line, depth in tables.walk(table.lines):
        rows.append(texts := table.texts(line))
        texts[table.tree] = "│" * depth + texts[table.tree]
    figures = [column.name for column in table.columns if column.format]
    print_rows([column.name for column in table.columns], rows, figures)


def print_json(result: object) -> None:
    print(json.dumps(plain(result), indent=2))


def fields_of(record: object) -> dict[str, object]:
    assert dataclasses.is_dataclass(record)
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record) if field.repr}


def plain(item: object) -> object:
    """The item in JSON's types. JSON has no infinity or NaN, so these become strings."""
    if dataclasses.is_dataclass(item):
        item = fields_of(item)
    if isinstance(item, (np.ndarray, np.generic)):
        item = item.tolist()
    if isinstance(item, Mapping):
        return {str(name): plain(part) for name, part in item.items()}
    if isinstance(item, (list, tuple)):
        return list(map(plain, item))
    is_native = math.isfinite(item) if isinstance(item, float) else item is None or isinstance(item, (int, str))
    return item if is_native else str(item)
