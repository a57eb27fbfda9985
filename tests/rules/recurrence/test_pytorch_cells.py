"""Loops over PyTorch's cells, as its two exporters write them."""

from collections import Counter

import onnx
import pytest
from support import assert_close, normal, run, run_onnxruntime

import fusewright as fw

torch = pytest.importorskip("torch")


class Loops(torch.nn.Module):
    """An LSTM, a GRU in each direction, and an RNN, one on top of the other."""

    def __init__(self):
        super().__init__()
        self.lstm, self.rnn = torch.nn.LSTMCell(4, 4), torch.nn.RNNCell(10, 3, nonlinearity="relu")
        self.ahead, self.back = torch.nn.GRUCell(4, 5), torch.nn.GRUCell(4, 5)

    def forward(self, x):
        def scan(cell, steps, state=None):
            return [state := cell(step, state) for step in steps]

        steps = [hidden for hidden, _ in scan(self.lstm, [x[:, now] for now in range(3)])]
        pairs = zip(scan(self.ahead, steps), scan(self.back, steps[::-1])[::-1], strict=True)
        return torch.stack(scan(self.rnn, [torch.cat(pair, 1) for pair in pairs]), 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("symbolic", [False, True])
def test_loops_become_layers(dynamo, symbolic, tmp_path):
    if dynamo:
        pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    module, source, saved = Loops().eval(), tmp_path / "source.onnx", tmp_path / "saved.onnx"
    sizes = {"dynamic_shapes": [{0: "batch"}]} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(
        module, (torch.zeros(2, 3, 4),), source, input_names=["x"], dynamo=dynamo, **sizes if symbolic else {}
    )
    graph = fw.optimize(fw.load(source))
    fw.save(graph, saved)
    counts = Counter(node.op_type for node in onnx.load(saved).graph.node)
    assert counts - Counter({name: counts[name] for name in ("Transpose", "Reshape", "Squeeze")}) == {
        "LSTM": 1,
        "GRU": 1,
        "RNN": 1,
    }
    x = normal(5 if symbolic else 2, 3, 4)
    want = module(torch.from_numpy(x)).detach().numpy()
    assert_close(run(graph, {"x": x}, "interpreter")[0], want)
    assert_close(run_onnxruntime(saved, {"x": x})[0], want)
