"""The part of ONNX Runtime's Python API that applications use. `install()` puts it in the real one's place."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from fusewright import api
from fusewright.errors import InputError
from fusewright.ir import STRING, OptionalType, SequenceType, TensorType, Type
from fusewright.ir.dimensions import as_symbol
from fusewright.targets.model import Model

__version__ = "1.32.0"
"""The release whose API this follows. Applications test it before they use a feature."""

PROVIDER = "CPUExecutionProvider"
ELEMENT_NAMES = {"float32": "float", "float64": "double", STRING.name: "string"}


def install() -> None:
    """Make `import onnxruntime` give this module. Modules that have imported the real one keep it."""
    sys.modules["onnxruntime"] = sys.modules[__name__]


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def _ignore(*arguments: Any, **options: Any) -> None:
    """Fusewright keeps no log, sends no telemetry and loads no provider's libraries."""


get_all_providers = get_available_providers
set_default_logger_severity = set_default_logger_verbosity = preload_dlls = _ignore
disable_telemetry_events = enable_telemetry_events = _ignore


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class RunOptions:
    """None of these has an effect."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    add_run_config_entry = _ignore


@dataclass
class SessionOptions:
    """The first three fields have an effect. The others tune what Fusewright does not have."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict)

    add_free_dimension_override_by_name = add_free_dimension_override_by_denotation = _ignore

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. In its shape, a string is a size's name and None is a size without one."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    version: int
    description: str
    domain: str
    graph_description: str
    graph_name: str
    producer_name: str


class InferenceSession:
    """A compiled model behind ONNX Runtime's interface. `model` is the `fusewright.Model`."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **ignored: Any,
    ) -> None:
        self.set_providers(providers)
        self._source, self._options = path_or_bytes, sess_options or SessionOptions()
        self.model = self._compile(path_or_bytes)
        self._lenient: Model | None = None
        if self._options.optimized_model_filepath:
            api.save(api.optimize(api.load(path_or_bytes)), self._options.optimized_model_filepath)
        # Some applications ask for these before every call.
        declared = self.model.metadata.get("onnx", {}).get("output_shapes", {})
        self._inputs = [_describe(name, type) for name, type in self.model.inputs.items()]
        self._outputs = [_describe(name, type, declared.get(name)) for name, type in self.model.outputs.items()]

    def _compile(self, source: Any) -> Model:
        return api.compile(
            source,
            threads=max(self._options.intra_op_num_threads, 0) or None,
            optimize=int(self._options.graph_optimization_level) != GraphOptimizationLevel.ORT_DISABLE_ALL,
        )

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The named outputs in that order, or all of them."""
        try:
            results = self.model.run(input_feed)
        except InputError:
            if not _breaks_shared_names(self.model, input_feed):
                raise
            results = self._lenient_model().run(input_feed)
        if not output_names:
            return [*results.values()]
        try:
            return [results[name] for name in output_names]
        except KeyError as missing:
            raise InputError(f"the model has no output {missing}; its outputs are {list(results)}") from None

    def _lenient_model(self) -> Model:
        """ONNX Runtime lets two axes of one name differ, and some exported models rely on that."""
        if self._lenient is None:
            from fusewright.frontends.onnx_import.model import read_model

            source = self._source if isinstance(self._source, bytes) else Path(self._source)
            self._lenient = self._compile(read_model(source, name_sizes=False))
        return self._lenient

    def get_inputs(self) -> list[NodeArg]:
        return [port for port in self._inputs if port.name not in self.model.defaults]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [port for port in self._inputs if port.name in self.model.defaults]

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs.copy()

    def get_modelmeta(self) -> ModelMetadata:
        fields = self.model.metadata.get("onnx", {})
        texts = ("doc_string", "domain", "graph_doc_string", "graph_name", "producer_name")
        entries, version = dict(fields.get("metadata_props", {})), fields.get("model_version", 0)
        return ModelMetadata(entries, version, *(fields.get(name, "") for name in texts))

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        for provider in providers or ():
            if (name := provider if isinstance(provider, str) else provider[0]) != PROVIDER:
                warnings.warn(f"the provider {name!r} is not available, so the model runs on the CPU", stacklevel=3)

    disable_fallback = enable_fallback = _ignore


def _breaks_shared_names(model: Model, feed: Any) -> bool:
    sizes: dict[Any, int] = {}
    for name, type in model.inputs.items():
        if isinstance(type, TensorType) and isinstance(feed, Mapping) and isinstance(feed.get(name), np.ndarray):
            for declared, size in zip(type.shape, feed[name].shape, strict=False):
                if as_symbol(declared) and sizes.setdefault(declared, size) != size:
                    return True
    return False


def _describe(name: str, type: Type, declared: Sequence[int | str | None] | None = None) -> NodeArg:
    """A size that the compiler could fix is a number. Any other is called what the file calls it."""
    sizes = type.shape if isinstance(type, TensorType) else ()
    shape: list[int | str | None] = []
    for axis, size in enumerate(sizes):
        stated = declared[axis] if declared and len(declared) == len(sizes) else None
        own = symbol.name if (symbol := as_symbol(size)) and symbol.named else None
        shape.append(size if isinstance(size, int) else own if stated is None else stated)
    return NodeArg(name, _type_name(type), shape)


def _type_name(type: Type) -> str:
    if isinstance(type, TensorType):
        return f"tensor({ELEMENT_NAMES.get(type.dtype.name, type.dtype.name.replace('_', ''))})"
    if isinstance(type, OptionalType):
        return f"optional({_type_name(type.element)})"
    if isinstance(type, SequenceType):
        return f"seq({_type_name(type.element or TensorType(type.dtype or np.float32, ()))})"
    from fusewright.frontends.onnx_import.tensors import type_name, type_proto

    return type_name(type_proto(type))
