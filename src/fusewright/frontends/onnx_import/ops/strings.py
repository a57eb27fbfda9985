"""StringNormalizer. ONNX's reference also strips accents and drops empty strings, which no runtime does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.host import run_on_host
from fusewright.frontends.onnx_import.node import Converted, OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import STRING, Array, TensorType, Value


@dataclass(frozen=True)
class Normaliser:
    stopwords: tuple[str, ...]
    case_sensitive: bool
    case: str
    ascii_only: bool

    def __call__(self, texts: Array) -> list[Array]:
        kept = texts.ravel().tolist()
        if self.stopwords:
            compared = self._in_case(kept, self._comparison)
            kept = [text for text, key in zip(kept, compared, strict=True) if key not in self._stopwords] or [""]
        return [np.array(self._in_case(kept, self.case), STRING).reshape(*texts.shape[:-1], len(kept))]

    @property
    def _comparison(self) -> str:
        return "NONE" if self.case_sensitive else "LOWER"

    @cached_property
    def _stopwords(self) -> set[str]:
        return set(self._in_case(self.stopwords, self._comparison))

    def _in_case(self, texts: Sequence[str], case: str) -> Sequence[str]:
        """As in C, a character changes by itself, and never into several."""
        if case == "NONE":
            return texts
        change = str.lower if case == "LOWER" else str.upper

        def by_character(text: str) -> str:
            if self.ascii_only:
                return getattr(text.encode(errors="surrogatepass"), change.__name__)().decode(errors="surrogatepass")
            return text.translate({ord(old): new for old in set(text) if len(new := change(old)) == 1})

        return [change(text) if str.isascii(text) else by_character(text) for text in texts]


@converts("StringNormalizer", runs="host")
def _(node: OnnxNode, texts: Value) -> Converted:
    if texts.rank not in (1, 2):
        raise GraphError(f"it needs a vector or one row of strings, not {texts.type}")
    stopwords, case = node.texts("stopwords", ()), node.choice("case_change_action", "NONE", "LOWER", "UPPER")
    run = Normaliser(stopwords, node.flag("is_case_sensitive"), case, node.text("locale", "") in ("C", "POSIX"))
    shape = (*texts.shape[:-1], ops.decided_size() if stopwords else texts.shape[-1])
    return run_on_host(node, types=[TensorType(STRING, shape)], run=run)
