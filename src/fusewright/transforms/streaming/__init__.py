"""`streaming`: from a model of whole signals to one that takes a chunk, and keeps the rest as state."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral

from fusewright.errors import Error, UnsupportedError
from fusewright.ir import Graph, Node, TensorType, Value, topological_order
from fusewright.ir.dimensions import as_symbol
from fusewright.ir.state import state_pairs, state_updates, with_state
from fusewright.ops.movement import replaced
from fusewright.rules import optimize
from fusewright.transforms.streaming import padding, recurrences, windows  # noqa: F401  They register rules.
from fusewright.transforms.streaming.context import RULES, Context, Refusal, Refused
from fusewright.transforms.streaming.pointwise import broadcasting
from fusewright.transforms.streaming.streams import SIGNAL_LENGTH, Memory, Needs, NotStreamable, Stream


def streaming(graph: Graph, *, axis: int | Mapping[str, int], step: int | Mapping[str, int]) -> Graph:
    """A graph that takes `step` new positions along `axis` in each call, and computes only what is new.

    Its outputs, joined, are the whole model's after the first `metadata["delay"]` positions. Either option may be a
    dict by input. Inputs that `axis` leaves out are passed whole to each call.
    """
    if not isinstance(graph, Graph):
        raise Error(f"streaming needs a graph from fusewright.load, not {type(graph).__name__}")
    if pairs := state_pairs(graph):
        raise UnsupportedError(f"the model has state already ({list(pairs)}), so it is no model of whole signals")
    signals = _signals(graph, axis, step)
    graph, needs = optimize(graph), dict[Value, Needs]()
    _streamed(graph, signals, needs)  # This finds how much of each value's history its readers need.
    return _streamed(graph, signals, needs)


def _signals(graph: Graph, axis: int | Mapping[str, int], step: int | Mapping[str, int]) -> dict[str, Stream]:
    tensors = {value.name: value for value in graph.inputs if isinstance(value.type, TensorType)}
    for number in (
        item for given in (axis, step) for item in (given.values() if isinstance(given, Mapping) else [given])
    ):
        if not isinstance(number, Integral) or isinstance(number, bool):
            raise Error(f"axis= and step= take an integer, or a dict of them by input, not {number!r}")
    if not isinstance(axis, Mapping):
        sizes = {
            name: x.shape[axis]
            for name, x in tensors.items()
            if -x.rank <= axis < x.rank and name not in graph.defaults
        }
        chosen = [name for name in sizes if not isinstance(sizes[name], int)] or [
            name for name in sizes if sizes[name] != 1
        ]
        axis = dict.fromkeys(chosen, axis)
    if not axis:
        raise Error(f"no input has a signal along that axis; the inputs are {list(graph.inputs)}")
    steps = step if isinstance(step, Mapping) else dict.fromkeys(axis, step)
    if steps.keys() != axis.keys():
        raise Error(f"step= names {list(steps)}, but the signals are {list(axis)}")
    signals = {}
    for name, place in axis.items():
        if name not in tensors:
            raise Error(f"axis= names {name!r}, but the model's inputs are {list(tensors)}")
        x, count = tensors[name], int(steps[name])
        if not -x.rank <= place < x.rank:
            raise Error(f"the input {name!r} ({x.type}) has no axis {place}")
        if count < 1:
            raise Error(f"the step must be positive, not {count}")
        place = int(place) % x.rank
        signals[name] = Stream(
            Value(TensorType(x.dtype, replaced(x.shape, place, count)), name), place, count, 0, count
        )
    return signals


def _streamed(graph: Graph, signals: Mapping[str, Stream], needs: dict[Value, Needs]) -> Graph:
    prefix = "stream_"
    while any(name.startswith(prefix) for name in (*graph.outputs, *(value.name for value in graph.inputs))):
        prefix += "_"
    given = {value: signals[value.name] for value in graph.inputs if value.name in signals}
    steps = {symbol: stream.step for x, stream in given.items() if (symbol := as_symbol(x.shape[stream.axis]))}
    context = Context(Memory(needs, prefix), steps, graph.inputs, dict(given))
    for node in graph.nodes:
        _visit(context, node, node)
    outputs, delay = _outputs(graph, context)
    inputs = [given[value].value if value in given else value for value in graph.inputs]
    for value in inputs:
        if isinstance(value.type, TensorType) and any(map(context.follows_length, value.shape)):
            raise UnsupportedError(
                f"the input {value.name!r} ({value.type}) has the signal's length along another axis"
            )
    updates = {f"{state.name}_next": update for state, update in context.memory.updates.items()}
    pairs = {state.name: f"{state.name}_next" for state in context.memory.updates}
    source = {key: item for key, item in graph.metadata.get("onnx", {}).items() if key != "declared_shapes"}
    result = graph.replace(
        inputs=[*inputs, *context.memory.updates],
        outputs=outputs | updates,
        defaults={name: array for name, array in graph.defaults.items() if name not in signals},
        metadata={**graph.metadata, **({"onnx": source} if source else {}), "delay": delay, "state": pairs},
        sizes={symbol: value for symbol, value in graph.sizes.items() if symbol not in steps},
        requirements=[item for item in graph.requirements if item.symbols.isdisjoint(steps)],
    )
    used = state_updates(result, outputs.values())
    states = [state for state in context.memory.updates if pairs[state.name] in used]
    result = result.replace(
        inputs=[*inputs, *states], outputs=outputs | {name: updates[name] for name in updates if name in used}
    )
    return with_state(result, state_pairs(result))


def _outputs(graph: Graph, context: Context) -> tuple[dict[str, Value], int]:
    """All outputs have the delay of the latest."""
    try:
        streams = {name: stream for name, value in graph.outputs.items() if (stream := context.stream(value))}
    except Refused as problem:
        raise UnsupportedError(f"the model cannot be streamed: {problem}") from None
    if merged := [name for name, stream in streams.items() if stream.is_merged]:
        raise UnsupportedError(f"the output {merged[0]!r} cannot be streamed: its axis of time is merged with another")
    start = min((stream.start_for(stream.end) for stream in streams.values()), default=0)
    chunks = {
        name: context.span(graph.outputs[name], start, start + stream.step).value for name, stream in streams.items()
    }
    return graph.outputs | chunks, -start


def _visit(context: Context, node: Node, named: Node) -> None:
    """`named` is the node that errors speak of, of whose definition this one may be a part."""
    if not any(value in context.streams for value in node.operands) and context.steps.keys().isdisjoint(node.symbols):
        return
    try:
        results = _results(context, node, named)
    except NotStreamable as problem:
        results = [problem] * len(node.outputs)
    except Refused as problem:
        results = [Refusal(str(problem))] * len(node.outputs)
    for output, result in zip(node.outputs, results, strict=True):
        context.streams[output] = Refusal(f"{named.label} {result}") if isinstance(result, NotStreamable) else result


def _results(context: Context, node: Node, named: Node) -> list[Stream | Refusal | NotStreamable]:
    if rule := RULES.get(node.op, broadcasting if node.op.elementwise else None):
        found = rule(context, node)
        results = [found] if isinstance(found, Stream) else found
        for result in results:
            made = result.value.node if isinstance(result, Stream) else None
            if made and not context.steps.keys().isdisjoint(made.symbols):
                raise NotStreamable(SIGNAL_LENGTH)
        return list(results)
    if node.op.definition is None:
        if not [stream for value in node.operands if (stream := context.stream(value))]:
            raise NotStreamable(SIGNAL_LENGTH)
        raise NotStreamable("has no streaming form")
    outputs = node.op.expand(node)
    for inner in topological_order(outputs, set(node.operands).__contains__, lambda symbol: None):
        _visit(context, inner, named)
    return [context.streams.get(output) or NotStreamable(SIGNAL_LENGTH) for output in outputs]
