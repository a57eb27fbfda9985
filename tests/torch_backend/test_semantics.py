"""What eager PyTorch promises besides the numbers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_checks import assert_like_eager, assert_same

import fusewright as fw


def matrix():
    return [torch.randn(4, 6)]


def views_of_an_input(x):
    return (
        x,
        x.t(),
        x[1:, ::2],
        x.unsqueeze(0).expand(2, -1, -1),
        x.unbind()[2],
        x.sin(),
        functional.dropout(x, training=False),
    )


def views_of_one_result(x):
    y = x * 2
    return y, y[:, :2], y.t(), y.flatten()[3], y.diagonal(), y[1].cos(), y.view(torch.int32)


def equal_results_and_copies(x):
    return x + 1, x + 1, x.clone(), x * 1, x.t().contiguous(), x.t() + 1, torch.zeros(3), torch.zeros(3)


def view_written_after_a_break(x):
    y = x * 2
    corner = y[:, :2]
    if (x * x).sum() > 0:
        corner += 100
    return y


def writes_through_views(x):
    y = x + 1
    y[1].mul_(3)
    y.t()[::2] = 7
    y.view(-1)[5:9].add_(1)
    return y, y.as_strided((2, 2), (1, 3), 5) * 2


def draws(x):
    torch.rand(2)
    noisy = functional.dropout(x.sin() + torch.randn_like(x), 0.3)
    return noisy * torch.rand(6), torch.randint(9, (3,)), torch.bernoulli(x.sigmoid()), torch.multinomial(x.exp(), 2)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        views_of_an_input,
        views_of_one_result,
        equal_results_and_copies,
        view_written_after_a_break,
        writes_through_views,
        draws,
    ],
)
def test_aliases_strides_and_seeds(function, requires_grad, compiles):
    assert_like_eager(function, lambda: [torch.randn(4, 6, requires_grad=requires_grad)])
    assert compiles


def test_inputs_that_share_memory():
    def overlapping():
        return [whole := torch.randn(6), whole[:2]]

    assert_like_eager(lambda whole, part: (whole.add_(1), part * 2), overlapping, lambda: [*torch.randn(2, 6).clone()])
    assert_like_eager(lambda first, second: first.mul_(2) + second, lambda: matrix() * 2)


def test_writes_to_inputs_with_gaps():
    def write(x):
        x[0].add_(1)
        return x.mul_(2)[1:], x.as_strided((2,), (8,)) + 1

    assert_like_eager(write, lambda: [torch.randn(4, 6)[1:, ::2]])


def test_an_input_can_be_resized_afterwards():
    x = torch.ones(3)
    torch.compile(torch.sin, backend="fusewright")(x)
    assert x.resize_(100).shape == (100,)


@torch.no_grad()
def test_channels_last():
    layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2))
    assert_like_eager(
        lambda x: (layers(x), x * 2, x.roll(1, 2), x.contiguous(), functional.adaptive_avg_pool2d(x, 1) + 1),
        lambda: [torch.randn(2, 3, 8, 8).to(memory_format=torch.channels_last)],
    )


def test_gradient_flags():
    dense = nn.Linear(6, 2)

    def function(x):
        with torch.no_grad():
            quiet = dense(x)
        y = dense(x)
        return y, y.detach(), quiet, x + 1, y.argmax(1)

    assert_like_eager(function, matrix)


def test_there_are_no_gradients():
    y = torch.compile(nn.Linear(4, 3), backend="fusewright")(torch.randn(2, 4))
    with pytest.raises(fw.Error, match="inference"):
        y.sum().backward()


@torch.no_grad()
def test_autocast():
    dense = nn.Linear(6, 5)

    def inside(x):
        with torch.autocast("cpu"):
            y = dense(x) * 0.1
        return y, dense(x)

    assert_like_eager(inside, matrix, tolerance=2**-7)
    with torch.autocast("cpu"):
        assert_like_eager(lambda x: dense(x).softmax(1), matrix, tolerance=2**-7)


@torch.no_grad()
def test_buffers_that_each_call_writes(compiles):
    module = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))
    twin = copy.deepcopy(module)
    fast = torch.compile(module, backend="fusewright", options={"strict": True})
    for _ in range(3):
        x = torch.randn(5, 6)
        assert_same(fast(x), twin(x))
        torch.testing.assert_close(module.state_dict(), twin.state_dict())
    assert len(compiles) == 1


def test_numbers_and_graph_breaks():
    def step(x, total, count, scale):
        total.add_(x.sum(0))
        y = torch.relu(x) * scale + count
        if y.sum() > 0:
            y = y.t() / x.shape[0]
        return y, y.to(torch.bfloat16).float(), x

    calls = [(2, 3, 0.5), (3, 4, 1.5), (5, -70, 2.5), (4, 2**60, 3.5)]
    assert_like_eager(step, *(lambda call=call: [torch.randn(call[0], 4), torch.ones(4), *call[1:]] for call in calls))


def test_an_index_out_of_range_raises_pytorchs_error():
    fast, table = torch.compile(functional.embedding, backend="fusewright"), torch.randn(5, 2)
    assert_same(fast(torch.tensor([4]), table), table[4:])
    for index in (5, -1):
        with pytest.raises(IndexError):
            fast(torch.tensor([index]), table)


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder])
def test_an_integer_division_by_zero_raises_pytorchs_error(divide):
    fast, x = torch.compile(divide, backend="fusewright"), torch.tensor([7, -7])
    assert_same(fast(x, torch.tensor([2, 3])), divide(x, torch.tensor([2, 3])))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(x, torch.tensor([2, 0]))


@pytest.mark.filterwarnings("ignore:PyTorch will run")
def test_control_flow_and_sizes_that_depend_on_data():
    def function(x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,))
        return y[y > 0] * 3 + (y > 0).sum().item(), y.exp()

    fast = torch.compile(function, backend="fusewright", fullgraph=True)
    for x in (torch.rand(5), -torch.rand(5) * 2):
        torch.testing.assert_close(fast(x), function(x))


def test_ops_without_a_converter_are_left_to_pytorch(compiles):
    def function(x):
        return torch.fft.rfft(x.sin().cummax(1).values).abs() + 1

    with pytest.warns(UserWarning, match="aten.cummax"):
        assert_like_eager(function, matrix, strict=False)
    assert len(compiles) == 2
    with pytest.raises(fw.Error, match="aten.cummax"):
        assert_like_eager(function, matrix)


def test_a_mistake_in_the_options_is_an_error():
    with pytest.raises(fw.Error, match="threads"):
        assert_like_eager(torch.sin, matrix, threads=0, strict=False)
