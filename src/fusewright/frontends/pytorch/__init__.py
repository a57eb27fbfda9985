"""PyTorch. Exported programs come through its ONNX exporter, and `aten` reads the graphs of `torch.compile`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TypeGuard

from fusewright.errors import UnsupportedError

if TYPE_CHECKING:
    import onnx
    from torch.export import ExportedProgram


def is_exported_program(source: object) -> TypeGuard[ExportedProgram]:
    """There can be none unless the caller has imported PyTorch, which takes seconds."""
    return "torch.export" in sys.modules and isinstance(source, sys.modules["torch.export"].ExportedProgram)


def as_onnx(program: ExportedProgram) -> onnx.ModelProto:
    import torch

    for node in program.graph.nodes:
        # The exporter would use the running statistics in silence.
        if "batch_norm" in str(node.target) and any(argument is True for argument in node.args[3:6]):
            raise UnsupportedError(f"{node.name} normalises by its batch's statistics; call eval() on the module first")
    try:
        exported = torch.onnx.export(program, dynamo=True, optimize=False, verbose=False)
    except ImportError as problem:
        raise UnsupportedError(f"PyTorch's exporter needs {problem.name}: pip install 'fusewright[torch]'") from None
    except torch.onnx.OnnxExporterError as problem:
        raise UnsupportedError(f"PyTorch cannot export this program to ONNX: {problem.__cause__}") from problem
    assert exported is not None
    return exported.model_proto
