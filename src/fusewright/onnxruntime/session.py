"""`InferenceSession`: a compiled model behind ONNX Runtime's interface."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache

from fusewright import api
from fusewright.errors import Error, GraphError, InputError, UnsupportedError
from fusewright.ir import Array, Graph, specialise
from fusewright.onnxruntime import errors
from fusewright.onnxruntime.options import GraphOptimizationLevel, RunOptions, SessionOptions, ignore
from fusewright.onnxruntime.ports import ModelMetadata, NodeArg, describe, inferred_sizes
from fusewright.onnxruntime.values import IOBinding, OrtValue
from fusewright.targets.model import Model

PROVIDER = "CPUExecutionProvider"
MOST_SUBSETS = 8
"""Each set of outputs is a model of its own, with its own copy of the weights that it reads."""

Names = Sequence[str] | None
Feed = Mapping[str, object]
Providers = Sequence[str | tuple[str, Mapping[str, object]]] | None


class InferenceSession:
    """`model` is the `fusewright.Model`. Programs also read `_model_path`, `_providers` and the like."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: object = None,
        **ignored: object,
    ) -> None:
        if not isinstance(path_or_bytes, (str, os.PathLike, bytes)):
            raise TypeError(f"a model is a path or bytes, not a {type(path_or_bytes).__name__}")
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.path.abspath(path_or_bytes)
        self._sess_options = sess_options or SessionOptions()
        self._providers, self._provider_options = [PROVIDER], {PROVIDER: dict[str, str]()}
        _warn_of_others(providers)
        try:
            self.model = self._compile(self._graph() if self._sess_options._fixed_sizes else self._source)
        except Error as problem:
            raise self._error_class(problem)(str(problem)) from None
        self._subsets: dict[frozenset[str], Model | None] = {}
        self._stamps = self._file_stamps()
        if self._sess_options.optimized_model_filepath:
            api.save(api.optimize(self._graph()), self._sess_options.optimized_model_filepath)
        inferred = cache(lambda: inferred_sizes(self._source, self._sess_options._fixed_sizes))
        inputs = describe(self.model, self.model.inputs, inferred)
        self._inputs_meta = [port for port in inputs if port.name not in self.model.defaults]
        self._overridable_initializers = [port for port in inputs if port.name in self.model.defaults]
        self._outputs_meta = describe(self.model, self.model.outputs, inferred)

    def _graph(self) -> Graph:
        graph, sizes = api.load(self._source, state=False), self._sess_options._fixed_sizes
        fixed = {item: sizes[item.name] for item in graph.input_symbols if item.named and item.name in sizes}
        return specialise(graph, fixed) if fixed else graph

    def _compile(self, source: Graph | str | bytes) -> Model:
        threads = max(self._sess_options.intra_op_num_threads, 0) or None
        optimize = int(self._sess_options.graph_optimization_level) != GraphOptimizationLevel.ORT_DISABLE_ALL
        return api.compile(source, threads=threads, optimize=optimize, state=False)

    def _error_class(self, problem: Error) -> type[Error]:
        if isinstance(problem, (GraphError, UnsupportedError)):
            return errors.InvalidGraph if isinstance(problem, GraphError) else errors.NotImplemented
        if self._model_path is not None and not os.path.exists(self._source):
            return errors.NoSuchFile
        return errors.InvalidProtobuf if "is not an ONNX model" in str(problem) else errors.Fail

    def _file_stamps(self) -> list[tuple[int, int] | None]:
        paths = [self._source] * (self._model_path is not None)
        paths += self.model.metadata.get("onnx", {}).get("external_files", ())
        return [(os.stat(path).st_ino, os.stat(path).st_ctime_ns) if os.path.exists(path) else None for path in paths]

    def _results(self, names: frozenset[str], feed: Feed) -> Mapping[str, Array]:
        """At least these outputs, from a model that computes no others if there can be one."""
        if unknown := names - self.model.outputs.keys():
            raise InputError(f"the model has no output {min(unknown)!r}; its outputs are {list(self.model.outputs)}")
        if len(names) < len(self.model.outputs):
            if names not in self._subsets and len(self._subsets) < MOST_SUBSETS:
                self._subsets[names] = self._compile_subset(names)
            if subset := self._subsets.get(names):
                with suppress(InputError):  # Only the full model lets axes of one name differ.
                    return subset.run(feed)
        return self.model.run(feed)

    def _compile_subset(self, names: frozenset[str]) -> Model | None:
        if self._file_stamps() != self._stamps:
            return None
        try:
            graph = self._graph()
        except UnsupportedError:  # An input has no rank.
            return None
        part = graph.replace(outputs={name: graph.outputs[name] for name in sorted(names)}, requirements=())
        return self._compile(part) if len(part.nodes) < len(graph.nodes) else None

    def run(self, output_names: Names, input_feed: Feed, run_options: RunOptions | None = None) -> list[Array]:
        """The named outputs in that order, or all of them."""
        if run_options is not None and run_options.terminate:
            raise errors.Fail("the run's options say to terminate")
        try:
            if not output_names:
                return [*self.model.run(input_feed).values()]
            results = self._results(frozenset(output_names), input_feed)
            return [results[name] for name in output_names]
        except InputError as problem:
            required = (port.name for port in self._inputs_meta if not port.type.startswith("optional"))
            complete = all(name in input_feed for name in required)
            raise (errors.InvalidArgument if complete else errors.MissingInput)(str(problem)) from None

    _run = run  # For the methods below, since programs override or wrap `run`.

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Mapping[str, OrtValue], run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        feed = {name: value._content for name, value in input_dict_ort_values.items()}
        return [OrtValue(result) for result in self._run(output_names, feed, run_options)]

    def run_async(
        self,
        output_names: Names,
        input_feed: Feed,
        callback: Callable[[list[Array], object, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback` with the results, `user_data`, and an error's message or an empty one."""

        def serve() -> None:
            try:
                results, message = self._run(output_names, input_feed, run_options), ""
            except Error as problem:
                results, message = [], str(problem)
            callback(results, user_data, message)

        threading.Thread(target=serve).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding._buffers:
            raise RuntimeError("no output is bound")
        try:
            iobinding._store(self.run_with_ort_values(list(iobinding._buffers), iobinding._inputs, run_options))
        except Error as problem:
            raise errors.BoundRunFailed(str(problem)) from None

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta.copy()

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable_initializers.copy()

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta.copy()

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata.of(self.model)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(self, providers: Providers = None, provider_options: object = None) -> None:
        _warn_of_others(providers)

    def end_profiling(self) -> str:
        """The name of the profile's file, of which there is none."""
        return ""

    disable_fallback = enable_fallback = set_ep_dynamic_options = ignore


def _warn_of_others(providers: Providers) -> None:
    for provider in providers or ():
        if (name := provider if isinstance(provider, str) else provider[0]) != PROVIDER:
            warnings.warn(f"the provider {name!r} is not available, so the model runs on the CPU", stacklevel=3)
