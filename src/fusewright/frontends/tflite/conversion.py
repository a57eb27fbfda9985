"""Converting operators, through a table of TFLite's own converters and the table that it shares with TensorFlow."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusewright import ops
from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.tensorflow_common import SHARED
from fusewright.frontends.tensorflow_common.operators import Converters, Results, converting, listed
from fusewright.frontends.tflite.model import Operator, Subgraph, Tensor
from fusewright.frontends.tflite.scaling import activated, as_stored, real_value
from fusewright.ir import Value, is_float

CONVERTERS: Converters[Callable[..., Results | None]] = Converters()
"""`converter(operator, *input_tensors)` gives a value for each part of each output.

Floats for a quantised output are rounded to its codes. None leaves the operator to its shared converter.
"""
TENSORFLOW_NAMES = {kind.upper(): kind for kind in SHARED} | {
    "LOCALRESPONSENORMALIZATION": "LRN",
    "LOGISTIC": "Sigmoid",
    **{f"REDUCE{kind.upper()}": kind for kind in ("Prod", "Max", "Min", "Any", "All")},
}
"""By TFLite's name without its underscores."""
MOVEMENTS = {
    *("BATCH_TO_SPACE_ND", "BROADCAST_TO", "CONCATENATION", "DEPTH_TO_SPACE", "DYNAMIC_UPDATE_SLICE", "EXPAND_DIMS"),
    *("FILL", "GATHER", "GATHER_ND", "MATRIX_DIAG", "MATRIX_SET_DIAG", "MIRROR_PAD", "PACK", "PAD", "PADV2", "RANK"),
    *("RESHAPE", "RESIZE_NEAREST_NEIGHBOR", "REVERSE_SEQUENCE", "REVERSE_V2", "SELECT", "SELECT_V2", "SHAPE", "SLICE"),
    *("SPACE_TO_BATCH_ND", "SPACE_TO_DEPTH", "SPLIT", "SPLIT_V", "SQUEEZE", "STRIDED_SLICE", "TILE", "TRANSPOSE"),
    *("UNPACK", "ZEROS_LIKE"),
}
ON_CODES = MOVEMENTS | {
    *("ARG_MAX", "ARG_MIN", "BITCAST", "CAST", "MAXIMUM", "MINIMUM", "ONE_HOT", "REDUCE_MAX", "REDUCE_MIN"),
    *("SCATTER_ND", "SPARSE_TO_DENSE", "TOPK_V2", "UNIQUE", "WHERE"),
}
"""The operators that take a quantised tensor's codes as they are. Others without an integer form compute in floats."""
BY_PARTS = MOVEMENTS | {"ADD", "SUB", "NEG", "SUM"}
"""The operators that treat the real and the imaginary part of a complex tensor alike."""
ON_COMPLEX = {"CAST", "COMPLEX_ABS", "IF", "IMAG", "MUL", "REAL", "RFFT2D", "STABLEHLO_COMPOSITE", "WHILE"}
WITHOUT_EFFECT = {
    # These repeat what the tensors' shapes and dtypes show.
    *("depth_multiplier", "idx_out_type", "in_data_type", "num_splits", "out_data_type", "values_count"),
    # These choose how LiteRT rounds on the way. TFLite Micro's kernels, or our floats, have no such choice.
    *("asymmetric_quantize_inputs", "pot_scale_int16", "quantized_bias_type"),
    # This asks for a check that indices are sorted.
    "validate_indices",
}


def is_supported(kind: str) -> bool:
    return kind in CONVERTERS or kind.replace("_", "") in TENSORFLOW_NAMES


def shared_converter(operator: Operator) -> Callable[..., Results]:
    return SHARED[TENSORFLOW_NAMES[operator.kind.replace("_", "")]]


def run(operators: Sequence[Operator]) -> Value | None:
    """Gives each output and variable its value. If an operator can end the call early, returns whether none did."""
    running: Value | None = None
    for operator in operators:
        with converting(operator.kind, operator.name):
            before = {variable: variable.read() for variable in operator.writes} if running else {}
            _convert(operator)
            for variable, old in before.items():
                variable.current = ops.where(running, variable.read(), old)
            if operator.continues:
                running = running & operator.continues if running else operator.continues
    return running


def call(subgraph: Subgraph, arguments: Sequence[Value]) -> list[Value]:
    """The values of the parts of a subgraph's outputs, from those of its inputs."""
    for tensor, value in zip(parts_of(subgraph.inputs), arguments, strict=True):
        tensor.value = value
    if run(subgraph.operators):
        raise UnsupportedError("an operator in its subgraph can end the call early")
    return [tensor.value for tensor in parts_of(subgraph.outputs)]


def parts_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [part for tensor in tensors for part in tensor.parts]


def _convert(operator: Operator) -> None:
    for tensor in operator.tensors:
        if tensor.refusal or (tensor.imaginary and operator.kind not in BY_PARTS | ON_COMPLEX):
            raise UnsupportedError(tensor.refusal or "it is not supported on complex numbers")
    results = _results(operator, operator.inputs)
    if operator.kind in BY_PARTS and operator.output.imaginary:
        imaginary = _results(operator, [tensor and (tensor.imaginary or tensor) for tensor in operator.inputs])
        results = [part for pair in zip(results, imaginary, strict=True) for part in pair]
    operator.refuse_unread_options(WITHOUT_EFFECT)
    for tensor, result in zip(parts_of(operator.outputs), results, strict=True):
        value = as_stored(result, tensor)
        if value.dtype != tensor.dtype:
            raise GraphError(f"it gives {value.dtype.name}, but the file declares {tensor.dtype.name}")
        tensor.value, value.name = value, value.name or tensor.name


def _results(operator: Operator, inputs: Sequence[Tensor | None]) -> Sequence[Value]:
    if operator.kind in CONVERTERS and (results := CONVERTERS[operator.kind](operator, *inputs)) is not None:
        return listed(results)
    on_codes = operator.kind in ON_CODES and (operator.kind == "CAST" or not is_float(operator.output.dtype))
    # Old converters leave scales on tensors of indices, which have 32 bits.
    operands = [x and (x.value if on_codes or x.dtype.itemsize > 2 else real_value(x)) for x in inputs]
    first, *others = listed(shared_converter(operator)(operator, *operands))
    return [activated(operator, first), *others]
