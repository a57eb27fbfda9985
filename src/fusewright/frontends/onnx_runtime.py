"""ONNX Runtime as a second opinion on a model file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

import onnx

from fusewright.errors import Error, UnsupportedError
from fusewright.ir import Array


def record_values(source: Path | onnx.ModelProto, names: Iterable[str], feed: Mapping[str, object]) -> dict[str, Array]:
    """The model's outputs, and those of the named values that it has, with ONNX Runtime's optimisations off."""
    try:
        import onnxruntime
    except ImportError:
        raise Error("ONNX Runtime is not installed; `pip install onnxruntime` adds it") from None
    if onnxruntime.__name__ != "onnxruntime":
        raise Error("fusewright.onnxruntime.install() has hidden ONNX Runtime, so there is nothing to compare with")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    model = onnx.ModelProto()
    if isinstance(source, onnx.ModelProto):
        model.CopyFrom(source)
    else:
        model = onnx.load(source, load_external_data=False)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(source.parent))
    hidden = {name for node in model.graph.node for name in node.output} - {item.name for item in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name in hidden)
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        results = session.run(None, dict(feed))
    except Exception as problem:  # Its errors share no narrower base.
        raise UnsupportedError(f"ONNX Runtime cannot run this model: {problem}") from None
    return {item.name: result for item, result in zip(model.graph.output, results, strict=True)}
