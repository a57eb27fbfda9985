import copy
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_text import parse
from stateful_models import SPELLINGS, FedBack, accumulator, decoder, empty_cache, merged_decoder, tokens
from support import assert_close, normal, run

import fusewright as fw
from fusewright import ops
from fusewright.errors import InputError
from fusewright.lower import lower
from fusewright.machine import host
from fusewright.targets.state.planning import plan_state

PAIRS = {"past_key": "present_key", "past_value": "present_value"}


def log_graph():
    """It keeps every row in order, and a running total. An index out of range makes a call fail late."""
    x, pick = ops.input("x", ["count", 2]), ops.input("pick", [], np.int64)
    rows, total = ops.input("rows", ["past", 2]), ops.input("total", [2])
    joined = ops.concatenate(rows, x, axis=0)
    outputs = {"y": ops.gather(joined, pick) + total, "all": joined, "sum": total + ops.reduce_sum(x, axes=0)}
    return fw.Graph([rows, x, total, pick], outputs)


@pytest.fixture(scope="module", params=["interpreter", "cpu"])
def log(request):
    return fw.compile(log_graph(), state={"rows": "all", "total": "sum"}, target=request.param)


def test_state_is_hidden_and_takes_open_sizes_from_the_first_call(target):
    model = fw.compile(accumulator(), state="auto", target=target)
    assert (list(model.inputs), list(model.outputs)) == (["x"], ["y"])
    x, session = normal(4, 3), model.session()
    for calls in 1, 2, 3:
        assert_close(model.run({"x": x})["y"], 2 * calls * x)
    assert_close(session(x), 2 * x)
    assert session.state["state"].shape == (2, 4, 3)
    model.reset()
    assert_close(model(x[:1]), 2 * x[:1])


def test_state_starts_at_the_initial_value_of_the_file(target):
    start, x = normal(2, 4, 3), normal(4, 3)
    session = fw.compile(accumulator(state=start), state="auto", target=target).session()
    for _ in range(2):
        assert_close(session.state["state"], start)
        assert_close(session(x), start.sum(0) + 2 * x)
        session.reset()


def test_a_model_without_state_has_sessions_too():
    model = fw.compile(fw.Graph([x := ops.input("x", [2])], x + 1))
    model.reset()
    assert model.session().run({"x": [1, 2]})["output"].tolist() == [2, 3]
    assert model.session().state == {}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_caches_grow_in_place(spelling):
    model = fw.compile(decoder(spelling), state="auto")
    assert {value.shape[2] for name, value in model.compiled.outputs.items() if "update" in name} == {
        model.inputs["k"].shape[1]
    }
    session, oracle, total = model.session(), FedBack(decoder(spelling), PAIRS, empty_cache()), 0
    for seed, count in enumerate([70, 1, 1, 3, 110, 1, 40, 1]):
        total += count
        feed = tokens(count, seed, total=total if "mask" in model.inputs else None)
        assert_close(session.run(feed)["y"], oracle.run(feed)["y"])
    for name, array in session.state.items():
        assert_close(array, oracle.state[name])


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_keys_and_values_in_one_tensor_grow_in_place(dtype):
    kind = np.float32 if dtype == "float" else np.float16
    source = parse(
        f"""({dtype}[batch, count, 8] x, {dtype}[2, batch, 2, length, 4] past) => (y, present) {{
            y, present = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, weights, bias, , past) }}""",
        domains=["com.microsoft"],
        weights=normal(8, 24, dtype=kind) / 3,
        bias=normal(24, dtype=kind),
    )
    model, x = fw.compile(source, state="auto"), normal(2, 7, 8, dtype=kind)
    assert model.compiled.outputs["past (update)"].shape[3] == model.inputs["x"].shape[1]
    whole, _ = run(source, {"x": x, "past": np.zeros((2, 2, 2, 0, 4), kind)}, "interpreter")
    steps = [model(part) for part in np.split(x, [4, 5], 1)]
    assert_close(np.concatenate(steps, 1), whole, 1e-5 if dtype == "float" else 2e-3)


def test_a_cache_that_drops_old_positions_starts_empty_and_cannot_be_truncated(target):
    text = """(float[count] x, float[length] past) => (y, present) {
        y = Concat<axis = 0>(past, x)  present = Slice(y, start, end) }"""
    session = fw.compile(parse(text, start=[-3], end=[2**62]), state="auto", target=target).session()
    assert [session([n, n]).tolist() for n in (1, 2, 3)] == [[1, 1], [1, 1, 2, 2], [1, 2, 2, 3, 3]]
    with pytest.raises(fw.Error, match="drops its oldest"):
        session.truncate(1)


def test_new_positions_are_stored_before_attention_reads_them():
    """Stored after the last layer, they would keep every layer's projections alive."""
    graph = plan_state(fw.optimize(fw.load(decoder("Attention"), state="auto")), in_place=True)
    assert [step.kind for step in lower(graph, host()).steps][-1] == "tiled_attention"


