"""The `shapes=` and `outputs=` options, which mean the same for every format."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping, Sequence

from fusewright.errors import Error
from fusewright.ir import Dimension, Graph, Shape, Symbol, TensorType, specialise
from fusewright.ir.dimensions import LARGEST_SIZE, as_dimension, as_symbol
from fusewright.ir.state import state_updates

Shapes = Mapping[str, Sequence[int | str | None]]
RANK_CHANGES = "a rank changes"
"""How a requirement starts that only keeps a tensor's rank fixed. With other sizes, the file gives another graph."""


def sizes_fixed_by(shapes: Shapes, declared: Mapping[str, Shape]) -> dict[Symbol, Dimension]:
    """What `shapes` says of the symbols in the inputs' `declared` shapes. None and -1 leave a size as it is."""
    if not isinstance(shapes, Mapping):
        raise Error(f"shapes= must map input names to sizes, but is {shapes!r}")
    sizes: dict[Symbol, Dimension] = {}
    for name, shape in shapes.items():
        if name not in declared:
            raise Error(f"shapes= names {name!r}, but the model's inputs are {list(declared)}")
        mismatch = f"shapes= gives {name!r} the shape {shape!r}, but the model declares {list(declared[name])}"
        if isinstance(shape, str) or not isinstance(shape, Collection) or len(shape) != len(declared[name]):
            raise Error(mismatch)
        for old, given in zip(declared[name], shape, strict=True):
            if given is None or (new := as_dimension(given)) in (-1, old):
                continue
            symbol = as_symbol(old)
            if symbol is None or (isinstance(new, int) and not 0 <= new <= LARGEST_SIZE):
                raise Error(mismatch)
            if sizes.setdefault(symbol, new) != new:
                raise Error(f"{mismatch}, and {symbol} is {sizes[symbol]} elsewhere")
    return sizes


def check_outputs(outputs: Sequence[str], available: Collection[str]) -> None:
    if not outputs:
        raise Error("outputs= must name at least one value")
    for name in outputs:
        if name not in available:
            similar = difflib.get_close_matches(str(name), available)
            raise Error(f"the model has no value {name!r}" + f"; similar names are {similar}" * bool(similar))


def select(graph: Graph, shapes: Shapes | None, outputs: Sequence[str] | None) -> Graph:
    """Apply both options to a graph that is already built. Inputs that the chosen outputs do not need are dropped."""
    if outputs is not None:
        values = (*(value for node in graph.nodes for value in node.outputs), *graph.inputs)
        named = {value.name: value for value in values if value.name} | graph.outputs
        check_outputs(outputs, named)
        chosen = {name: named[name] for name in outputs}
        chosen |= state_updates(graph, chosen.values())
        graph = without_unused_inputs(graph.replace(outputs=chosen, requirements=()))
    if not shapes:
        return graph
    declared = {value.name: value.shape for value in graph.inputs if isinstance(value.type, TensorType)}
    return specialise(graph, sizes_fixed_by(shapes, declared))


def with_stored_sizes(graph: Graph) -> Graph:
    """A TFLite file stores a size for each axis that it leaves open. This is the graph with those sizes."""
    stored = graph.metadata.get("stored_shapes", {})
    pairs = (pair for value in graph.inputs for pair in zip(value.shape, stored.get(value.name, ()), strict=False))
    sizes = {symbol: new for old, new in pairs if (symbol := as_symbol(old))} if stored else {}
    return specialise(graph, sizes) if sizes else graph


def without_unused_inputs(graph: Graph) -> Graph:
    """An input counts as used if it is read, or if it is the only place to learn a size."""
    kept = {value for value in graph.inputs if value in graph.users or value in graph.roots}
    missing = {symbol for node in graph.nodes for symbol in node.symbols}
    for value in sorted(graph.inputs, key=lambda value: value not in kept):
        if isinstance(value.type, TensorType) and (found := missing & set(map(as_symbol, value.shape))):
            kept.add(value)
            missing -= found
    inputs = [value for value in graph.inputs if value in kept]
    defaults = {value.name: graph.defaults[value.name] for value in inputs if value.name in graph.defaults}
    return graph.replace(inputs=inputs, defaults=defaults)
