"""Questions about the wiring of ONNX graphs, answered before any node is converted."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence

from onnx import FunctionProto, GraphProto, NodeProto, OperatorSetIdProto

from fusewright.errors import Error, GraphError

MOST_NODES = 1_000_000
DEEPEST_NESTING = 24

Functions = Mapping[tuple[str, str, str], FunctionProto]
"""A model's own functions by domain, name and overload."""


def domain_of(proto: NodeProto | FunctionProto | OperatorSetIdProto) -> str:
    """The default domain has two spellings."""
    return "" if proto.domain == "ai.onnx" else proto.domain


def label_of(proto: NodeProto) -> str:
    """A node's name, or else that of its first result."""
    name: str | bytes = proto.name or next(filter(None, proto.output), proto.op_type)
    return name.decode(errors="replace") if isinstance(name, bytes) else name  # Some exporters write no UTF-8.


def function_key(proto: NodeProto) -> tuple[str, str, str]:
    return domain_of(proto), proto.op_type, proto.overload


def bodies(proto: NodeProto) -> Iterator[GraphProto]:
    for attribute in proto.attribute:
        if attribute.type == attribute.GRAPH:
            yield attribute.g
        elif attribute.type == attribute.GRAPHS:
            yield from attribute.graphs


def captured_names(proto: NodeProto) -> list[str]:
    """The names that a node's subgraphs take from around it."""
    return list(dict.fromkeys(name for body in bodies(proto) for name in _captured_by(body)))


def _captured_by(body: GraphProto) -> list[str]:
    own = {item.name for item in (*body.input, *body.initializer)}
    own.update((item.values.name for item in body.sparse_initializer), *(node.output for node in body.node))
    used = (*(name for node in body.node for name in names_read(node)), *(item.name for item in body.output))
    return [name for name in used if name not in own]


def names_read(proto: NodeProto) -> list[str]:
    return [*filter(None, proto.input), *captured_names(proto)]


def conditional_inputs(
    nodes: Iterable[NodeProto], inputs: Collection[str], outputs: Iterable[str]
) -> dict[str, list[tuple[str, bool]]]:
    """The inputs that are read, if at all, only inside an `If` whose condition is another input.

    Each has the conditions, and the values of those, under which it is read.
    """
    conditions: dict[str, list[tuple[str, bool]]] = {name: [] for name in inputs}
    always = set(outputs)
    for node in nodes:
        if function_key(node)[:2] != ("", "If") or node.input[0] not in inputs:
            always.update(names_read(node))
            continue
        always.update(node.input)
        for branch in node.attribute:
            for name in conditions.keys() & _captured_by(branch.g):
                conditions[name].append((node.input[0], branch.name == "then_branch"))
    return {name: found for name, found in conditions.items() if name not in always}


def needed_nodes(nodes: Sequence[NodeProto], wanted: Iterable[str], given: Container[str]) -> list[NodeProto]:
    """The nodes that the names in `wanted` depend on, each after its inputs. Files are not always sorted."""
    nodes = list(nodes)
    makers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if makers.setdefault(name, position) != position:
                raise GraphError(f"the value {name!r} is given by more than one node")
    finished: dict[int, bool] = {}
    order: list[NodeProto] = []
    stack: list[tuple[int | None, Iterator[str]]] = [(None, iter(wanted))]
    while stack:
        reader, names = stack[-1]
        for name in names:
            if (maker := makers.get(name)) is None:
                if name not in given:
                    user = "an output" if reader is None else f"an input of the node {label_of(nodes[reader])!r}"
                    raise GraphError(f"the name {name!r}, {user}, is not defined")
            elif maker not in finished:
                finished[maker] = False
                stack.append((maker, iter(names_read(nodes[maker]))))
                break
            elif not finished[maker]:
                raise GraphError(f"the graph has a cycle: {name!r} depends on itself")
        else:
            stack.pop()
            if reader is not None:
                finished[reader] = True
                order.append(nodes[reader])
    return order


def check_depth(depth: int) -> None:
    if depth > DEEPEST_NESTING:
        raise Error(f"subgraphs and functions are nested past the limit of {DEEPEST_NESTING} levels")


def check_count(count: int) -> None:
    if count > MOST_NODES:
        raise Error(f"the model is past the limit of {MOST_NODES:,} nodes, with its functions written out")


def check_limits(graph: GraphProto, functions: Functions) -> None:
    """Refuse too many nodes, too deep a nesting or names that are no text, in time linear in the size of the file."""
    counts: dict[tuple[str, str, str], int] = {}

    def count(nodes: Sequence[NodeProto], depth: int) -> int:
        check_depth(depth)
        check_count(total := len(nodes))
        for node in nodes:
            _check_text((node.op_type, node.domain, *node.output))
            total += sum(count_in(body, depth + 1) for body in bodies(node))
            if functions and (key := function_key(node)) in functions:
                if key not in counts:
                    counts[key] = count(functions[key].node, depth + 1)
                total += counts[key]
        check_count(total)
        return total

    def count_in(body: GraphProto, depth: int) -> int:
        sparse = (item.values for item in body.sparse_initializer)
        _check_text(item.name for item in (*body.input, *body.output, *body.initializer, *sparse))
        return count(body.node, depth)

    count_in(graph, 0)


def _check_text(names: Iterable[str | bytes]) -> None:
    """Protobuf gives bytes in place of a string that it cannot decode."""
    for name in names:
        if isinstance(name, bytes):
            raise GraphError(f"the name {name!r} is not UTF-8")


def every_node(nodes: Iterable[NodeProto], functions: Functions) -> Iterator[NodeProto]:
    """These nodes, those of their subgraphs, and once each those of the functions that any of them call."""
    pending, seen = list(nodes), set()
    for node in pending:
        yield node
        pending.extend(inner for body in bodies(node) for inner in body.node)
        if (key := function_key(node)) in functions and key not in seen:
            seen.add(key)
            pending.extend(functions[key].node)
