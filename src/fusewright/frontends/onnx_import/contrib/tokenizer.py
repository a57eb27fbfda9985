"""Tokenizer, which scikit-learn's text vectorisers are exported with. It runs on the host."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError, InputError
from fusewright.frontends.onnx_import.contrib import DOMAIN
from fusewright.frontends.onnx_import.host import run_on_host
from fusewright.frontends.onnx_import.node import Converted, OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import STRING, Array, TensorType, Value

if TYPE_CHECKING:
    import regex

ESCAPE_CLASS_OR_END = r"\\[pP]\{\^?\w+\}|\\x\w\w|\\.|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]|\$"
CHARACTER = r"(?:[^\\\[\]().*+?{}|^$]|\\[wWdD\W]|\[\^?(?:\\[wWdD\W]|[^\\\[\]])+\])"
WORD = re.compile(rf"(?:\\b)?{CHARACTER}+\+?(?:\\b)?")
SEPARATOR = re.compile(rf"{CHARACTER}\+?")
"""The usual patterns, for the faster `re`. They match no empty text, and their first match is the longest."""


@cache
def _compiled(pattern: str) -> regex.Pattern[str]:
    """A pattern of RE2, where the longest match wins, and the shorthand classes are ASCII."""
    import regex

    def translated(match: regex.Match[str]) -> str:
        if match[0] == r"\z" or (match[0] == "$" and "(?m" not in pattern):
            return r"\Z"
        return f"(?a:{match[0]})" if regex.search(r"\\[wWdDsSbB]|\[:", match[0]) else match[0]

    try:
        return regex.compile(regex.sub(ESCAPE_CLASS_OR_END, translated, pattern), regex.POSIX)
    except regex.error as problem:
        raise GraphError(f"{pattern!r} is no regular expression: {problem}") from None


@dataclass(frozen=True)
class Tokenizer:
    """A token matches `expression`, or else lies between `separators`. It has at least `shortest` characters."""

    expression: str
    separators: tuple[str, ...]
    shortest: int
    padding: str
    mark: bool

    def __call__(self, texts: Array) -> list[Array]:
        given = texts.ravel().tolist()
        if not all(isinstance(text, str) for text in given):
            raise InputError("it takes only strings")
        rows = [["\x02", *tokens, "\x03"] if self.mark else tokens for tokens in map(self._splitter, given)]
        width, padded = max(map(len, rows), default=0), []
        for row in rows:
            padded += row
            padded += [self.padding] * (width - len(row))
        return [np.fromiter(padded, STRING, len(padded)).reshape(*texts.shape, width)]

    @cached_property
    def _splitter(self) -> Callable[[str], list[str]]:
        if self.shortest == 1 and WORD.fullmatch(self.expression):
            return re.compile(self.expression, re.ASCII).findall
        if self.separators and all(map(SEPARATOR.fullmatch, self.separators)):
            split = re.compile("|".join(self.separators), re.ASCII).split
            return lambda text: [token for token in split(text) if len(token) >= self.shortest]
        return self._tokens

    def __reduce__(self) -> tuple[object, ...]:
        return Tokenizer, astuple(self)

    def _tokens(self, text: str) -> list[str]:
        if self.expression == "." or self.separators == ("",):
            return list(text)
        if self.expression:
            return list(self._matches(text))
        tokens = [text]
        for separator in map(_compiled, self.separators):
            tokens = [part for token in tokens for part in _between(separator, token) if len(part) >= self.shortest]
        return tokens

    def _matches(self, text: str) -> Iterator[str]:
        start = 0
        while start < len(text) and (match := _compiled(self.expression).search(text, start)):
            if len(match[0]) >= self.shortest:
                yield match[0]
            start = match.end() if len(match[0]) >= self.shortest else match.start() + 1


def _between(separator: regex.Pattern[str], text: str) -> Iterator[str]:
    start = 0
    while start < len(text) and (match := separator.search(text, start)):
        yield text[start : match.start()]
        start = max(match.end(), match.start() + 1)
    yield text[start:]


@converts("Tokenizer", domain=DOMAIN, runs="host")
def _(node: OnnxNode, texts: Value) -> Converted:
    expression, separators = node.text("tokenexp", ""), node.texts("separators", ())
    if bool(expression) == bool(separators) or (shortest := node.integer("mincharnum")) < 1:
        raise GraphError("it needs either tokenexp or separators, and a positive mincharnum")
    for pattern in (expression, *separators):
        _compiled(pattern)
    run = Tokenizer(expression, separators, shortest, node.text("pad_value"), node.flag("mark"))
    return run_on_host(node, types=[TensorType(STRING, (*texts.shape, ops.decided_size()))], run=run)
