"""The stages that `compile` takes a model through, one at a time, under compile's own options."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, TypedDict

from fusewright import api, ops
from fusewright.files import PathLike
from fusewright.frontends import read
from fusewright.frontends.state_option import StateOption, apply_state_option
from fusewright.ir import Graph, Node, Value, rebuild
from fusewright.rewrite import Explanation, Rule
from fusewright.targets.hybrid import is_numeric, needs_host

if TYPE_CHECKING:
    from fusewright.lower import Program, Step

BODY_NAMES = {"then": "then branch", "otherwise": "else branch", "body": "loop body"}


class Options(TypedDict, total=False):
    """The keyword arguments of `compile`. Each stage takes those that concern it."""

    shapes: api.Shapes | None
    signature: str | None
    state: StateOption
    optimize: bool
    rules: Iterable[Rule]
    skip: Iterable[str]
    threads: int | None
    target: str
    strict: bool
    precision: str
    cache: bool


def read_rules(paths: Iterable[PathLike]) -> list[Rule]:
    """The rules in users' Python files."""
    from fusewright.rules import load_rules

    return [rule for path in paths for rule in load_rules(path)]


def loaded(source: object, options: Options, keep_unknown: bool = False) -> Graph:
    """With `keep_unknown`, unsupported ops become opaque nodes and are not refused."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"there is no option {min(unknown)!r}")
    graph = read(source, shapes=options.get("shapes"), signature=options.get("signature"), keep_unknown=keep_unknown)
    return apply_state_option(graph, options.get("state"))


def optimised(graph: Graph, options: Options, explanation: Explanation | None = None) -> Graph:
    if not options.get("optimize", True):
        return graph
    return api.optimize(graph, rules=options.get("rules", ()), skip=options.get("skip", ()), explanation=explanation)


def lowered(graph: Graph, options: Options) -> Program:
    """The kernels and the memory plan of an optimised graph, for this machine's CPU. Host nodes are left out."""
    from fusewright.lower import lower
    from fusewright.machine import host

    return lower(_without_host_nodes(graph), host(), skip=frozenset(options.get("skip", ())))


def _without_host_nodes(graph: Graph) -> Graph:
    """What a host node reads becomes an output, and what it gives an input."""
    inputs, handed_over = list(graph.inputs), dict[str, Value]()

    def cut(node: Node, operands: Sequence[Value | None]) -> list[Value] | None:
        if node.op is ops.constant_op or not needs_host(node):
            return None
        place = f"the host node {node.origins[0] if node.origins else node.op.name}"
        for value in filter(None, operands):
            if value.node and value.constant is None:
                handed_over[f"to {place} ({len(handed_over)})"] = value
        for value in node.outputs:
            inputs.append(Value(value.type, f"from {place} ({len(inputs)})"))
        return inputs[-len(node.outputs) :]

    apart = rebuild(graph, cut, inputs=inputs)
    outputs = {name: value for name, value in (apart.outputs | handed_over).items() if is_numeric(value)}
    computed = {name: value for name, value in outputs.items() if value.node or value in graph.inputs}
    return apart.replace(inputs=list(filter(is_numeric, inputs)), outputs=computed)


def compiled(graph: Graph, options: Options) -> api.Model:
    """A graph that is already loaded, with its state as ordinary inputs and outputs. It is kept out of the cache."""
    plain: Options = {**options, "shapes": None, "signature": None, "state": False, "cache": False}
    return api.compile(graph, **plain)


def thread_count(wanted: int | None) -> int:
    """The threads that a compiled model would use."""
    from fusewright.targets.cpu.generation import runtime_library

    return runtime_library().count_threads(wanted)


def variants(steps: Iterable[Step]) -> dict[Step, list[str]]:
    """For each step, the names of the algorithms and special paths that its kernel takes on this machine."""
    from fusewright.lower.generation import function_of, structure
    from fusewright.machine import host

    machine, known, found = host(), dict[Hashable, list[str]](), {}
    for step in filter(is_kernel, steps):
        if (key := structure(step)) not in known:
            known[key] = list(function_of(step, machine, "kernel").variants)
        found[step] = known[key]
    return found


def is_kernel(step: Step) -> bool:
    """As against control flow."""
    from fusewright.kernels.catalogue import KERNELS

    return step.anchor is None or step.anchor.op in KERNELS
