"""Scatters whose indices repeat along some axes, as PyTorch's exporter writes them."""

import numpy as np
import pytest
from onnx_text import assert_like_onnxruntime, parse
from support import normal

import fusewright as fw
from fusewright.lower import lower
from fusewright.machine import host


def scatter_model(source, expanded, axis, reduction):
    return parse(
        f"""(float[3, 7, 20] x, int64{list(source)} index, float{list(expanded)} updates) => (y) {{
            indices = Expand(index, shape)
            y = ScatterElements<axis = {axis}, reduction = "{reduction}">(x, indices, updates)
        }}""",
        shape=np.array(expanded),
    )


@pytest.mark.parametrize("reduction", ["add", "max", "none"])
@pytest.mark.parametrize(
    ("source", "expanded", "axis", "row"),
    [
        ((9, 1, 1), (9, 7, 20), 0, (7, 20)),
        ((9, 1), (2, 9, 20), 1, (20,)),
        ((3, 9, 1), (3, 9, 20), -2, (20,)),
        ((9, 1), (3, 9, 11), 1, ()),
        ((9, 7, 1), (9, 7, 20), 0, ()),
    ],
)
def test_repeated_indices_scatter_whole_rows(source, expanded, axis, row, reduction, target):
    model, index = scatter_model(source, expanded, axis, reduction), np.random.default_rng(0).integers(-3, 3, source)
    assert_like_onnxruntime(model, {"x": normal(3, 7, 20), "index": index, "updates": normal(*expanded)}, target=target)
    (scatter,) = (node for node in lower(fw.load(model), host()).graph.nodes if node.op is fw.ops.scatter)
    assert scatter.output.shape[1:] == row
