"""A compiled model holds its weights once, and nothing of its source."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import onnx
import pytest
from onnx_text import parse
from support import assert_close, normal

import fusewright as fw
from fusewright import ops


@pytest.mark.parametrize("hosted", [False, True])
def test_a_model_lets_go_of_the_weights_that_it_has_packed(hosted):
    def compiled(weights):
        x = ops.input("x", ["n", 300])
        y = ops.relu(x @ weights)
        if hosted:
            (y,) = ops.opaque(y, kind="copy", types=[y.type], run=lambda array: [array])
        count = ops.as_size(ops.reduce_sum(ops.cast(y > 0, dtype=np.int64)))
        return fw.compile(fw.Graph([x], [y, ops.iota(size=count)]), cache=False)

    model, source = compiled(weights := normal(300, 70).copy()), weakref.ref(weights)
    expected = np.maximum(normal(2, 300) @ weights, 0)
    del weights
    gc.collect()
    y, numbers = model(normal(2, 300))
    assert source() is None and len(numbers) == (expected > 0).sum()
    assert_close(y, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_weights_are_never_all_held_twice(tmp_path):
    layers = "\n".join(f"x{number + 1} = MatMul(x{number}, w{number})" for number in range(24))
    weights = {f"w{number}": np.full((1500, 1500), number / 1001, np.float32) for number in range(24)}
    path, size = tmp_path / "model.onnx", sum(array.nbytes for array in weights.values())
    onnx.save(parse(f"(float[1, 1500] x0) => (x24) {{ {layers} }}", **weights), path, save_as_external_data=True)
    script = (
        "import re, sys, fusewright as fw, fusewright.targets.cpu.building, fusewright.frontends.onnx_import.model\n"
        "peak = lambda: int(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1]) << 10\n"
        "before = peak()\n"
        "fw.compile(sys.argv[1])([[1.0] * 1500])\n"
        "print(peak() - before)"
    )
    first, later = (int(subprocess.check_output([sys.executable, "-c", script, path])) for _ in range(2))
    assert first < 1.6 * size and later < 1.3 * size
