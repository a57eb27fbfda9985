"""A compiled model whose state is hidden from its callers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fusewright.targets.model import Model
from fusewright.targets.state.session import Session


class StatefulModel(Model):
    """It has one session of its own, which `run` and calls use."""

    def __init__(self, compiled: Model, own: Session | None = None) -> None:
        metadata = dict(compiled.metadata)
        self.compiled, self._plan = compiled, metadata.pop("state_plan")
        self._own = own or self.session()
        inputs, outputs = self._plan.inputs, self._plan.outputs
        defaults = {name: array for name, array in self._plan.defaults.items() if name in inputs}
        seen = replace(
            compiled.signature, inputs=inputs, outputs=outputs, defaults=defaults, metadata=metadata, requirements=()
        )
        super().__init__(seen, self._own.run, compiled.host_nodes)

    @property
    def threads(self) -> int:
        """That of the compiled model, on the targets that have one. All sessions share it."""
        return int(getattr(self.compiled, "threads"))  # noqa: B009

    @threads.setter
    def threads(self, wanted: int | None) -> None:
        setattr(self.compiled, "threads", wanted)  # noqa: B010

    def session(self) -> Session:
        return Session(self.compiled, self._plan)

    def reset(self) -> None:
        self._own.reset()

    def __call__(self, *arrays: object) -> Any:
        return self._own(*arrays)

    def __reduce__(self) -> tuple[object, ...]:
        return StatefulModel, (self.compiled, self._own.copy())


def with_sessions(compiled: Model) -> Model:
    """The model for callers, given that of a graph from `plan_state`."""
    return StatefulModel(compiled) if "state_plan" in compiled.metadata else compiled
