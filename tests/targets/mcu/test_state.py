"""State in the arena."""

import numpy as np
import pytest
from c_support import on_board, on_host
from support import assert_close, normal

import fusewright as fw
from fusewright import ops


def check_calls(graph, state, model):
    oracle = fw.compile(graph, state=state, target="interpreter")
    for seed in range(4):
        feed = {port.name: (normal(*port.shape, seed=seed) * 9).astype(port.dtype) for port in model.emitted.inputs}
        got, want = model.run(feed), oracle.run(feed)
        assert list(got) == list(want)
        for name in want:
            assert_close(got[name], want[name])


@pytest.mark.parametrize("build", [on_host, on_board])
def test_states_that_swap_stay_or_are_also_outputs(build, tmp_path):
    x, a, b, c, d = (ops.input(name, (7,), np.int8) for name in "xabcd")
    total = ops.cumulative(c + x, axis=0)
    outputs = {"y": a * 2 + d, "total": total, "late": total - c, "a'": b, "b'": a + x, "c'": total, "d'": d}
    graph = fw.Graph([x, a, b, c, d], outputs, defaults={"b": np.arange(7, dtype="i1"), "d": np.full(7, 3, "i1")})
    state = {name: f"{name}'" for name in "abcd"}
    check_calls(graph, state, build(graph, tmp_path, state=state))


def test_a_streamed_model_needs_little_more_than_its_histories(tmp_path):
    y = x = ops.input("x", (1, 8, "time"))
    for seed in range(6):
        y = ops.tanh(ops.conv(y, normal(8, 8, 3, seed=seed) / 5, dilations=16, low=32, high=0))
    graph = fw.streaming(fw.Graph([x], y), axis=2, step=2)
    model = on_host(graph, tmp_path)
    check_calls(graph, None, model)
    assert model.emitted.arena_bytes < 1.5 * sum(port.bytes for port in model.emitted.state)


def test_state_that_grows_is_refused():
    x, past = ops.input("x", (1,)), ops.input("past", ("length",))
    graph = fw.Graph([x, past], {"y": x * 2, "present": ops.concatenate(past, x, axis=0)})
    with pytest.raises(fw.Error, match="fixed shape"):
        fw.emit_c(graph, state={"past": "present"})
