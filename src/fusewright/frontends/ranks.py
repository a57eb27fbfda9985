"""Inputs whose rank a file does not state."""

from __future__ import annotations

from fusewright.errors import UnsupportedError
from fusewright.ir import Graph


class UnknownRankError(UnsupportedError):
    """A graph needs the ranks of the inputs of these `names`. `interface` has the model's inputs and outputs alone."""

    names: tuple[str, ...]
    interface: Graph
