"""What a session must know of a compiled model. It is plain data, so a cached model needs no compiler.

The compiled model takes the caller's inputs, the cache flag if there is one, each state, and the length of each cache.
It gives the caller's outputs, an update for each state, and the placement of each cache that has one.
"""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.ir import Array, Shape, TensorType, Type

CACHE_FLAG = "use_cache_branch"
"""The input that tells one of Optimum's merged decoders whether this is a later call."""


@dataclass(frozen=True)
class State:
    name: str
    type: TensorType
    first_shape: Shape
    """In terms of the sizes of the first call's inputs."""
    growing_axis: int | None = None
    drops_oldest: bool = False
    """Whether it grows only up to a window's length."""
    written_once: bool = False


@dataclass(frozen=True)
class Cache:
    """States that grow together, in place.

    The compiled model takes each as a buffer with room to spare, and gives only its new positions. Their length is
    the first size of an empty array. A placement says where each batch entry's new positions start, and then the new
    length; without one they go at the end.
    """

    members: tuple[int, ...]
    """Places among the plan's states."""
    axis: int
    placement: int | None = None
    """Its place among the results that follow the caller's outputs."""


@dataclass(frozen=True)
class StatePlan:
    """`inputs`, `outputs` and `defaults` are those that the caller sees, and `defaults` has the initial values too."""

    inputs: dict[str, Type]
    outputs: dict[str, Type]
    defaults: dict[str, Array]
    states: tuple[State, ...] = ()
    caches: tuple[Cache, ...] = ()
    flag: Shape | None = None
    """The shape of the cache flag."""
