"""What every target returns: a model that can be called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from fusewright.errors import Error, InputError
from fusewright.ir import Array, Graph, Requirement, Type, Value
from fusewright.targets.state.plan import StatePlan
from fusewright.targets.state.session import Session


@dataclass(frozen=True)
class Options:
    """The options of `compile` that concern a target."""

    threads: int | None = None
    strict: bool = False
    optimize: bool = True
    skip: frozenset[str] = frozenset()
    precision: str = "float32"
    cache: bool = True
    ahead_of_time: bool = False
    """Whether the compile is only meant to fill the cache, so that a failure to write there is an error."""
    cpu: str | None = None
    """Ahead of time: a named processor to compile for, in place of this one."""


def checked_threads(threads: object) -> int | None:
    if threads is None:
        return None
    if not isinstance(threads, Integral) or int(threads) < 1:
        raise Error(f"threads must be a positive integer, not {threads!r}")
    return int(threads)


@dataclass(frozen=True)
class Signature:
    """All that a compiled model keeps of its graph."""

    inputs: dict[str, Type]
    outputs: dict[str, Type]
    defaults: dict[str, Array]
    metadata: dict[str, Any]
    requirements: tuple[Requirement, ...]

    @classmethod
    def of(cls, graph: Graph) -> Signature:
        inputs = {value.name: value.type for value in graph.inputs}
        outputs = {name: value.type for name, value in graph.outputs.items()}
        return cls(inputs, outputs, graph.defaults, graph.metadata, graph.requirements)

    def graph(self) -> Graph:
        """A graph without nodes, against which to check inputs."""
        inputs = [Value(type, name) for name, type in self.inputs.items()]
        return Graph(inputs, {}, defaults=self.defaults, requirements=self.requirements)

    def name(self, arrays: Sequence[object]) -> dict[str, object]:
        if len(arrays) > len(self.inputs):
            raise InputError(f"the model's inputs are {list(self.inputs)}, but it got {len(arrays)} arrays")
        return dict(zip(self.inputs, arrays, strict=False))


class Model:
    """A compiled model.

    `inputs` and `outputs` give the types by name. `host_nodes` names the nodes that run outside generated code.
    """

    run: Callable[[Mapping[str, Any]], dict[str, Any]]
    """Maps inputs by name to new arrays by name, in the order of `outputs`."""
    parts: Sequence[Model] = ()
    """The compiled models that this one calls."""

    def __init__(
        self, signature: Signature, run: Callable[..., dict[str, Any]], host_nodes: tuple[str, ...] = ()
    ) -> None:
        self.signature, self.run, self.host_nodes = signature, run, host_nodes
        self.inputs, self.outputs = signature.inputs, signature.outputs
        self.defaults, self.metadata = signature.defaults, signature.metadata

    @property
    def threads(self) -> int:
        """How many threads a call may use on the cpu target. It can be assigned, and None restores the default."""
        return max((part.threads for part in self.parts), default=1)

    @threads.setter
    def threads(self, wanted: int | None) -> None:
        for part in self.parts:
            part.threads = wanted

    def __call__(self, *arrays: object) -> Any:
        """Run on inputs in order. The result is one array, or a tuple if the model has several outputs."""
        results = tuple(self.run(self.signature.name(arrays)).values())
        return results[0] if len(results) == 1 else results

    def session(self) -> Session:
        """A new history of calls, with a state of its own. It shares the model's code and weights."""
        return Session(self, StatePlan(self.inputs, self.outputs, self.defaults))

    def reset(self) -> None:
        """Takes the state that `run` keeps, if the model has any, back to its start."""

    def __repr__(self) -> str:
        return f"<Model {self.inputs} -> {self.outputs}>"
