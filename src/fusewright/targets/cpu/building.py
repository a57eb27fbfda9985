"""From a graph to a model that runs on this processor."""

from __future__ import annotations

from fusewright.errors import Error
from fusewright.ir import Graph
from fusewright.lower import lower
from fusewright.machine import Machine, host, thread_count
from fusewright.targets.cpu.executable import generate
from fusewright.targets.cpu.native import NativeModel
from fusewright.targets.hybrid import build_around_host_nodes
from fusewright.targets.model import Model, Options


def compile_for(
    machine: Machine, graph: Graph, skip: frozenset[str] = frozenset(), threads: int | None = None
) -> NativeModel:
    """Compiles a graph that has no host nodes. `machine` and `threads` may exceed what the host has."""
    executable = generate(graph, lower(graph, machine, skip), machine)
    return NativeModel(executable, threads or getattr(machine, "threads", None) or thread_count())


def build(graph: Graph, options: Options) -> Model:
    if options.precision != "float32":
        raise Error(f"the cpu target has no precision {options.precision!r}; it computes in the model's own")
    machine, threads = host(options.threads), thread_count(options.threads)
    skip = options.skip if options.optimize else options.skip | {"lower.integers"}
    return build_around_host_nodes(graph, options, lambda part: compile_for(machine, part, skip, threads))
