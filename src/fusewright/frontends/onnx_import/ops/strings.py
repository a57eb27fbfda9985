"""StringNormalizer. ONNX's reference also strips accents and drops empty strings, which no runtime does."""

from __future__ import annotations

from dataclasses import dataclass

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
        comparison = "NONE" if self.case_sensitive else "LOWER"
        stopwords = {self._in_case(word, comparison) for word in self.stopwords}
        kept = [
            self._in_case(text, self.case) for text in texts.flat if self._in_case(text, comparison) not in stopwords
        ]
        return [np.array(kept or [""] * bool(stopwords), STRING).reshape(*texts.shape[:-1], -1)]

    def _in_case(self, text: str, case: str) -> str:
        """As in C, a character changes by itself, and never into several."""
        if case == "NONE":
            return text
        change = str.lower if case == "LOWER" else str.upper
        if text.isascii():
            return change(text)
        return "".join(
            old if len(new := change(old)) > 1 or (self.ascii_only and not old.isascii()) else new for old in text
        )


@converts("StringNormalizer", runs="host")
def _(node: OnnxNode, texts: Value) -> Converted:
    if texts.rank not in (1, 2):
        raise GraphError(f"it needs a vector or one row of strings, not {texts.type}")
    stopwords, case = node.texts("stopwords", ()), node.choice("case_change_action", "NONE", "LOWER", "UPPER")
    run = Normaliser(stopwords, node.flag("is_case_sensitive"), case, node.text("locale", "") in ("C", "POSIX"))
    shape = (*texts.shape[:-1], ops.decided_size() if stopwords else texts.shape[-1])
    return run_on_host(node, types=[TensorType(STRING, shape)], run=run)
