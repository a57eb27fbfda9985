"""The NumPy interpreter as a target."""

from __future__ import annotations

from functools import partial

from fusewright.evaluate import interpret
from fusewright.ir import Graph
from fusewright.targets.hybrid import refuse_unknown_ops
from fusewright.targets.model import Model, Options, Signature


def build(graph: Graph, options: Options) -> Model:
    refuse_unknown_ops(graph)
    return Model(Signature.of(graph), partial(interpret, graph))
