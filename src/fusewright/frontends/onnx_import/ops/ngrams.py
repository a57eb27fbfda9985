"""TfIdfVectorizer, which counts the n-grams of a vocabulary in rows of tokens. It runs on the host."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.host import run_on_host
from fusewright.frontends.onnx_import.node import Converted, OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Array, TensorType, Value

Token = int | str
ONE = np.float32(1)
"""`np.add.at` is fast only if it needs no cast."""


class Ngrams:
    """The vocabulary's n-grams of one length, as rows of token numbers, and the column in which each is counted.

    They form a trie. A level's nodes are sorted keys, each made from the parent's place and the next token.
    """

    def __init__(self, tokens: Array, columns: Array, base: int) -> None:
        self.base, self.levels = base, list[Array]()
        places = tokens[:, 0]
        for following in tokens.T[1:]:
            keys, places = np.unique(places * base + following, return_inverse=True)
            self.levels.append(keys)
        self.columns = np.full(max(base, len(tokens)), -1)
        self.columns[places] = columns

    def found_in(self, tokens: Array, distance: int) -> tuple[Array, Array]:
        """The row and the column of each occurrence, with its tokens `distance` apart."""
        rows, starts = tokens[:, : max(tokens.shape[1] - distance * len(self.levels), 0)].nonzero()
        places = tokens[rows, starts]
        for number, keys in enumerate(self.levels, 1):
            wanted = places * self.base + tokens[rows, starts + number * distance]
            places = keys.searchsorted(wanted)
            known = keys.take(places, mode="clip") == wanted
            rows, starts, places = rows[known], starts[known], places[known]
        columns = self.columns[places]
        return rows[known := columns >= 0], columns[known]


class NgramCounter:
    def __init__(self, node: OnnxNode) -> None:
        pool: Sequence[Token] = node.texts("pool_strings", ()) or node.integers("pool_int64s", ())
        columns, mode = np.array(node.integers("ngram_indexes")), node.choice("mode", "TF", "IDF", "TFIDF")
        self.numbers = {token: number for number, token in enumerate(dict.fromkeys(pool), 1)}
        """0 stands for any other token."""
        self.width, self.skips, self.binary = int(columns.max()) + 1, node.integer("max_skip_count"), mode == "IDF"
        self.ngrams = list(self._ngrams(node, np.array([self.numbers[token] for token in pool]), columns))
        weights = np.array(node.numbers("weights", ()), np.float32)
        if columns.min() < 0 or self.skips < 0 or len(weights) not in (0, len(columns)):
            raise GraphError("ngram_indexes and max_skip_count cannot be negative, and each n-gram needs one weight")
        self.weights: Array | None = None
        if len(weights) and mode != "TF":
            self.weights = np.zeros(self.width, np.float32)
            self.weights[columns] = weights

    def _ngrams(self, node: OnnxNode, pool: Array, columns: Array) -> Iterator[Ngrams]:
        shortest, longest = node.integer("min_gram_length"), node.integer("max_gram_length")
        for length, (start, end) in enumerate(itertools.pairwise((*node.integers("ngram_counts"), len(pool))), 1):
            tokens = pool[start:end].reshape(-1, length)
            own, columns = np.split(columns, [len(tokens)])
            if len(tokens) and shortest <= length <= longest:
                yield Ngrams(tokens, own, len(self.numbers) + 1)

    def __call__(self, x: Array) -> list[Array]:
        rows = len(x) if x.ndim == 2 else 1
        numbers = map(self.numbers.get, x.ravel().tolist(), itertools.repeat(0))
        tokens = np.fromiter(numbers, np.int64, x.size).reshape(rows, x.shape[-1] if x.ndim else 1)
        counts = np.zeros((rows, self.width), np.float32)
        for ngrams in self.ngrams:
            for skip in range(min(self.skips, tokens.shape[1]) + 1 if ngrams.levels else 1):
                found_rows, columns = ngrams.found_in(tokens, skip + 1)
                np.add.at(counts.ravel(), found_rows * self.width + columns, ONE)
        if self.binary:
            np.minimum(counts, 1, out=counts)
        if self.weights is not None:
            counts *= self.weights
        return [counts if x.ndim == 2 else counts[0]]


@converts("TfIdfVectorizer", runs="host")
def _(node: OnnxNode, tokens: Value) -> Converted:
    if tokens.rank > 2:
        raise GraphError(f"it needs a vector or a matrix of tokens, not {tokens.type}")
    node.ignore("pool_int64s")  # Strings take precedence.
    counter = NgramCounter(node)
    return run_on_host(node, types=[TensorType(np.float32, (*tokens.shape[:-1], counter.width))], run=counter)
