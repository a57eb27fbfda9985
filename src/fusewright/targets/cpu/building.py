"""From a graph to a model that runs on this processor."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from fusewright.ir import Graph
from fusewright.ir.detaching import detached
from fusewright.lower import lower
from fusewright.machine import Machine
from fusewright.targets.cpu import cache
from fusewright.targets.cpu.generation import generate
from fusewright.targets.cpu.native import NativeModel
from fusewright.targets.hybrid import build_around_host_nodes
from fusewright.targets.model import Model, Options, Signature


def compile_for(
    machine: Machine, graph: Graph, skip: frozenset[str] = frozenset(), threads: int | None = None
) -> NativeModel:
    """Compiles a graph that has no host nodes, without the cache. `machine` and `threads` may exceed the host's."""
    executable, weights = generate(Signature.of(graph), lower(graph, machine, skip), machine)
    weights.move_into(executable.weights)
    return NativeModel(executable, threads, within_cores=False)


def skipped_passes(options: Options) -> frozenset[str]:
    return options.skip if options.optimize else options.skip | {"lower.integers"}


def build(make_graph: Callable[[], Graph], machine: Machine, options: Options, cache_parts: bool) -> Model:
    """With `cache_parts`, each graph that is compiled, the whole or a part between host nodes, is a cache entry.

    The graph is made here so that nothing refers to it by the time its weights are packed.
    """
    skip, store = skipped_passes(options), cache.object_store() if options.cache else None
    remaining: list[Callable[[], None]] = []

    def compile_part(graph: Graph) -> Model:
        entry = cache.entry_for(graph, ("optimised", sorted(skip)), machine, options) if cache_parts else None
        if entry and (found := entry.read()):
            return found
        executable, weights = generate(detached(Signature.of(graph)), lower(graph, machine, skip), machine, store)
        model = NativeModel(executable, options.threads)
        remaining.append(partial(weights.move_into, executable.weights))
        if entry:
            remaining.append(partial(entry.write, model))
        return model

    model = build_around_host_nodes(make_graph(), options, compile_part)
    for step in remaining:
        step()
    return model
