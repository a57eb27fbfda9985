import gc
import weakref

import pytest
import torch
from torch import nn
from torch_checks import assert_like_eager, assert_same

from fusewright.torch_backend.weights import Checksum


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def network():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    return nn.Sequential(*layers).eval()


@torch.inference_mode()
@pytest.mark.parametrize(("dynamic", "count"), [(None, 2), (True, 1)])
def test_varying_shapes_share_one_compile(dynamic, count, compiles):
    shapes = [(2, 3, 9, 9), (4, 3, 12, 12), (5, 3, 7, 7), (7, 3, 20, 20)]
    assert_like_eager(network(), *(lambda shape=shape: [torch.randn(shape)] for shape in shapes), dynamic=dynamic)
    assert [len(model.inputs) for model in compiles] == [1] * count


@pytest.mark.parametrize(("freeze", "inputs"), [(None, [1, 1, 2]), (False, [3])])
def test_writes_that_pytorch_does_not_count_are_seen(freeze, inputs, compiles):
    module, x = nn.Linear(100, 90), torch.randn(2, 100)
    fast = torch.compile(module, backend="fusewright", options={"freeze": freeze})
    for row in (0, 17, 89, 50, 3):
        module.weight.data[row, 7] = 5
        assert_same(fast(x), module(x))
    assert [len(model.inputs) for model in compiles] == inputs


def test_the_checksum_sees_small_changes():
    weight = torch.randn(9, 1000)
    read, words = Checksum(weight, None), weight.view(torch.int32)
    states = [read(weight)]
    for change in [
        lambda: words[3, 5].add_(1),
        lambda: words[8, 999].add_(1),
        lambda: weight[2, :2].neg_(),
        lambda: weight[4, :2].copy_(weight[4, :2].flip(0)),
        lambda: weight.copy_(weight.flatten().roll(1024).view_as(weight)),
    ]:
        change()
        states.append(read(weight))
    assert len(set(states)) == len(states) and read(weight) == states[-1]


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


def test_instances_keep_their_own_models_while_they_live(compiles):
    modules, x = [nn.Linear(4, 3) for _ in range(4)], torch.randn(2, 4)
    fast = torch.compile(lambda module, x: module(x), backend="fusewright")
    for number in (0, 1, 2, 3, 0, 1, 2, 3):
        assert_same(fast(modules[number], x), modules[number](x))
    assert [len(model.inputs) for model in compiles] == [1] * 4
    last = weakref.ref(compiles.pop())
    del modules[3]
    gc.collect()
    assert last() is None


def test_a_second_trace_finds_the_cache(monkeypatch):
    module, x = network(), torch.randn(2, 3, 9, 9)
    for _ in range(2):
        assert_same(torch.compile(module, backend="fusewright", dynamic=True)(x), module(x))
        torch.compiler.reset()
        monkeypatch.setattr("fusewright.targets.cpu.building.build", None)


def test_an_embedding_table_is_read_in_place(compiles):
    module, tokens = nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 3)), torch.tensor([3, 7])
    fast = torch.compile(module, backend="fusewright")
    for _ in range(2):
        module[0].weight.data[7] += 1
        assert_same(fast(tokens), module(tokens))
    assert [len(model.inputs) for model in compiles] == [2]


@pytest.mark.parametrize("norm_first", [False, True])
def test_fused_transformer_layers_with_every_size_dynamic(norm_first, compiles):
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True, norm_first=norm_first).eval()

    def model(x, padding):
        x = layer(x, src_key_padding_mask=padding)
        return torch.cat([part.flatten() for part in layer.self_attn(x, x, x)])

    def arguments(batch, length):
        return lambda: [torch.randn(batch, length, 16), torch.arange(length) > torch.arange(batch)[:, None]]

    assert_like_eager(model, arguments(3, 5), arguments(4, 7), dynamic=True)
    assert len(compiles) == 1
