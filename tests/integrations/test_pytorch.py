import pytest
import torch
from support import assert_close
from torch import nn

import fusewright as fw
from fusewright import api

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def compiles(monkeypatch):
    """The models that the backend has compiled."""
    torch.manual_seed(0)
    torch.compiler.reset()
    models = []
    monkeypatch.setattr(
        api, "compile", lambda *given, **named: models.append(fw.compile(*given, **named)) or models[-1]
    )
    return models


def network():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    return nn.Sequential(*layers).eval()


def assert_same(got, want):
    assert_close(got.detach().numpy(), want.detach().numpy())


def test_an_exported_program_loads():
    module = network()
    program = torch.export.export(module, (torch.randn(2, 3, 9, 9),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    model, x = fw.compile(fw.load(program), strict=True), torch.randn(5, 3, 9, 9)
    assert_close(model(x.numpy()), module(x).detach().numpy())


@torch.inference_mode()
def test_varying_shapes_share_one_compile(compiles):
    module = network()
    fast = torch.compile(module, backend="fusewright", options={"strict": True, "freeze": True})
    for batch, side in [(2, 9), (3, 12), (4, 7), (7, 20)]:
        x = torch.randn(batch, 3, side, side)
        assert_same(fast(x), module(x))
    assert [len(model.inputs) for model in compiles] == [1, 1]


@torch.no_grad()
def test_a_write_that_pytorch_does_not_count_is_seen(compiles):
    module, x = network(), torch.randn(2, 3, 9, 9)
    fast = torch.compile(module, backend="fusewright")
    for place in range(3):
        module[0].weight.data[0, 0, 0, place].fill_(5)
        assert_same(fast(x), module(x))
    assert len(compiles) == 1


@torch.no_grad()
def test_changes_of_frozen_weights_are_seen(compiles):
    module, x = network(), torch.randn(2, 3, 9, 9)
    fast = torch.compile(module, backend="fusewright", options={"freeze": True})
    for change in [
        lambda: None,
        lambda: module[0].weight.data.mul_(2),
        lambda: module[1].running_mean[3].add_(1),
        lambda: module.load_state_dict(network().state_dict(), assign=True),
        lambda: module[0].weight.data[0, 0, 0, 1].fill_(5),
    ]:
        change()
        assert_same(fast(x), module(x))
    assert len(compiles) == 4


def test_graph_breaks_numbers_and_writes():
    def step(x, total, count, scale):
        total.add_(x.sum(0))
        y = torch.relu(x) * scale + count
        if y.sum() > 0:
            y = y.t() / x.shape[0]
        return y, y.to(torch.bfloat16).float(), x

    fast, totals = torch.compile(step, backend="fusewright"), (torch.zeros(4), torch.zeros(4))
    for rows, count, scale in [(2, 3, 0.5), (3, 4, 1.5), (5, -70, 2.5)]:
        x = torch.randn(rows, 4)
        for got, want in zip(fast(x, totals[0], count, scale), step(x, totals[1], count, scale), strict=True):
            assert_same(got, want)
        assert_same(*totals)


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_fused_transformer_layers_with_every_size_dynamic(norm_first, compiles):
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True, norm_first=norm_first).eval()

    def model(x, padding):
        x = layer(x, src_key_padding_mask=padding)
        return torch.cat([part.flatten() for part in layer.self_attn(x, x, x)])

    fast = torch.compile(model, backend="fusewright", dynamic=True, options={"strict": True})
    for batch, length in [(3, 5), (4, 7)]:
        x, padding = torch.randn(batch, length, 16), torch.arange(length) > torch.arange(batch)[:, None]
        assert_same(fast(x, padding), model(x, padding))
    assert len(compiles) == 1


@torch.no_grad()
def test_what_cannot_be_exported_is_left_to_pytorch():
    module, x = nn.BatchNorm1d(4), torch.randn(5, 4)
    with pytest.warns(UserWarning, match=r"call eval\(\)"):
        y = torch.compile(module, backend="fusewright")(x)
    assert_same(module.running_mean, x.mean(0) / 10)
    assert_same(y, module(x))


def test_there_are_no_gradients():
    module, x = nn.Linear(4, 3), torch.randn(2, 4)
    y = torch.compile(module, backend="fusewright")(x)
    assert_same(y, module(x))
    with pytest.raises(fw.Error, match="inference"):
        y.sum().backward()
