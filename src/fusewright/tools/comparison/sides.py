"""Setting up the two sides of a comparison: the reference, and the model under test."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack

from fusewright import api
from fusewright.errors import Error
from fusewright.evaluate import prepare_inputs
from fusewright.ir import Array, Graph, TensorType, Value
from fusewright.ir.attributes import substitute_in
from fusewright.tools import stages
from fusewright.tools.agreement import TOLERANCE, relative_error
from fusewright.tools.comparison.findings import Comparison, Forgiven
from fusewright.tools.comparison.not_a_number import first_nan
from fusewright.tools.comparison.regions import cuts_between, possible_cuts, region_of
from fusewright.tools.comparison.search import Fault, Search
from fusewright.tools.file_nodes import file_nodes
from fusewright.tools.inputs import Feed, inputs_for
from fusewright.tools.labels import labelled

REFERENCES = ("interpreter", "cpu", "onnxruntime")
UNRELATED = 0.1
"""Past this error, two values of one name in models whose outputs agree are taken for different things."""


def compare(
    model: object,
    other: object = None,
    *,
    feed: Feed | None = None,
    against: str = "interpreter",
    tolerance: float = TOLERANCE,
    seed: int = 0,
    **options: Unpack[stages.Options],
) -> Comparison:
    """Find the first node or fused kernel that gives a wrong value from the reference's inputs.

    The reference is `model` on the engine `against`, unoptimised. Under test is `other`, or else `model` again,
    compiled with compile's `options`. Without a `target`, one model is tested on "cpu", and a second
    model is interpreted as it stands.
    """
    if against not in REFERENCES:
        raise Error(f"cannot compare against {against!r}; choose from {', '.join(REFERENCES)}")
    if not tolerance >= 0:
        raise Error(f"the tolerance must be 0 or more, not {tolerance}")
    if not options.get("target"):
        options.update({"target": "cpu"} if other is None else {"target": "interpreter", "optimize": False})
    reference = labelled(stages.loaded(model, options))
    graph = reference if other is None else labelled(stages.loaded(other, options))
    feed, used = inputs_for(reference, feed, seed)

    def run(part: Graph, arrays: Feed) -> dict[str, Array]:
        return stages.compiled(part, options).run(arrays)

    arguments, sizes = prepare_inputs(graph, feed)
    pairs, ours, theirs = _paired_outputs(graph, reference), possible_cuts(graph), possible_cuts(reference)
    shared = {name: value for name, value in theirs.items() if name in ours}
    recorded = _record(model, reference, shared, feed, against)
    ours = {
        name: value
        for name, value in ours.items()
        if name in shared and name in recorded and substitute_in(value.type, sizes) == _type_of(recorded[name])
    }
    got = run(graph, feed)
    errors = {name: relative_error(got[name], recorded[pairs[name]]) for name in pairs}
    forgiven = []
    if other is not None and max(errors.values(), default=0) <= tolerance:
        free = run(graph.replace(outputs=ours), feed)
        for name in list(ours):
            if (error := relative_error(free[name], recorded[name])) >= UNRELATED:
                evidence = "the outputs agree, so the two models probably use this name for different things"
                forgiven.append(Forgiven(name, [], error, evidence))
                del ours[name]
    expected = {value: recorded[name] for name, value in ours.items()}
    expected |= {graph.outputs[name]: recorded[pairs[name]] for name in pairs}
    counterparts = {value: shared[name] for name, value in ours.items()}
    counterparts |= {graph.outputs[name]: reference.outputs[pairs[name]] for name in pairs}
    expected |= dict(zip(graph.inputs, arguments, strict=True))
    changed_weight = partial(_changed_weight, {} if other is None else counterparts, tolerance)
    search = Search(graph, run, expected, set(ours.values()), tolerance, changed_weight)

    cuts = cuts_between(graph, _fused_groups(graph, options), ours.values())
    ends = [value for node in graph.nodes for value in node.outputs if value in cuts or value in graph.outputs.values()]
    # A fault that shows only in the whole model, in its layouts or its memory plan, escapes the regions.
    in_full = (Fault(graph.outputs[name], set(), got[name]) for name in pairs)
    fault = (ends and search.first_fault(cuts, ends)) or next(filter(search.is_real, in_full), None)
    finding = search.finding(search.reduced(fault)) if fault else first_nan(graph, expected, search.candidates)
    if finding:
        nodes = file_nodes(model if other is None else other, options.get("signature"))
        in_file = {node.name: node.op for node in nodes}
        finding = replace(finding, ops=[in_file[name] for name in finding.nodes if name in in_file] or finding.ops)
    # While a fault is being reduced, parts of it may be forgiven.
    forgiven += [] if fault else sorted(search.forgiven, key=lambda item: (bool(item.nodes), -item.error))
    return Comparison(errors, len(ends), finding, forgiven, used)


def _type_of(array: Array) -> TensorType:
    return TensorType(array.dtype, array.shape)


def _paired_outputs(graph: Graph, reference: Graph) -> dict[str, str]:
    """For each output under test, the reference's: by name if they all have one there, else by position."""
    if graph.outputs.keys() <= reference.outputs.keys():
        return {name: name for name in graph.outputs}
    if len(graph.outputs) != len(reference.outputs):
        raise Error(f"the models have different outputs: {list(reference.outputs)} and {list(graph.outputs)}")
    return dict(zip(graph.outputs, reference.outputs, strict=True))


def _record(source: object, graph: Graph, values: Mapping[str, Value], feed: Feed, engine: str) -> dict[str, Array]:
    """The reference's arrays for the graph's outputs and for `values`."""
    exposed = graph.replace(outputs={**values, **graph.outputs})
    if engine != "onnxruntime":
        return stages.compiled(exposed, {"target": engine, "optimize": False}).run(feed)
    import onnx

    from fusewright.frontends.onnx_runtime import record_values

    source = Path(source) if isinstance(source, (str, os.PathLike)) else source
    if isinstance(source, onnx.ModelProto) or (isinstance(source, Path) and source.suffix == ".onnx"):
        return record_values(source, values, feed)
    with tempfile.TemporaryDirectory() as folder:
        api.save(exposed, Path(folder, "model.onnx"))
        return record_values(Path(folder, "model.onnx"), (), feed)


def _fused_groups(graph: Graph, options: stages.Options) -> Sequence[Sequence[str]]:
    """The source nodes of each kernel, or of each optimised node on a target that has no kernels."""
    graph = stages.optimised(graph, options)
    parts = stages.lowered(graph, options).steps if options["target"] == "cpu" else graph.nodes
    return [part.origins for part in parts]


def _changed_weight(counterparts: Mapping[Value, Value], tolerance: float, end: Value, cuts: Set[Value]) -> str | None:
    """In a region that has the same ops in both models, a changed weight counts however little it moves the result."""
    if end not in counterparts:
        return None
    ours = region_of(end, cuts)
    borders = {counterparts[value] for node in ours for value in node.operands if value in cuts}
    theirs = region_of(counterparts[end], borders)
    if [node.op for node in ours] != [node.op for node in theirs]:
        return None
    for mine, reference in ((a.output, b.output) for a, b in zip(ours, theirs, strict=True)):
        comparable = mine.constant is not None and (mine.name, mine.type) == (reference.name, reference.type)
        if comparable and tolerance < (error := relative_error(mine.constant, reference.constant)):
            return f"the weight {mine.name or mine.type!r} differs by {error:.2g}"
    return None
