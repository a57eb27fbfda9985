"""ONNX's LSTM, GRU and RNN, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import assert_close, normal, run, run_onnxruntime

import fusewright as fw
from fusewright import ops

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
TIME, BATCH, FEATURES, WIDTH = 5, 3, 6, 7


def layer(kind, optional="", **attributes):
    """A model of one layer and its feed. `optional` has a letter for each optional input that is present."""
    directions, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[kind] * WIDTH
    weights = {
        "W": normal(directions, rows, FEATURES) / 2,
        "R": normal(directions, rows, WIDTH) / 2,
        "b": normal(directions, 2 * rows),
        "p": normal(directions, 3 * WIDTH),
    }
    feed = {
        "x": normal(TIME, BATCH, FEATURES),
        "l": np.array([2, TIME, 0], np.int32),
        "h": normal(directions, BATCH, WIDTH, seed=1),
        "c": normal(directions, BATCH, WIDTH, seed=2),
    }
    names = ["x", "W", "R", *(name if name in optional else "" for name in "blhcp"[: 5 if kind == "LSTM" else 3])]
    feed = {name: array for name, array in feed.items() if name in names}
    outputs = {"y": 4, "last_h": 3, "last_c": 3} if kind == "LSTM" else {"y": 4, "last_h": 3}
    graph = helper.make_graph(
        [helper.make_node(kind, names, list(outputs), **{"hidden_size": WIDTH, **attributes})],
        "layer",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim)
            for name, array in feed.items()
        ],
        [helper.make_tensor_value_info(name, 1, [None] * rank) for name, rank in outputs.items()],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if name in names],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), feed


LAYERS = [
    ("LSTM", "", {}),
    ("LSTM", "bhc", {"direction": "reverse"}),
    ("LSTM", "blhcp", {"direction": "bidirectional"}),
    ("LSTM", "bhcp", {"clip": 0.5}),
    ("LSTM", "bc", {"input_forget": 1}),
    ("LSTM", "b", {"activations": ["HardSigmoid", "Softsign", "Elu"], "activation_alpha": [0.3, 0.7]}),
    ("GRU", "bh", {}),
    ("GRU", "bh", {"linear_before_reset": 1, "direction": "bidirectional"}),
    ("GRU", "blh", {"direction": "reverse", "clip": 0.5}),
    ("GRU", "bl", {"linear_before_reset": 1, "clip": 0.5}),
    ("RNN", "", {}),
    ("RNN", "blh", {"direction": "bidirectional", "activations": ["Relu", "Sigmoid"]}),
    ("RNN", "bh", {"activations": ["ScaledTanh"], "activation_alpha": [0.8], "activation_beta": [1.5], "clip": 1.0}),
    ("RNN", "b", {"activations": ["LeakyRelu"], "activation_alpha": [0.1]}),
]


@pytest.mark.parametrize(("kind", "optional", "attributes"), LAYERS)
def test_a_layer_runs(kind, optional, attributes, target):
    model, feed = layer(kind, optional, **attributes)
    for got, want in zip(run(model, feed, target), run_onnxruntime(model, feed), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize(("kind", "optional", "attributes"), LAYERS)
def test_a_layer_saves(kind, optional, attributes, tmp_path):
    model, feed = layer(kind, optional, **attributes)
    fw.save(fw.optimize(fw.load(model)), tmp_path / "saved.onnx")
    assert [node.op_type for node in onnx.load(tmp_path / "saved.onnx").graph.node] == [kind]
    for got, want in zip(run_onnxruntime(tmp_path / "saved.onnx", feed), run_onnxruntime(model, feed), strict=True):
        assert_close(got, want)


def test_batch_first_layout(target):
    model, feed = layer("LSTM", "blhc", direction="bidirectional")
    sequence, *states = run_onnxruntime(model, feed)
    model, _ = layer("LSTM", "blhc", direction="bidirectional", layout=1)
    feed = {name: array if name == "l" else array.swapaxes(0, 1) for name, array in feed.items()}
    wanted = [sequence.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    for got, want in zip(run(model, feed, target), wanted, strict=True):
        assert_close(got, want)


def test_no_steps_leave_the_first_state(target):
    model, feed = layer("GRU", "bh")
    sequence, last = run(model, {**feed, "x": feed["x"][:0]}, target)
    assert sequence.shape == (0, 1, BATCH, WIDTH)
    assert_close(last, feed["h"])


def test_nan_reaches_the_later_steps_of_its_own_sequence(target):
    model, feed = layer("LSTM", "b")
    feed["x"][2, 1, 0] = np.nan
    want = np.zeros((TIME, 1, BATCH, WIDTH), bool)
    want[2:, :, 1] = True
    assert_close(np.isnan(run(model, feed, target)[0]), want)


@pytest.mark.parametrize("length", [-1, TIME + 1])
def test_a_length_out_of_range_is_refused(length, target):
    model, feed = layer("RNN", "l")
    with pytest.raises(fw.Error, match="out of range"):
        run(model, {**feed, "l": np.array([1, length, 1], np.int32)}, target)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"hidden_size": 3}, "hidden_size"),
        ({"direction": "sideways"}, "sideways"),
        ({"activations": ["Swirl", "Tanh"]}, "Swirl"),
        ({"activations": ["Tanh"]}, "2 activations"),
    ],
)
def test_bad_attributes_are_refused(attributes, message):
    with pytest.raises(fw.Error, match=message):
        fw.load(layer("GRU", **attributes)[0])


def test_weights_for_another_cell_are_refused():
    with pytest.raises(fw.Error, match="the input weights"):
        ops.recurrent(ops.input("x", [5, 2, 3]), normal(1, 12, 3), normal(1, 12, 4), cell="lstm")
