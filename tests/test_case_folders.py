"""Checks folders of TFLite and TensorFlow cases on every way of running a model.

    FUSEWRIGHT_CASES=FOLDER pytest tests/test_case_folders.py

A TFLite case holds model.tflite and samples.npz, with stacked `inputs` and `expected`. A TensorFlow case holds
model.pb, inputs.npz and expected.npz, both keyed by node name.
"""

import os
from pathlib import Path

import numpy as np
import pytest
from c_support import on_board, on_host
from support import assert_close
from tflite_models import Builder

import fusewright as fw
from fusewright.ir.state import state_pairs

RUNNERS = {
    "interpreter": lambda graph, folder: fw.compile(graph, target="interpreter"),
    "cpu": lambda graph, folder: fw.compile(graph, target="cpu", strict=True),
    "c": lambda graph, folder: on_host(graph, folder),
    "c-cortex-m4": lambda graph, folder: on_board(graph, folder),
}
"""Each takes a graph and an empty folder, and returns a model with `run`, and `reset` if it has state."""

FLOAT_TOLERANCE, HYBRID_TOLERANCE = 1e-4, 2e-2
ROOTS = [Path(root) for root in os.environ.get("FUSEWRIGHT_CASES", "").split(os.pathsep) if root]
MODELS = [path for root in ROOTS for name in ("model.tflite", "model.pb") for path in sorted(root.rglob(name))]


def load_case(model):
    """The graph, and pairs of a feed and the expected outputs."""
    if model.suffix == ".pb":
        feed, expected = (dict(np.load(model.with_name(name))) for name in ("inputs.npz", "expected.npz"))
        shapes = {name: array.shape for name, array in feed.items()}
        return fw.load(model, shapes=shapes, outputs=list(expected)), [(feed, expected)]
    graph, samples = fw.load(model), np.load(model.with_name("samples.npz"))
    source, result = graph.inputs[0], next(iter(graph.outputs))
    return graph, [({source.name: x}, {result: y}) for x, y in zip(samples["inputs"], samples["expected"], strict=True)]


def check_case(model, runner, folder):
    graph, samples = load_case(model)
    hybrid = any(node.op is fw.ops.dequantize and node.inputs[0].constant is not None for node in graph.nodes)
    compiled = RUNNERS[runner](graph, folder)
    for feed, expected in samples:
        if state_pairs(graph):
            compiled.reset()
        outputs = compiled.run(feed)
        for name, want in expected.items():
            assert_close(outputs[name], want, HYBRID_TOLERANCE if hybrid else FLOAT_TOLERANCE)


if ROOTS:

    def test_the_folders_hold_cases():
        assert MODELS

    @pytest.mark.parametrize("runner", RUNNERS)
    @pytest.mark.parametrize("model", MODELS, ids=lambda path: path.parent.name)
    def test_case(model, runner, tmp_path):
        check_case(model, runner, tmp_path)


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_case_fails_if_it_is_one_step_off(runner, tmp_path_factory):
    builder, folder = Builder("int8"), tmp_path_factory.mktemp("case")
    builder.add(
        "FULLY_CONNECTED", [builder.input(1, 8), builder.weights(4, 8)], builder.tensor([1, 4]), "FullyConnected"
    )
    model, feed = builder.save(folder), builder.feed()
    inputs, expected = list(feed.values()), np.stack(builder.run_micro(feed))
    np.savez(folder / "samples.npz", inputs=inputs, expected=expected)
    check_case(model, runner, tmp_path_factory.mktemp("right"))
    np.savez(folder / "samples.npz", inputs=inputs, expected=expected ^ 1)
    with pytest.raises(AssertionError):
        check_case(model, runner, tmp_path_factory.mktemp("wrong"))
