import re
from pathlib import Path

import numpy as np
import pytest
from machines import kinds
from scipy import special
from support import assert_close, normal

import fusewright as fw
from fusewright import extend as fx


def test_the_guides_kernel_runs_fused():
    page = (Path(__file__).parents[1] / "docs/extending.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(example, names := {})
    x = fw.ops.input("x", (3, 40))
    assert kinds(fw.Graph([x], fw.ops.relu(names["log_ratios"](x)) + 1)) == ["log_ratios"]


def own_op(function):
    @fx.primitive
    def mapped(x):
        return x.tensor

    @fx.kernel(mapped)
    def generate(context):
        for at in fx.elements(context.machine, context.shape):
            context.write(fx.flatten(at, context.shape), function(context.inputs[0][at]))

    return mapped


FUNCTIONS = {
    **{
        name: (getattr(fx, name), getattr(np, name))
        for name in ["exp", "log", "tanh", "sin", "cos", "sqrt", "absolute", "floor"]
    },
    "erf": (fx.erf, special.erf),
    "sigmoid": (fx.sigmoid, special.expit),
    "limits": (lambda x: fx.minimum(fx.maximum(x, 0.5), 1), lambda x: np.clip(x, 0.5, 1)),
    "compute": (lambda x: fx.compute(fw.ops.elu, -x, alpha=2.0), lambda x: 2 * np.expm1(-x)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_mathematics_in_a_kernel(name):
    """The graphs differ only in the kernel's code, so no cache may confuse them."""
    x, data, (ours, numpys) = fw.ops.input("x", ["count"]), np.abs(normal(37)), FUNCTIONS[name]
    assert_close(fw.compile(fw.Graph([x], own_op(ours)(x)), strict=True)(data), numpys(data))


def test_a_kernel_is_preferred_to_the_meaning():
    op, x = own_op(lambda x: x + 1), fw.ops.input("x", [3])
    op.means(lambda x: x + 2)
    results = [fw.compile(fw.Graph([x], op(x)), target=target)([0, 0, 0])[0] for target in ("cpu", "interpreter")]
    assert results == [1, 2]


def test_a_kernel_as_c():
    x = fw.ops.input("x", [5])
    assert "1234" in fw.emit_c(fw.Graph([x], own_op(lambda x: (x.to(np.int32) + 1234).to(np.float32))(x))).source
