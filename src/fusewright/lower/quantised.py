"""Quantised ops, restated as the ops that have kernels."""

from __future__ import annotations

from fusewright.ir import Graph
from fusewright.kernels.machine import Machine


def lower_quantised(graph: Graph, machine: Machine) -> Graph:
    return graph
