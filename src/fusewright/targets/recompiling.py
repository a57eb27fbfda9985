"""Models that compile when they are called, because their file says too little or too much about its inputs."""

from __future__ import annotations

import copy
import functools
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from fusewright.errors import Error, InputError
from fusewright.frontends.ranks import UnknownRankError
from fusewright.frontends.selection import RANK_CHANGES, Shapes
from fusewright.ir import STRING, Array, Dimension, Polynomial, TensorType
from fusewright.targets.model import Model, Signature
from fusewright.targets.stateful import StatefulModel

LARGEST_KEPT_BYTES = 2**24
"""Few models ever meet two lengths of one name, so a larger file is not held in memory just for that."""
MOST_SHAPES = 16

Axis = tuple[str, int]
Feed = Mapping[str, Array]
Results = dict[str, Array]


class Compiler(Protocol):
    def __call__(self, source: object, *, shapes: Shapes | None) -> Model: ...


def compile_flexibly(source: object, shapes: Shapes | None, compiler: Compiler, has_rules: bool) -> Model:
    """`compiler(source)`, also where an input has no rank, or where axes of one name are fed different sizes."""
    try:
        model = compiler(source, shapes=shapes)
    except UnknownRankError as problem:
        signature = Signature.of(problem.interface)
        return ModelByRank(signature, problem.names, Recipe.of(source, signature, shapes, compiler, keep=True))
    if isinstance(source, (str, os.PathLike)) and any(
        requirement.subject.startswith(RANK_CHANGES) for requirement in model.signature.requirements
    ):
        path = Path(source).absolute()
        return ModelByShape(model, Recipe(path, {path: _stamp(path)}, copy.deepcopy(shapes or {}), compiler), has_rules)
    rereadable = isinstance(source, (str, os.PathLike, bytes)) or type(source).__name__ == "ModelProto"
    if not _namesakes(model) or not rereadable or "onnx" not in model.metadata or isinstance(model, StatefulModel):
        return model
    return ModelWithSharedNames(model, Recipe.of(source, model.signature, shapes, compiler), has_rules)


def _namesakes(model: Model) -> list[tuple[Axis, Axis]]:
    """Each axis of an input that has the name of an earlier one, paired with the first of that name."""
    firsts: dict[Dimension, Axis] = {}
    return [
        (first, (name, axis))
        for name, type in model.inputs.items()
        if isinstance(type, TensorType)
        for axis, size in enumerate(type.shape)
        if isinstance(size, Polynomial) and (first := firsts.setdefault(size, (name, axis))) != (name, axis)
    ]


def _stamp(path: Path) -> tuple[int, int] | None:
    return ((status := path.stat()).st_size, status.st_mtime_ns) if path.is_file() else None


@dataclass(frozen=True)
class Recipe:
    """What it takes to compile again. `source` is a copy of the model, or a path whose files have these `stamps`."""

    source: object
    stamps: dict[Path, tuple[int, int] | None]
    shapes: Shapes
    compiler: Compiler

    @classmethod
    def of(
        cls, source: object, signature: Signature, shapes: Shapes | None, compiler: Compiler, keep: bool = False
    ) -> Recipe:
        shapes = copy.deepcopy(shapes or {})
        if not isinstance(source, (str, os.PathLike)):
            return cls(copy.deepcopy(source), {}, shapes, compiler)
        path, external = Path(source).absolute(), signature.metadata["onnx"]["external_files"]
        if not external and (keep or path.stat().st_size <= LARGEST_KEPT_BYTES):
            return cls(path.read_bytes(), {}, shapes, compiler)
        return cls(path, {file: _stamp(file) for file in (path, *external)}, shapes, compiler)

    def checked_source(self) -> object:
        for path, stamp in self.stamps.items():
            if _stamp(path) != stamp:
                raise Error(f"these inputs need another compile, but {path} has changed or gone since the first")
        return self.source


