"""What only a GPU shows: CUDA graphs, streams and other threads. These tests need TRITON_INTERPRET=0."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, normal

import fusewright as fw
from fusewright import ops

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(os.environ["TRITON_INTERPRET"] != "0", reason="needs a GPU")

WEIGHTS = normal(96, 96) / 10


def layers(x, tanh):
    for _ in range(12):
        x = tanh(x @ WEIGHTS) + x
    return x


@pytest.fixture
def model():
    x = ops.input("x", ["n", 96])
    return fw.compile(fw.Graph([x], layers(x, ops.tanh)), target="cuda")


def test_a_graph_of_overlapping_kernels_gives_the_bits_of_plain_launches(model):
    inputs = [normal(3000, 96, seed=seed) for seed in range(2)]
    first = model(inputs[0])
    assert_close(first, layers(inputs[0], np.tanh))
    for _ in range(50):
        model(inputs[1])
        assert np.array_equal(model(inputs[0]), first)
    assert model.replay_for(model._last_checked[1]).queue.graph


def test_building_graphs_does_not_disturb_other_threads(model):
    done = threading.Event()

    def use_the_gpu():
        while not done.is_set():
            torch.randn(100, device="cuda").sum().item()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(use_the_gpu)
        try:
            for rows in np.repeat(range(1, 30), 3):
                assert_close(model(normal(rows, 96)), layers(normal(rows, 96), np.tanh))
        finally:
            done.set()
        other.result()


def test_a_call_follows_the_work_on_the_current_stream(model):
    x = normal(4, 96)
    source, given = torch.tensor(x, device="cuda"), torch.zeros(4, 96, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            given.zero_()
            torch.cuda._sleep(10**7)
            assert_close(model(given.copy_(source)).cpu().numpy(), layers(x, np.tanh))
