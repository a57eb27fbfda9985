"""The compiled model as its caller sees it."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, normal

import fusewright as fw
from fusewright import extend, ops


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def compiled(function, *inputs, **options):
    return fw.compile(fw.Graph(inputs, function(*inputs)), target="cuda", **options)


def doubling():
    return compiled(lambda x: x * 2, ops.input("x", ["n", 3]))


def test_new_shapes_share_kernels_and_keep_few_replays():
    model = doubling()
    results = [(x, model(x)) for rows in (*range(12), 11, 11, 0) for x in [normal(rows, 3)]]
    for x, result in results:
        assert_close(result, x * 2)
    assert len(model.kernels) == 1 and model.replay_for.cache_info().currsize == 8


def test_calls_from_several_threads():
    model, inputs = doubling(), [normal(4, 3, seed=seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(np.stack(list(pool.map(model, inputs))), np.stack(inputs) * 2)


def test_outputs_that_are_inputs_or_constants_are_copies():
    x, weights = normal(3), normal(2)
    x.flags.writeable = False
    model = compiled(lambda x: [x, ops.constant(weights), x], ops.input("x", [3]))
    for result in model(x):
        result[:] = 0
    for result, want in zip(model(x), (normal(3), normal(2), normal(3)), strict=True):
        assert_close(result, want)


def test_device_tensors_stay_on_the_device(torch):
    from fusewright.targets.cuda.devices import find_device

    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    model, x = doubling(), torch.tensor(normal(3, 5), device=find_device().place).T
    with torch.inference_mode():
        results = [model(x)]
    results += [model(Foreign(x)), model(x.clone().requires_grad_())]
    model(x + 1)
    assert all(result.device == x.device and torch.equal(result, x * 2) for result in results)
    for wrong in (x.double(), x.T):
        with pytest.raises(fw.Error, match="'x' must be float32"):
            model(wrong)


def test_each_call_reads_its_own_tensors_and_keeps_earlier_results(torch):
    from fusewright.targets.cuda.devices import find_device

    def network(x, y):
        total = x + y
        return [x * 2, total, total, y]

    model, place = compiled(network, ops.input("x", [5]), ops.input("y", [5])), find_device().place
    rows = torch.tensor(normal(6, 5), device=place)  # Most rows are not aligned.
    feeds = [(x, y) for x in (*rows, rows[1].clone()) for y in (rows[4], normal(5))]
    calls = [(x, y, model(x, y), model(x.cpu().numpy(), normal(5))[0]) for x, y in feeds]
    for x, y, results, array in calls:
        want = network(x, torch.as_tensor(y, device=place))
        assert all(map(torch.equal, results, want)) and len({result.data_ptr() for result in results}) == 4
        assert_close(array, x.cpu().numpy() * 2)


@pytest.mark.parametrize("index", [5, -6, 2**40, -(2**63)])
@pytest.mark.parametrize("op", ["gather", "scatter"])
def test_an_index_out_of_range_is_an_error_and_leaves_the_model_usable(op, index):
    def pick(x, indices):
        return ops.gather(x, indices) + 1 if op == "gather" else ops.scatter(x, indices, np.ones((2, 3), np.float32))

    model, x = compiled(pick, ops.input("x", ["n", 3]), ops.input("indices", [2], np.int64)), normal(5, 3)
    with pytest.raises(fw.Error, match=f"{op}: the index {index} is out of range for an axis of length 5"):
        model(x, np.array([0, index]))
    with pytest.raises(fw.Error, match="length 0"):
        model(x[:0], np.array([0, 0]))
    want = x[[4, 0]] + 1 if op == "gather" else np.where(np.arange(5)[:, None] % 4, x, 1)
    assert_close(model(x, np.array([-1, 0])), want)


def test_sizes_that_disagree_or_are_too_large_are_errors():
    model = compiled(lambda a, b: a @ b, ops.input("a", [None, None]), ops.input("b", [None, None]))
    with pytest.raises(fw.Error, match="inner sizes"):
        model(normal(2, 3), normal(4, 2))
    with pytest.raises(fw.Error, match="past the limit"):
        model(normal(2**20, 0), normal(0, 2**20))


def test_branches_and_computed_sizes_are_host_nodes():
    def network(x):
        (chosen,) = ops.if_else(ops.reduce_sum(x) > 0, lambda: x + 1, lambda: x - 1)
        return ops.gather(chosen, ops.true_positions(x > 0)) * 2

    model = compiled(network, ops.input("x", ["n"]))
    assert sorted(model.host_nodes) == ["a size that depends on data", "branch"]
    assert model(np.float32([3, -1, 2])).tolist() == [8, 6]
    assert model(np.float32([3, -9])).tolist() == [4]
    assert pickle.loads(pickle.dumps(model))(np.float32([3, -9])).tolist() == [4]
    with pytest.raises(fw.Error, match="strict=True.*branch"):
        compiled(network, ops.input("x", ["n"]), strict=True)


def test_an_op_with_a_kernel_for_the_cpu_alone_runs_on_the_host():
    @extend.primitive
    def halved(x):
        return x.type

    @extend.kernel(halved)
    def for_the_cpu(context):
        raise AssertionError("a GPU cannot run this")

    halved.means(lambda x: x / 2)
    model = compiled(lambda x: halved(x + 1) * 3, ops.input("x", [2]))
    assert model.host_nodes == ("halved",) and model(np.float32([1, 3])).tolist() == [3, 6]


def test_an_unknown_precision_is_refused():
    with pytest.raises(fw.Error, match="no precision 'int8'"):
        compiled(lambda x: x, ops.input("x", [1]), precision="int8")


def test_names_stay_out_of_the_source():
    name = 'x"""\nraise SystemExit #'
    x = ops.input(name, [name])
    with fw.ir.originating_from([name]):
        model = fw.compile(fw.Graph([x], {name: ops.softmax(x)}), target="cuda")
    assert model(np.float32([1, 1])).tolist() == [0.5, 0.5]
    assert "SystemExit" not in model.kernels[0].text


@pytest.mark.parametrize(
    ("build", "driver", "message"),
    [
        (None, True, "needs a CUDA build of PyTorch"),
        ("13.0", False, "needs the NVIDIA driver"),
        ("13.0", True, "needs a GPU"),
    ],
)
def test_the_error_says_what_is_missing(build, driver, message, torch, monkeypatch):
    def load():
        if not driver:
            raise OSError("libcuda.so.1")

    from fusewright.targets.cuda import driver as interface

    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(interface, "library", load)
    with pytest.raises(fw.Error, match=message):
        doubling()


def test_the_extra_is_needed_only_to_compile_for_cuda():
    program = """if True:
        import sys
        sys.modules.update(torch=None, triton=None)
        import fusewright as fw
        x = fw.ops.input("x", [1])
        fw.compile(fw.Graph([x], x), target="cuda")
    """
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "needs torch and triton: pip install 'fusewright[cuda]'" in errors
