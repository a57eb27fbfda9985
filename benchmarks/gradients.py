"""Times a forward and backward pass beside eager PyTorch, for the gradients of the input and of every weight.

python -m benchmarks.gradients [LAYER ...]
"""

import argparse
import io
import warnings
from functools import partial

import numpy as np
import torch
from torch import nn

import fusewright as fw
from benchmarks.torch_compile import medians


def depthwise_block(stride, side=3):
    depthwise = nn.Conv2d(192, 192, side, stride, side // 2, groups=192)
    return nn.Sequential(nn.Conv2d(32, 192, 1), nn.ReLU6(), depthwise, nn.ReLU6(), nn.Conv2d(192, 32, 1))


LAYERS = {
    "transformer": (lambda: nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu", batch_first=True), (8, 128, 256)),
    "lstm": (lambda: nn.LSTM(128, 256), (50, 16, 128)),
    "gru": (lambda: nn.GRU(128, 256), (50, 16, 128)),
    "depthwise": (lambda: depthwise_block(1), (8, 32, 28, 28)),
    "depthwise_5x5": (lambda: depthwise_block(1, 5), (8, 32, 28, 28)),
    "depthwise_strided": (lambda: depthwise_block(2), (8, 32, 28, 28)),
}


class Loss(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, target):
        y = self.layer(x)
        return ((y[0] if isinstance(y, tuple) else y) * target).sum()


def prepare(name):
    """The gradient graph with its feed, and PyTorch's own step."""
    torch.manual_seed(0)
    make, shape = LAYERS[name]
    module, x = Loss(make()), torch.randn(shape, requires_grad=True)
    y = module.layer(x)
    target = torch.randn((y[0] if isinstance(y, tuple) else y).shape)
    for weight in module.parameters():  # The exporter would merge equal ones.
        weight.data += 0.01 * torch.randn_like(weight)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x, target), file := io.BytesIO(), input_names=["x", "target"], dynamo=False)
    graph = fw.load(file.getvalue())
    weights = {key: array for key, array in fw.weights(graph).items() if array.size >= 32 and array.any()}
    graph = fw.grad(fw.weights_as_inputs(graph, weights), wrt=["x", *weights])
    feed = {"x": x.detach().numpy(), "target": target.numpy(), **weights}
    return graph, feed, lambda: torch.autograd.grad(module(x, target), [x, *module.parameters()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", default=list(LAYERS))
    arguments = parser.parse_args()
    for name in arguments.layers:
        graph, feed, eager = prepare(name)
        model, expected = fw.compile(graph), eager()[0].numpy()
        assert np.linalg.norm(model.run(feed)["x_grad"] - expected) < 1e-3 * np.linalg.norm(expected)
        ours, theirs = medians({"ours": partial(model.run, feed), "eager": eager}).values()
        print(f"{name:18} {ours:7.2f} ms   PyTorch {theirs:7.2f} ms {theirs / ours:5.2f}x")