def test_a_padded_batch_keeps_each_entrys_own_length(target):
    source = decoder("GroupQueryAttention")
    session, oracle = fw.compile(source, state="auto", target=target).session(), FedBack(source, PAIRS, empty_cache(2))
    mask = np.arange(12) < np.array([[12], [7]])
    for seed, count in enumerate([12, 1, 1, 1]):
        feed = {**tokens(count, seed, batch=2), "mask": mask.astype(np.int64)}
        before = session.state["past_key"], session.state["past_key"].copy()
        assert_close(session.run(feed)["y"][:, :7], oracle.run(feed)["y"][:, :7])
        assert_close(*before)
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=True)
    assert_close(session.state["past_key"][1, :, :10], oracle.state["past_key"][1, :, :10])


@pytest.mark.parametrize("passes_flag", [False, True])
def test_a_merged_decoder_writes_its_cross_attention_cache_once(target, passes_flag):
    session = fw.compile(merged_decoder(), state="auto", target=target).session()
    pairs = {f"past_key_values.0.{part}.key": f"present.0.{part}.key" for part in ("decoder", "encoder")}
    for frames in 9, 5:
        oracle = FedBack(merged_decoder(), pairs, dict.fromkeys(pairs, np.zeros((2, 2, 0, 4), np.float32)))
        for call, count in enumerate([3, 1, 1, 2]):
            feed = {"x": normal(2, 2, count, 4, seed=call), "audio": normal(2, 2, frames, 4, seed=call)}
            flagged = {**feed, "use_cache_branch": np.array([call > 0])}
            assert_close(session.run(flagged if passes_flag else feed)["y"], oracle.run(flagged)["y"])
            session = session.copy() if call == 1 else session
        assert [array.shape[2] for array in session.state.values()] == [7, frames]
        if not passes_flag:
            session.reset()


def test_a_failed_call_leaves_the_state_as_it_was(log):
    session, x = log.session(), normal(3, 2)
    for _ in range(2):
        before = {name: array.copy() for name, array in session.state.items()}
        for feed in {"x": x, "pick": 99}, {"x": x[:, :1], "pick": 0}, {"x": x}, {"x": x, "pick": 0, "rows": x}:
            with pytest.raises(InputError):
                session.run(feed)
        np.testing.assert_equal(dict(session.state), before)
        assert_close(session(x, 0), x[0] + before["total"])


@pytest.mark.parametrize("duplicate", [lambda session: session.copy(), copy.copy, copy.deepcopy, pickle.dumps])
def test_copies_go_their_own_ways(log, duplicate):
    session, x = log.session(), normal(5, 2)
    session(x[:3], 0)
    other = duplicate(session)
    other = pickle.loads(other) if isinstance(other, bytes) else other
    session.truncate(1)
    session(x[4:], 0)
    other(x[3:4], 0)
    assert_close(session.state["rows"], x[[0, 4]])
    assert_close(other.state["rows"], x[:4])


def test_a_pickled_model_keeps_its_own_session(log):
    log.reset()
    log(x := normal(1, 2), 0)
    assert_close(pickle.loads(pickle.dumps(log))(x, 1), 2 * x[0])


def test_state_is_a_snapshot_that_can_be_assigned(log):
    session, x = log.session(), normal(4, 2)
    session(x[:2], 0)
    saved = session.state
    session.truncate(0)
    session(x[2:], 0)
    session.state = saved
    session.state["total"] = given = np.ones(2, np.float32)
    given += 5
    assert_close(session(x[3:], 1), x[1] + 1)
    with pytest.raises(ValueError, match="read-only"):
        session.state["total"][0] = 1
    for bad, message in [({"other": x}, "no state 'other'"), ({"rows": x, "total": x}, "'total' must be float32")]:
        with pytest.raises(InputError, match=message):
            session.state = bad
    assert_close(session.state["rows"], x[[0, 1, 3]])


def test_truncate_refuses_what_it_cannot_do(log):
    session = log.session()
    session.truncate(0)
    session(normal(3, 2), 0)
    for length in -1, 4, 1.5:
        with pytest.raises(InputError, match="has 3 positions"):
            session.truncate(length)
    with pytest.raises(fw.Error, match="no state that grows"):
        fw.compile(accumulator(), state="auto", target="interpreter").session().truncate(0)


def test_calls_on_one_session_take_turns(log):
    session = log.session()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: session(np.ones((1, 2), np.float32), 0), range(400)))
    assert (session.state["total"].tolist(), len(session.state["rows"])) == ([400, 400], 400)


def test_sessions_endure_many_steps_on_several_threads():
    model, last = fw.compile(log_graph(), state={"rows": "all", "total": "sum"}), np.array(-1)

    def drive(number, steps):
        sessions, totals = [model.session(), model.session()], [0, 0]
        for step in range(steps):
            own, value = step % 2, (number + step) % 7
            assert sessions[own](np.full((1, 2), value, np.float32), last)[0] == value + totals[own]
            totals[own] += value
            if step % 101 == 0:
                sessions[1 - own], totals[1 - own] = sessions[own].copy(), totals[own]
            if step % 331 == 0:
                sessions[own].reset()
                totals[own] = 0

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(drive, range(4), [24_000] * 4))
        tracemalloc.start()
        list(pool.map(drive, range(4), [1000] * 4))
        kept, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert kept < 40_000
