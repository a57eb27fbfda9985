"""What every target returns: a model that can be called."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fusewright.errors import InputError
from fusewright.ir import Graph, Type


@dataclass(frozen=True)
class Options:
    """The options of `compile` that concern a target."""

    threads: int | None = None
    strict: bool = False
    optimize: bool = True
    skip: frozenset[str] = frozenset()
    precision: str = "float32"
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Options that only one target knows."""


class Model:
    """A compiled model.

    `inputs` and `outputs` give the types by name. `host_nodes` names the nodes that run outside generated code.
    """

    run: Callable[[Mapping[str, Any]], dict[str, Any]]
    """Maps inputs by name to new arrays by name, in the order of `outputs`."""

    def __init__(
        self, graph: Graph, run: Callable[[Mapping[str, Any]], dict[str, Any]], host_nodes: tuple[str, ...] = ()
    ):
        self.inputs: dict[str, Type] = {value.name: value.type for value in graph.inputs}
        self.outputs: dict[str, Type] = {name: value.type for name, value in graph.outputs.items()}
        self.defaults, self.metadata = graph.defaults, graph.metadata
        self.run, self.host_nodes = run, host_nodes

    def __call__(self, *arrays: Any) -> Any:
        """Run on inputs in order. The result is one array, or a tuple if the model has several outputs."""
        if len(arrays) > len(self.inputs):
            raise InputError(f"the model's inputs are {list(self.inputs)}, but it got {len(arrays)} arrays")
        results = tuple(self.run(dict(zip(self.inputs, arrays, strict=False))).values())
        return results[0] if len(results) == 1 else results

    def __repr__(self) -> str:
        return f"<Model {self.inputs} -> {self.outputs}>"
