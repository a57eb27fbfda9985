"""Compiles a graph for any platform, and writes its three files."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from fusewright.codegen.language import Function
from fusewright.codegen.llvm.functions import Module
from fusewright.codegen.llvm.objects import compile_text
from fusewright.errors import Error
from fusewright.files import replacing
from fusewright.ir import Graph, TensorType
from fusewright.lower import lower
from fusewright.machine import Machine, baseline
from fusewright.machine.presets import export_machine, this_platform
from fusewright.runtime.core import core_functions
from fusewright.runtime.layout import Layout
from fusewright.runtime.weights_file import MAGIC, write_weights
from fusewright.targets.cpu.building import skipped_passes
from fusewright.targets.cpu.driver import Driver
from fusewright.targets.cpu.export.c_entry import CEntry
from fusewright.targets.cpu.export.header import BANNER, check_name, header_text
from fusewright.targets.cpu.export.session import Session
from fusewright.targets.cpu.generation import name_by_content
from fusewright.targets.cpu.weights import Weights
from fusewright.targets.hybrid import refuse_host_nodes, refuse_unknown_ops
from fusewright.targets.labels import Labels, without_labels
from fusewright.targets.model import Options, Signature
from fusewright.targets.state.plan import StatePlan
from fusewright.targets.state.planning import plan_state


@dataclass(frozen=True)
class ExportedModel:
    """`inputs` and `outputs` are in the order of the C arrays. `labels` has the classes of a classifier's outputs."""

    platform: str
    cpu: str
    files: list[Path]
    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]
    labels: dict[str, Labels]


def _is_ours(path: Path) -> bool:
    """A header and a weights file say so at their start. An object file holds the start of its weights file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        if path.suffix == ".o":
            return MAGIC in file.read()
        return file.read(64).startswith(MAGIC if path.suffix == ".weights" else f"/* {BANNER}".encode())


def _trace(
    graph: Graph, machine: Machine, options: Options, module: Module
) -> tuple[Weights, Layout, Session, dict[str, Labels]]:
    """Adds the model's own functions to the module. What it returns holds none of the graph's nodes."""
    graph, labels = without_labels(graph)
    refuse_unknown_ops(graph)
    refuse_host_nodes(graph, "an export can hold only generated code")
    graph = plan_state(graph, in_place=True)
    signature = Signature.of(graph)

    def add_kernel(kernel: Function) -> None:
        name_by_content(kernel, machine)
        if kernel.name not in module.declarations:
            module.add(kernel, machine, exported=False)

    driver = Driver(lower(graph, machine, skipped_passes(options)), machine, add_kernel)
    for function in driver.functions:
        module.add(function, machine, exported=False, optimised=False)
    plan = graph.metadata.get("state_plan") or StatePlan(signature.inputs, signature.outputs, {})
    return driver.weights, driver.layout, Session(plan, driver.layout, driver.weights), labels


def export_graph(
    make_graph: Callable[[], Graph], folder: Path, platform: str | None, cpu: str | None, name: str, options: Options
) -> ExportedModel:
    check_name(name)
    platform = platform or this_platform()
    machine, module = export_machine(platform, cpu), Module()
    paths = [folder / f"{name}{suffix}" for suffix in (".o", ".h", ".weights")]
    for path in (Path(os.path.realpath(folder), path.name) for path in paths):
        if os.path.lexists(path) and not _is_ours(path):
            raise Error(f"{path} exists and was not written by Fusewright; choose another folder or name")
    weights, layout, session, labels = _trace(make_graph(), machine, options, module)
    inputs, outputs = cast("tuple[dict[str, TensorType], ...]", (session.plan.inputs, session.plan.outputs))
    # What runs before the processor has been checked must use none of its extensions.
    plain = baseline(machine)
    for function in (*core_functions(machine), *session.functions()):
        module.add(function, plain, exported=False)
    # No file is replaced until all are written. A running program keeps its old weights.
    with replacing(paths[0]) as object_path, replacing(paths[1]) as header_path, replacing(paths[2]) as weights_path:
        with weights_path.open("xb") as file:
            written = write_weights(file, weights.drain(), weights.size, hashlib.sha256(str(module).encode()).digest())
        entry = CEntry(name, machine, layout, session, written, options.threads)
        for function in entry.helpers():
            module.add(function, plain, exported=False)
        for function in entry.public():
            module.add(function, plain)
        object_path.write_bytes(compile_text(str(module), machine.triple))
        text = header_text(name, f"{platform} with {machine.processor}", inputs, outputs, labels)
        header_path.write_text(text, "ascii", newline="\n")
    return ExportedModel(platform, machine.processor, paths, inputs, outputs, labels)
