"""From the bytes of a file to a `Model`."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fusewright.errors import Error, UnsupportedError
from fusewright.frontends.tensorflow_common.operators import MALFORMED
from fusewright.frontends.tflite import tables, tensors
from fusewright.frontends.tflite.model import Model, Operator, Subgraph, Tensor, Variable
from fusewright.frontends.tflite.tables import Table, entries, entry, text, vector
from fusewright.ir import Array

DEEPEST_NESTING, MOST_CALLS = 32, 50_000
COUNTING = ("CUSTOM CIRCULAR_BUFFER", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")
"""The operators with a counter of their own."""


def parse(path: Path, signature: str | None) -> Model:
    """The function that `signature` names, or else the first subgraph."""
    try:
        data = path.read_bytes()
        if data[4:8] != b"TFL3":
            raise Error(f"{path} is not a TFLite model")
        return _Parser(data).model(signature)
    except OSError as problem:
        raise Error(f"cannot read {path}: {problem.strerror}") from None
    except (*MALFORMED, struct.error) as problem:
        raise Error(f"{path} is damaged: {problem}") from None


class _Parser:
    """A subgraph is parsed anew for each operator that calls it, so every handle stands for one known variable."""

    def __init__(self, data: bytes) -> None:
        self.data, self.root = data, tables.schema.Model.GetRootAs(data, 0)
        self.names: set[str] = set()
        self.resources: dict[tuple[object, object], Variable] = {}
        self.calls = 0

    def model(self, signature: str | None) -> Model:
        signatures = {text(item.SignatureKey()): item for item in entries(self.root, "SignatureDefs")}
        if signature is not None and signature not in signatures:
            raise Error(f"there is no signature {signature!r}; the file has {list(signatures) or 'none'}")
        chosen = None if signature is None else signatures[signature]
        main = self._subgraph(chosen.SubgraphIndex() if chosen else 0, (), 0)
        inputs, outputs = (
            {text(item.Name()): main.tensors[item.TensorIndex()] for item in entries(chosen, role)}
            if chosen
            else {tensor.name: tensor for tensor in ends}
            for role, ends in (("Inputs", main.inputs), ("Outputs", main.outputs))
        )
        for operator in main.operators:
            for variable in operator.writes if operator.kind != "CALL_ONCE" else ():
                variable.is_assigned = True
        return Model(main, inputs, outputs, list(signatures))

    def _unique(self, name: str, position: int) -> str:
        """Names may be stripped or repeated."""
        while not name or name in self.names:
            name = f"{name or 'tensor'}_{position if self.calls == 1 else len(self.names)}"
        self.names.add(name)
        return name

    def _subgraph(self, index: int, arguments: Sequence[Tensor | None], depth: int) -> Subgraph:
        self.calls += 1
        if depth > DEEPEST_NESTING or self.calls > MOST_CALLS:
            raise UnsupportedError(f"subgraphs may nest {DEEPEST_NESTING} deep, and be called from {MOST_CALLS} places")
        graph = entry(self.root, "Subgraphs", index)
        stored = entries(graph, "Tensors")

        def other_array(number: int) -> Array:
            if (array := tensors.elements(stored[number], self._buffer(stored[number]))) is None:
                raise ValueError("the scales or zero points of blocks are not constant")
            return array

        found = dict(enumerate(tensors.decode(table, self._buffer(table), other_array) for table in stored))
        inputs, outputs = ([found[number] for number in vector(graph, role)] for role in ("Inputs", "Outputs"))
        # Inputs and outputs have the first claim to their names.
        for position, tensor in enumerate(dict.fromkeys([*inputs, *outputs, *found.values()])):
            tensor.name = self._unique(tensor.name, position)
        for table, tensor in zip(stored, found.values(), strict=True):
            if table.IsVariable() and not tensor.is_handle and tensor not in inputs:
                tensor.variable = Variable(tensor.name, tensor.zeros())
        _pass_handles(arguments, inputs)
        operators = [self._operator(table, found, depth) for table in entries(graph, "Operators")]
        return Subgraph(list(found.values()), inputs, outputs, operators)

    def _buffer(self, tensor: Table) -> Array:
        buffer = entry(self.root, "Buffers", tensor.Buffer())
        if buffer.Offset() > 1:  # Large models keep their data after the flatbuffer.
            return np.frombuffer(self.data, np.uint8, buffer.Size(), buffer.Offset())
        return vector(buffer, "Data").view(np.uint8)

    def _operator(self, table: Table, found: dict[int, Tensor], depth: int) -> Operator:
        code = entry(self.root, "OperatorCodes", table.OpcodeIndex())
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        kind = tables.names_in("BuiltinOperator").get(number, f"number {number}")
        if kind == "CUSTOM":
            start, size = table.LargeCustomOptionsOffset(), table.LargeCustomOptionsSize()
            raw = self.data[start : start + size] if start > 1 else vector(table, "CustomOptions").tobytes()
            kind, options = f"CUSTOM {text(code.CustomCode())}", tables.custom_options(text(code.CustomCode()), raw)
        else:
            options = tables.builtin_options(table)
        inputs = [None if index == -1 else found[index] for index in vector(table, "Inputs")]
        outputs = [found[index] for index in vector(table, "Outputs")]
        operator = Operator(outputs[0].name if outputs else self._unique(kind, 0), kind, options, inputs, outputs)
        for name in options:
            if name.endswith("subgraph_index") and (kind == "STABLEHLO_COMPOSITE" or "STABLEHLO" not in kind):
                arguments = inputs[1:] if kind == "IF" else inputs
                called = self._subgraph(operator.option(name), arguments, depth + 1)
                operator.subgraphs[name.removesuffix("_subgraph_index")] = called
        self._find_variables(operator)
        return operator

    def _find_variables(self, operator: Operator) -> None:
        kind, inputs, written = operator.kind, operator.inputs, []
        if kind == "VAR_HANDLE":
            key = operator.option("container", None) or b"", operator.option("shared_name", None)
            if key not in self.resources:
                self.resources[key] = Variable(text(key[1]) or operator.name)
            operator.output.variable = self.resources[key]
        elif kind in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
            if (variable := operator.tensors[0].variable) is None:
                raise UnsupportedError(f"{kind} {operator.name!r} has a handle that is chosen at run time")
            if variable.initial is None:
                variable.initial = operator.tensors[-1].zeros()
            written = [variable] * (kind == "ASSIGN_VARIABLE")
        elif kind in COUNTING:
            operator.counter = Variable(f"{operator.name}/count", np.zeros((), np.int64))
            if kind == COUNTING[0] and not operator.output.variable:
                operator.output.variable = Variable(operator.name, operator.output.zeros())
            written = [operator.counter, *filter(None, [operator.output.variable])]
        elif kind.endswith(("LSTM", "RNN", "SVDF")):
            written = [tensor.variable for tensor in inputs if tensor and tensor.variable]
        elif kind == "WHILE":
            _pass_handles(inputs, operator.outputs)
        nested = (inner for called in operator.subgraphs.values() for inner in called.operators)
        operator.writes = list(dict.fromkeys([*written, *(variable for inner in nested for variable in inner.writes)]))


def _pass_handles(sources: Sequence[Tensor | None], targets: Sequence[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=False):
        if source and target.is_handle:
            target.variable = source.variable
