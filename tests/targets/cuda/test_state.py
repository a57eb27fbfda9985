"""Sessions, whose state stays on the device."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from stateful_models import FedBack, decoder, empty_cache, merged_decoder, tokens
from support import assert_close, normal

import fusewright as fw
from fusewright import ops

torch = pytest.importorskip("torch")
PAIRS = {"past_key": "present_key", "past_value": "present_value"}


def running_total(dtype=np.float32):
    x, total = ops.input("x", [3], dtype), ops.input("total", [3], dtype)
    return fw.compile(fw.Graph([x, total], {"y": total * 2, "next": total + x}), target="cuda", state={"total": "next"})


def test_a_caller_with_tensors_gets_tensors():
    from fusewright.targets.cuda.devices import find_device

    session = running_total().session()
    results = [session(torch.ones(3, device=find_device().place)) for _ in range(4)]
    assert [result.tolist() for result in results] == [[2.0 * step] * 3 for step in range(4)]
    assert all(isinstance(item, torch.Tensor) for item in (*results, session.state["total"]))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_caller_with_arrays_reads_assigns_and_pickles_arrays(dtype):
    session, x = running_total(dtype).session(), np.array([1, 2, 3], dtype)
    session(x), session(x)
    assert_close(session.state["total"], x + x)
    assert_close(pickle.loads(pickle.dumps(session))(x), 4 * x)
    session.state["total"] = x
    assert_close(session(x), x + x)


@pytest.mark.parametrize("spelling", ["Concat", "Attention"])
def test_a_decoders_cache_never_passes_through_the_host(spelling, monkeypatch):
    from fusewright.targets.cuda.device_state import DeviceState

    model = fw.compile(decoder(spelling), target="cuda", state="auto", strict=True)
    session, oracle = model.session(), FedBack(decoder(spelling), PAIRS, empty_cache())

    def step(session, count, seed):
        assert_close(session.run(feed := tokens(count, seed))["y"], oracle.run(feed)["y"])

    with monkeypatch.context() as patch:
        patch.setattr(DeviceState, "__array__", None)
        for seed, count in enumerate([5, 1, 1]):
            step(session, count, seed)
        (branch := session.copy()).truncate(4)
        oracle.state = {name: cache[:, :, :4] for name, cache in oracle.state.items()}
        step(branch, 1, 3)
        assert all(isinstance(cache, DeviceState) for cache in branch._held)
    assert_close(branch.state["past_key"], oracle.state["past_key"])
    assert session.state["past_value"].shape[2] == 7


def test_a_merged_decoder_whose_branch_runs_on_the_host():
    model, oracle = (fw.compile(merged_decoder(), target=target, state="auto") for target in ("cuda", "interpreter"))
    for count in (3, 1, 1):
        feed = {"x": normal(1, 2, count, 4), "audio": normal(1, 2, 9, 4)}
        assert_close(model.run(feed)["y"], oracle.run(feed)["y"])
