"""The cpu target's front door: a model from the cache if it is there, and otherwise from the compiler."""

from __future__ import annotations

from collections.abc import Callable

from fusewright.errors import Error
from fusewright.ir import Graph
from fusewright.machine import host
from fusewright.machine.presets import named_processor
from fusewright.targets.cpu import cache
from fusewright.targets.model import Model, Options


def compile_source(source: object, settings: object, make_graph: Callable[[], Graph], options: Options) -> Model:
    """`source` and the `repr` of `settings` must decide the graph that `make_graph` gives.

    If nothing does, `source` is None, and the graph itself is the key.
    """
    if options.precision != "float32":
        raise Error(f"the cpu target has no precision {options.precision!r}; it computes in the model's own")
    machine = host()
    settings = settings, options.strict, options.optimize, sorted(map(str, options.skip))
    machine = named_processor(options.cpu, machine.triple) if options.cpu not in (None, "native") else machine
    entry = cache.entry_for(source, settings, machine, options)
    if entry and (found := entry.read()):
        return found
    from fusewright.targets.cpu.building import build  # A cache hit does not wait for the compiler's imports.

    model = build(make_graph, machine, options, cache_parts=entry is None)
    if entry:
        entry.write(model)
    return model
