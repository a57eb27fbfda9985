"""The cpu target's front door: a model from the cache if it is there, and otherwise from the compiler."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fusewright.errors import Error
from fusewright.ir import Graph
from fusewright.machine import host
from fusewright.machine.presets import named_processor
from fusewright.targets.cpu import cache
from fusewright.targets.model import Model, Options

OBJECTS_BETWEEN_COLLECTIONS = 500_000


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """A compile makes millions of small objects. At its usual pace, Python's collector takes a sixth of the time."""
    youngest, *older = gc.get_threshold()
    is_ours = 0 < youngest < OBJECTS_BETWEEN_COLLECTIONS
    try:
        if is_ours:
            gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS, *older)
        yield
    finally:
        if is_ours:
            gc.set_threshold(youngest, *older)


def compile_source(source: object, settings: object, make_graph: Callable[[], Graph], options: Options) -> Model:
    """`source` and the `repr` of `settings` must decide the graph that `make_graph` gives.

    If nothing does, `source` is None, and the graph itself is the key.
    """
    if options.precision != "float32":
        raise Error(f"the cpu target has no precision {options.precision!r}; it computes in the model's own")
    machine = host() if options.cpu in (None, "native") else named_processor(str(options.cpu), host().triple)
    settings = settings, options.strict, options.optimize, sorted(map(str, options.skip))
    entry = cache.entry_for(source, settings, machine, options)
    if entry and (found := entry.read()):
        return found
    from fusewright.targets.cpu.building import build  # A cache hit does not wait for the compiler's imports.

    with _collecting_seldom():
        model = build(make_graph, machine, options, cache_parts=entry is None)
    if entry:
        entry.write(model)
    return model
