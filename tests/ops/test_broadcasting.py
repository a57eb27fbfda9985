"""The three modes of broadcasting: NumPy's, none, and aligned at an axis."""

import pytest
from gradient_checks import evaluate
from support import assert_close, normal, run

import fusewright as fw
from fusewright import ops
from fusewright.ir import symbol


def shape_of(first, second, mode="numpy"):
    return ops.add(ops.input("a", first), ops.input("b", second), broadcast=mode).shape


@pytest.mark.parametrize(
    ("first", "second", "mode", "want"),
    [
        ([0], [1], "numpy", (0,)),
        ([None], [0], "numpy", (0,)),
        (["N"], [1], "numpy", (symbol("N"),)),
        ([None], [5], "numpy", (5,)),
        (["N"], ["N"], "numpy", (symbol("N"),)),
        ([1, None, 6], [3, 1], "numpy", (1, 3, 6)),
        ([2, 4, 1, 5], [2, 1, 3, 5], "numpy", (2, 4, 3, 5)),
        ([2, None], [None, 3], "none", (2, 3)),
        ([2, 3, 4, 5], [3, 4], 1, (2, 3, 4, 5)),
        ([2, 3, 4, 5], [3, 1], 1, (2, 3, 4, 5)),
    ],
)
def test_shapes(first, second, mode, want):
    assert shape_of(first, second, mode) == want


@pytest.mark.parametrize(
    ("first", "second", "mode"),
    [
        ([0], [3], "numpy"),
        ([2, None, 3, 4], [3], "numpy"),
        ([2, 3], [3], "none"),
        ([2, 3], [1, 3], "none"),
        ([2, 3, 4, 5], [4, 5], 3),
        ([2, 1, 4, 5], [3, 4], 1),
        ([2], [2], "sideways"),
    ],
)
def test_shapes_that_never_fit(first, second, mode):
    with pytest.raises(fw.Error):
        shape_of(first, second, mode)


@pytest.mark.parametrize(
    ("declared", "mode", "good", "bad"),
    [
        ([[None], [5]], "numpy", [(1, 5), (5, 5)], [(3, 5), (0, 5)]),
        ([["N"], ["M"]], "numpy", [(4, 4), (1, 4), (4, 1), (0, 1), (1, 0)], [(2, 3), (0, 2)]),
        ([[None], [None]], "numpy", [(1, 3), (3, 1)], [(2, 3)]),
        ([["N"], ["M"]], "none", [(4, 4)], [(1, 4), (4, 1)]),
        ([["N"], ["M"]], 0, [(4, 4), (4, 1)], [(1, 4)]),
    ],
)
def test_unknown_sizes_are_settled_at_run_time(declared, mode, good, bad, target):
    a, b = map(ops.input, "ab", declared)
    model = fw.compile(fw.Graph([a, b], ops.subtract(a, b, broadcast=mode)), target=target)
    for n, m in good:
        assert_close(model(normal(n), normal(m, seed=1)), normal(n) - normal(m, seed=1))
    for n, m in bad:
        with pytest.raises(fw.Error, match="'a'|'b'"):
            model(normal(n), normal(m))


def test_alignment_at_an_axis(target):
    x, y = normal(2, 3, 4, 5), normal(3, 4)
    assert_close(evaluate(lambda a, b: ops.add(a, b, broadcast=1), x, y, target=target), x + y[:, :, None])


def test_mixed_modes_survive_optimising_and_saving(target, tmp_path):
    a, b = ops.input("a", [3, 3]), ops.input("b", [3])
    results = [*(ops.add(a, b, broadcast=mode) for mode in (0, 1, "numpy")), ops.add(a, a, broadcast="none")]
    fw.save(fw.optimize(fw.Graph([a, b], results)), tmp_path / "modes.onnx")
    x, y = normal(3, 3), normal(3)
    outputs = run(tmp_path / "modes.onnx", {"a": x, "b": y}, target)
    for got, want in zip(outputs, [x + y[:, None], x + y, x + y, x + x], strict=True):
        assert_close(got, want)