class ModelByRank(Model):
    """It compiles once for each combination of ranks in which the inputs of these `names` are given."""

    def __init__(self, signature: Signature, names: tuple[str, ...], recipe: Recipe) -> None:
        super().__init__(signature, self._run)
        self._names, self._recipe, self._lock = names, recipe, threading.Lock()
        self._compiled: dict[tuple[int, ...], Model] = {}

    def _run(self, feed: Feed) -> Results:
        if not isinstance(feed, Mapping) or not all(name in feed for name in self._names):
            raise InputError(f"expected a dict with the inputs {list(self.inputs)}")
        ranks = tuple(np.ndim(feed[name]) for name in self._names)
        if ranks not in self._compiled:
            with self._lock:
                self._compiled[ranks] = self._compiled.get(ranks) or self._compile(ranks)
        return self._compiled[ranks].run(feed)

    def _compile(self, ranks: tuple[int, ...]) -> Model:
        shapes = {**self._recipe.shapes, **{name: [None] * rank for name, rank in zip(self._names, ranks, strict=True)}}
        model = compile_flexibly(self._recipe.checked_source(), shapes, self._recipe.compiler, False)
        if isinstance(model, StatefulModel):
            raise Error(f"a model with state needs shapes= for {list(self._names)}, which have no rank")
        self.host_nodes = model.host_nodes
        return model

    def __reduce__(self) -> tuple[object, ...]:
        return ModelByRank, (self.signature, self._names, self._recipe)


class ModelWithSharedNames(Model):
    """Axes of one name are compiled as one size. If a call gives them different sizes, a second compile serves it."""

    def __init__(self, compiled: Model, recipe: Recipe, has_rules: bool = False) -> None:
        super().__init__(compiled.signature, self._run, compiled.host_nodes)
        self.compiled, self._recipe, self._has_rules, self._lock = compiled, recipe, has_rules, threading.Lock()
        self._namesakes = _namesakes(compiled)
        self._unrelated: Model | None = None
        self.parts = [compiled]

    def _run(self, feed: Feed) -> Results:
        if self._unrelated and self._sizes_differ(feed):
            return self._unrelated.run(feed)
        try:
            return self.compiled.run(feed)
        except InputError:
            if not self._sizes_differ(feed):
                raise
        if not self._sizes_differ(resized := self._with_unread_inputs_resized(feed)):
            return self.compiled.run(resized)
        from fusewright.frontends.onnx_import.model import read_model

        with self._lock:
            if self._unrelated is None:
                graph = read_model(self._recipe.checked_source(), shapes=self._recipe.shapes, name_sizes=False)
                self._unrelated = self._recipe.compiler(graph, shapes=None)
        return self._unrelated.run(feed)

    def _with_unread_inputs_resized(self, feed: Feed) -> Feed:
        """Callers fill an input that the call will not read, such as a decoder's first cache, with any placeholder."""
        unread = {
            name
            for name, conditions in self.metadata["onnx"]["conditional_inputs"].items()
            if all(condition in feed and np.any(feed[condition]) != taken for condition, taken in conditions)
        }
        resized, sizes = dict(feed), dict[Dimension, int]()
        for name in sorted(self.inputs, key=unread.__contains__):
            type = self.inputs[name]
            if name in feed and isinstance(type, TensorType) and np.ndim(feed[name]) == len(type.shape):
                pairs = zip(type.shape, np.shape(feed[name]), strict=True)
                shape = [size if isinstance(axis, int) else sizes.setdefault(axis, size) for axis, size in pairs]
                if name in unread and type.dtype != STRING:
                    resized[name] = np.zeros(shape, type.dtype)
        return resized

    def _sizes_differ(self, feed: Feed) -> bool:
        for (name, axis), (other, other_axis) in self._namesakes:
            try:
                if np.shape(feed[name])[axis] != np.shape(feed[other])[other_axis]:
                    return True
            except (LookupError, TypeError, ValueError):  # The compiled model says what is wrong with such a feed.
                continue
        return False

    def __getattr__(self, name: str) -> object:
        return getattr(self.compiled, name)

    def __reduce__(self) -> tuple[object, ...]:
        """A user's rules may not pickle, so a model that has them travels without its second compile."""
        return (_itself, (self.compiled,)) if self._has_rules else (type(self), (self.compiled, self._recipe))


class ModelByShape(ModelWithSharedNames):
    """Some sizes change a tensor's rank, as when TensorFlow squeezes a batch of 1. Each gets its own compile."""

    def __init__(self, compiled: Model, recipe: Recipe, has_rules: bool = False) -> None:
        super().__init__(compiled, recipe, has_rules)
        self._for_shapes = functools.lru_cache(MOST_SHAPES)(self._compile)

    def _run(self, feed: Feed) -> Results:
        try:
            return self.compiled.run(feed)
        except InputError as problem:
            if RANK_CHANGES not in str(problem):
                raise
        return self._for_shapes(*((name, np.shape(feed[name])) for name in self.inputs if name in feed)).run(feed)

    def _compile(self, *shapes: tuple[str, tuple[int, ...]]) -> Model:
        return self._recipe.compiler(self._recipe.checked_source(), shapes={**self._recipe.shapes, **dict(shapes)})


def _itself(model: Model) -> Model:
    return model
