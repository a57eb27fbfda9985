"""Samples for a model with state, which are its successive calls."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from numpy.typing import ArrayLike

from fusewright.errors import InputError
from fusewright.ir import Array, Graph
from fusewright.ir.state import state_pairs
from fusewright.targets.state.planning import plan_state
from fusewright.targets.state.session import Session
from fusewright.transforms.quantize.samples import observer


def with_state_filled(graph: Graph, samples: Iterable[Mapping[str, ArrayLike]]) -> Iterator[Mapping[str, ArrayLike]]:
    """Each sample with the state that the earlier ones left, unless it has its own.

    A sample whose sizes do not suit that state begins a new session.
    """
    if not (pairs := state_pairs(graph)):
        yield from samples
        return
    planned, feed = plan_state(graph, in_place=False), dict[str, ArrayLike]()
    observe = observer(planned, planned.outputs.values())

    def call(*arrays: ArrayLike) -> tuple[Array, ...] | Array:
        feed.update(zip((value.name for value in planned.inputs), arrays, strict=True))
        results = tuple(map(observe(feed).__getitem__, planned.outputs.values()))
        return results[0] if len(results) == 1 else results

    session = Session(call, planned.metadata["state_plan"])
    for sample in samples:
        if not isinstance(sample, Mapping):
            raise InputError(f"a sample must be a dict of inputs, not {type(sample).__name__}")
        state, inputs = ({name: sample[name] for name in sample if (name in pairs) == kind} for kind in (True, False))
        try:
            session.state = state
            session.run(inputs)
        except InputError:
            session.reset()
            session.state = state
            session.run(inputs)
        yield dict(feed)
