import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, normal

import fusewright as fw
from fusewright import ops
from fusewright.codegen.language import loop, scratch
from fusewright.ir import primitive
from fusewright.kernels.context import KERNELS, Kernel
from fusewright.machine import host
from fusewright.targets.cpu import compile_for


def test_threads_that_call_at_once_never_share_a_workspace():
    """It bites hardest in a Python without the GIL."""
    x, weights, start = ops.input("x", ["n", 32]), normal(32, 32), threading.Barrier(4)
    model = fw.compile(fw.Graph([x], ops.relu(x @ weights) @ weights))

    def worst_error(seed):
        rows = normal(seed + 1, 32, seed=seed)
        expected = np.maximum(rows @ weights, 0) @ weights
        start.wait()
        return np.abs(np.array([model.run({"x": rows})["output"] for _ in range(5000)]) - expected).max()

    with ThreadPoolExecutor(4) as executor:
        assert max(executor.map(worst_error, range(4))) < 1e-3
    assert model.workspace_count <= 4


def test_a_kernel_may_have_any_number_of_scratch_regions(monkeypatch):
    def generate(context):
        regions = [scratch(np.float32, 5) for _ in range(50)]
        for position in loop(5):
            for factor, region in enumerate(regions):
                region[position] = context.inputs[0][(position,)] * float(factor)
        for position in loop(5):
            context.write(position, sum((region[position] for region in regions[1:]), regions[0][position]))

    many = primitive(lambda x: x.type)
    monkeypatch.setitem(KERNELS, many, Kernel(generate))
    x = ops.input("x", [5])
    assert_close(compile_for(host(), fw.Graph([x], many(many(x))))(normal(5)), normal(5) * 1225**2)


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_working_memory_that_cannot_be_had_is_an_error():
    import resource

    x = ops.input("x", ["n", 1])
    model = fw.compile(
        fw.Graph([x], ops.reduce_sum(ops.softmax(x + ops.transpose(x, permutation=(1, 0)), axis=0), axes=[1]))
    )
    model(np.zeros((1, 1), np.float32))
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (30 << 30, limits[1]))
    try:
        with pytest.raises(fw.Error, match=r"need \d+ MiB of working memory"):
            model(np.zeros((100_000, 1), np.float32))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert_close(model(np.zeros((4, 1), np.float32)).ravel(), np.ones(4, np.float32))


def test_more_threads_than_cores():
    x, weights = ops.input("x", ["n", 96]), normal(96, 200)
    model = compile_for(host(), fw.Graph([x], x @ weights), threads=7)
    assert model.threads == 7
    assert_close(model(normal(2000, 96)), normal(2000, 96) @ weights)


def test_a_long_name_in_any_script_is_cut_to_fit_a_message():
    indices = ops.input("indices", ["n"], np.int64)
    with fw.ir.originating_from(["é" * 2000]):
        model = fw.compile(fw.Graph([indices], ops.gather(normal(5, 64), indices)))
    with pytest.raises(fw.Error, match=r"éé\.\.\.éé.*-9223372036854775808 is out of range for an axis of length 5$"):
        model(np.array([-(2**63)]))
