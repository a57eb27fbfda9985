import numpy as np
import onnx
import pytest
from stateful_models import FedBack, accumulator
from support import assert_close, normal

import fusewright as fw
from fusewright import ops
from fusewright.ir.state import state_pairs


def named(inputs, outputs):
    values = [ops.input(name, [2]) for name in inputs]
    return fw.Graph(values, {name: values[0] + place for place, name in enumerate(outputs)})


@pytest.mark.parametrize(
    "pairs",
    [
        {f"past_key_values.{n}.{part}": f"present.{n}.{part}" for n in (1, 11) for part in ("key", "value")},
        {
            "past_key_values.0.decoder.key": "present.0.decoder.key",
            "past_key_values.0.encoder.key": "present.0.encoder.key",
        },
        {"past_key_self_0": "present_key_self_0", "past_value_self_0": "present_value_self_0", "past_0": "present_0"},
        {"past_key_values.0.key": "present_key_values.0.key", "past_conv.1": "present_conv.1"},
        {"state": "stateN", "h": "hn", "c": "cn"},
        {"h0": "hn", "c_0": "c_n"},
        {"h": "new_h", "c": "next_c", "processed_lens": "new_processed_lens", "cached_key_0": "new_cached_key_0"},
        {
            "in_n_layer_self_k_cache": "out_n_layer_self_k_cache",
            "in_cache_0": "out_cache_0",
            "att_cache": "r_att_cache",
        },
        {"cache_last_channel": "cache_last_channel_next", "cache_last_channel_len": "cache_last_channel_next_len"},
    ],
)
def test_auto_knows_the_names_of_exporters(pairs):
    graph = named(
        ["input", "audio_in", "hidden_states", *pairs], ["output", "audio_out", "output_hidden_states", *pairs.values()]
    )
    assert state_pairs(fw.load(graph, state="auto")) == pairs


@pytest.mark.parametrize(
    ("inputs", "outputs", "state", "message"),
    [
        (["x", "memo"], ["y"], "auto", r"no pair.*'memo' could be fed by \['y'\]"),
        (["h"], ["hn", "new_h"], "auto", r"which of \['hn', 'new_h'\] feeds 'h'"),
        (["h", "h_in"], ["h_out"], "auto", r"which of \['h', 'h_in'\]"),
        (["h"], ["hn"], {"hn": "h"}, "'hn' is not among the model's inputs"),
        (["h"], ["hn"], {"h": "next"}, "fed by 'next'"),
        (["h"], ["hn"], "Auto", "state= must be"),
    ],
)
def test_bad_pairs_are_refused(inputs, outputs, state, message):
    with pytest.raises(fw.Error, match=message):
        fw.load(named(inputs, outputs), state=state)


def test_an_output_must_have_the_type_of_its_state():
    h = ops.input("h", [2])
    with pytest.raises(fw.Error, match=r"float32\[4\].*cannot feed"):
        fw.load(fw.Graph([h], {"hn": ops.concatenate(h, h, axis=0)}), state={"h": "hn"})


def test_pairs_survive_transforms_and_saving(tmp_path):
    start, x, path = normal(2, 4, 3), normal(4, 3), tmp_path / "model.onnx"
    fw.save(fw.extract(fw.optimize(fw.load(accumulator(state=start), state="auto")), outputs=["y"]), path)
    onnx.checker.check_model(path)
    oracle = FedBack(path, {"state": "stateN"}, {})
    models = [fw.compile(source) for source in (path, fw.load(path, outputs=["y"]))]
    for calls in 1, 2:
        for model in (oracle, *models):
            assert_close(model.run({"x": x})["y"], start.sum(0) + 2 * calls * x)
    assert list(fw.compile(path, state=False).outputs) == ["y", "stateN"]
    fw.save(fw.load(path, state=False), path)
    assert not state_pairs(fw.load(path))


def test_choosing_outputs_keeps_the_state_that_they_need():
    a, b, c = (ops.input(name, [1]) for name in "abc")
    graph = fw.Graph([a, b, c], {"y": a + 1, "an": a + b, "bn": b + 1, "cn": c + 1})
    chosen = fw.load(graph, state={name: name + "n" for name in "abc"}, outputs=["y"])
    assert list(state_pairs(chosen)) == ["a", "b"]
    model = fw.compile(chosen, target="interpreter")
    assert np.concatenate([model() for _ in range(4)]).tolist() == [1, 1, 2, 4]
