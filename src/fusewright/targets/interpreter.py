"""The NumPy interpreter as a target."""

from __future__ import annotations

from functools import partial

from fusewright.evaluate import interpret
from fusewright.ir import Graph
from fusewright.targets.model import Model, Options


def build(graph: Graph, options: Options) -> Model:
    return Model(graph, partial(interpret, graph))
