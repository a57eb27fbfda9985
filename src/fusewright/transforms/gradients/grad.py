"""`grad`: from names in a graph to further outputs that hold gradients."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Sequence
from contextlib import suppress

from fusewright import ops
from fusewright.errors import GraphError, UnsupportedError
from fusewright.ir import Graph, Node, Op, Value, rebuild, topological_order
from fusewright.ir.attributes import symbols_in
from fusewright.ops.elementwise import flat_gradient
from fusewright.transforms.gradients.backward import Rules, backpropagate, zeros_like
from fusewright.transforms.gradients.branches import branch_gradients
from fusewright.transforms.gradients.loops import loop_gradients, recording
from fusewright.transforms.gradients.named_weights import inputs_as_weights, listed, weight_constants, weights_as_inputs
from fusewright.transforms.gradients.paths import Paths, is_real

RULES: Rules = {ops.branch: branch_gradients, ops.loop: loop_gradients}


def grad(
    graph: Graph, *, of: str | None = None, wrt: str | Iterable[str] | None = None, seed: str | None = None
) -> Graph:
    """The graph with a further output "NAME_grad" for each name in `wrt`: the gradient of the sum of `of`.

    Both may name inputs, outputs, weights or inner values. By default `of` is the only output, and `wrt` is every
    float input. `seed` names a new input, shaped like `of`, that weighs the sum. While an output's name is taken,
    it gains another "_grad".
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"grad needs a Graph, such as load gives, not a {type(graph).__name__}")
    if of is None and len(graph.outputs) != 1:
        raise GraphError(f"say with of= which output to differentiate: {listed(graph.outputs)}")
    if wrt is None:
        wrt = [value.name for value in graph.inputs if is_real(value)]
    names = [wrt] if isinstance(wrt, str) else list(dict.fromkeys(wrt))
    # Tracing copies constants into branches and loops, where nothing would find them. It passes inputs in.
    constants = weight_constants(graph).keys() - {value.name for value in graph.inputs}
    lifted = [name for name in names if name in constants]
    graph = weights_as_inputs(graph, lifted)

    of = next(iter(graph.outputs)) if of is None else of
    for op in (ops.recurrent, ops.loop):
        graph = _with_records(graph, op, *_ends(graph, of, names))
    root, sources = _ends(graph, of, names)
    start = ops.full(root.shape, 1, root.dtype) if seed is None else Value(root.type, seed)
    if seed is not None and any(symbol not in graph.input_symbols for symbol in symbols_in(root.type)):
        start = ops.input(seed, [size if isinstance(size, int) else None for size in root.shape], root.dtype)
    gradients = backpropagate([(root, start)], sources, RULES)

    outputs = dict(graph.outputs)
    # Gradients are full of steps, such as the sign for `absolute`, and nobody means to differentiate those.
    steps = {} if "differentiated" in graph.metadata else _first_steps(graph, root)
    for name, source in zip(names, sources, strict=True):
        if source not in gradients and source in steps:
            raise UnsupportedError(f"{name!r} reaches {of!r} only through {steps[source].label}, which has no gradient")
        label = f"{name}_grad"
        while label in outputs or any(label == value.name for value in graph.inputs):
            label += "_grad"
        outputs[label] = gradients.get(source) or zeros_like(source)
    result = graph.replace(
        inputs=[*graph.inputs, *[start] * (seed is not None)],
        outputs=outputs,
        metadata={**graph.metadata, "differentiated": True},
    )
    return inputs_as_weights(result, set(lifted)) if lifted else result


def _ends(graph: Graph, of: str, names: list[str]) -> tuple[Value, list[Value]]:
    inner = {value.name: value for node in graph.nodes for value in node.outputs if value.name}
    inputs = {value.name: value for value in graph.inputs}
    return _find([of], graph.outputs, inputs, inner)[0], _find(names, inputs, graph.outputs, inner)


def _with_records(graph: Graph, op: Op, root: Value, sources: list[Value]) -> Graph:
    """Recurrent layers between the ends become loops, and loops record what their gradients need.

    The backward pass would otherwise run each a second time to get that.
    """
    path = topological_order([root])
    varying = Paths(path, sources).varying
    chosen = {node for node in path if node.op is op and not varying.isdisjoint(node.inputs)}

    def transform(node: Node, inputs: list[Value | None]) -> Sequence[Value] | None:
        if node in chosen:
            with suppress(UnsupportedError):  # The backward pass says so, if it does get here.
                results = recording(node.with_inputs(inputs)) if op is ops.loop else op.expand(node, inputs)
                if [value.type for value in results] == [value.type for value in node.outputs]:
                    for new, old in zip(results, node.outputs, strict=True):
                        new.name = old.name
                    return results
        return None

    return rebuild(graph, transform) if chosen else graph


def _find(names: list[str], *tables: dict[str, Value]) -> list[Value]:
    """The float tensors of these names, each from the first table that has it."""
    known = ChainMap(*tables)
    for name in names:
        if name not in known:
            choices = dict.fromkeys(key for table in tables for key in table)
            raise GraphError(f"the graph has no input, output, weight or value {name!r}; it has {listed(choices)}")
        if not is_real(value := known[name]):
            maker = f", from {value.node.label}" if value.node else ""
            raise GraphError(f"only float tensors have gradients, but {name!r} is {value.type}{maker}")
    return [known[name] for name in names]


def _first_steps(graph: Graph, root: Value) -> dict[Value, Node]:
    """For values that reach `root` through a node that moves in steps, the first such node.

    A condition that chooses between values does not count.
    """
    steps: dict[Value, Node | None] = {root: None}
    for node in reversed(graph.nodes):
        for output in filter(steps.__contains__, node.outputs):
            step = steps[output] if is_real(output) and node.op.gradient is not flat_gradient else node
            for value in node.operands[node.op in (ops.where, ops.branch) :]:
                steps[value] = steps.get(value) or step
    return {value: step for value, step in steps.items() if step}
