"""Whole models exported from PyTorch, against its autograd."""

import io
import warnings

import onnx
import pytest
import torch
from support import assert_close, normal, run_onnxruntime
from torch import nn

import fusewright as fw


def lenet():
    convolutions = [nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.Tanh(), nn.AvgPool2d(2)]
    return nn.Sequential(
        *convolutions, nn.Flatten(), nn.Linear(256, 40), nn.ReLU(), nn.Linear(40, 10), nn.LogSoftmax(1)
    )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project, self.merge = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.feed = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, x):
        query, key, value = self.project(self.norm(x)).reshape(x.shape[0], -1, 3, 4, 4).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.LSTM(5, 6, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, x):
        sequence, (_, memory) = self.layers(x)
        return sequence * memory.sum()


MODELS = {"lenet": (lenet, (3, 1, 28, 28)), "transformer": (Block, (3, 7, 16)), "lstm": (Recurrent, (3, 4, 5))}


@pytest.fixture(scope="module", params=MODELS)
def case(request):
    """The gradient graph of a model with a symbolic batch, a feed for it, and PyTorch's results."""
    build, shape = MODELS[request.param]
    torch.manual_seed(0)
    module, x, file = build(), torch.tensor(normal(*shape), requires_grad=True), io.BytesIO()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for parameter in module.parameters():
            parameter += torch.randn_like(parameter) * 0.05  # The exporter merges equal weights.
        names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(module, (x,), file, dynamo=False, do_constant_folding=False, **names)
    y = module(x)
    seed = normal(*y.shape)
    y.backward(torch.tensor(seed))
    leaves = {"x": x, **dict(module.named_parameters())}
    graph = fw.grad(fw.load(onnx.load_from_string(file.getvalue())), of="y", wrt=leaves, seed="seed")
    want = {"y": y.detach().numpy(), **{f"{name}_grad": leaf.grad.numpy() for name, leaf in leaves.items()}}
    return graph, {"x": x.detach().numpy(), "seed": seed}, want


def test_gradients_agree_with_autograd(case, target):
    graph, feed, want = case
    got = fw.compile(graph, target=target).run(feed)
    assert list(got) == list(want)
    for name in want:
        assert_close(got[name], want[name], 5e-5)


def test_a_saved_gradient_runs_in_onnxruntime(case, tmp_path):
    graph, feed, want = case
    fw.save(fw.optimize(graph), tmp_path / "gradient.onnx")
    for got, expected in zip(run_onnxruntime(tmp_path / "gradient.onnx", feed), want.values(), strict=True):
        assert_close(got, expected, 5e-5)
