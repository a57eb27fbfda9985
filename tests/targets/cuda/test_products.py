"""Each way to multiply and to split a sum, against float64, and the kernels that each kind of card gets."""

import numpy as np
import pytest
from cuda_checks import CARDS, check
from support import assert_close, normal

import fusewright as fw
from fusewright import ops
from fusewright.targets.cuda import splitting
from fusewright.targets.cuda.generation import generate_all
from fusewright.targets.cuda.kernels import recurrent
from fusewright.targets.cuda.kernels.context import Gpu
from fusewright.targets.cuda.kernels.tiling import Tiling
from fusewright.targets.cuda.lowering import lower, spelled_out

TILINGS = [
    Tiling("matrix_vector", 8, 8, 32),
    Tiling("multiply_add", 32, 16, 16),
    Tiling("bfloat16x6", 16, 32, 16),
    Tiling("bfloat16x6", 64, 32, 32),
]


@pytest.fixture(params=TILINGS, ids=lambda tiling: f"{tiling.method} {tiling.rows}")
def tiling(request, monkeypatch):
    monkeypatch.setattr(splitting, "choose_tiling", lambda *sizes: request.param)
    return request.param


def products(a, b):
    """With `b` as weights, which are packed, and as an input."""
    x, y = ops.input("a", a.shape), ops.input("b", b.shape)
    return fw.compile(fw.Graph([x, y], [x @ b, x @ y]), target="cuda", optimize=False)(a, b)


def test_float32_is_as_accurate_on_every_unit(tiling):
    a, b = normal(20, 90) * np.float32(10) ** np.arange(-20, 20, 2)[:, None].astype("f"), normal(90, 33, seed=1)
    want, scale = a.astype(float) @ b, np.abs(a.astype(float)) @ np.abs(b)
    for result in products(a, b):
        assert (np.abs(result - want) / scale).max() < 4 * 2.0**-24


def test_selections_and_whole_numbers_are_exact(tiling):
    a, picks = normal(20, 90), np.eye(90, 33, dtype=np.float32)
    a[0, 0] = np.finfo(np.float32).min
    left, right = (np.random.default_rng(0).integers(-431, 431, x.shape).astype("f") for x in (a, picks))
    for results, want in ((products(a, picks), a[:, :33]), (products(left, right), left.astype(int) @ right)):
        assert all(np.array_equal(result, want) for result in results)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(20, 5, 1), (1, 1, 1), (1, 40, 3), (9, 1, 3)])
def test_sides_of_one_element(tiling, rows, depth, columns):
    a, b = normal(rows, depth), normal(depth, columns, seed=1)
    for result in products(a, b):
        assert_close(result, a @ b)


def test_nan_and_infinity_reach_only_their_rows_and_columns(tiling):
    a, b = normal(20, 90), normal(90, 33, seed=1)
    a[1, 2], a[2, 70], a[3, 5:7], a[4, 8], a[5, 9] = np.inf, np.nan, (np.inf, -np.inf), 0, 1
    a.view(np.uint32)[6, 0] = 0x7F800001  # A NaN whose upper half is an infinity.
    b[8, 3], b[9, 4], b[2, 5], b[2, 6], b[89, 7] = np.inf, -np.inf, 0, 1, np.nan
    with np.errstate(invalid="ignore"):
        want = (a[:, :, None].astype(float) * b).sum(1)
    for result in products(a, b):
        np.testing.assert_allclose(result, want, atol=2e-5)


@pytest.mark.parametrize("splits", [3, 17])
def test_splits_of_the_depth_may_be_uneven_or_empty(tiling, splits, monkeypatch):
    monkeypatch.setattr(splitting, "choose_tiling", lambda *sizes: tiling._replace(splits=splits))
    check(lambda x: ops.relu(ops.conv(x, normal(6, 14, 3, 3), normal(6), groups=2, low=1)), (1, 28, 3, 3))


def test_a_deep_product_does_not_drift(monkeypatch):
    monkeypatch.setattr(splitting, "choose_tiling", lambda *sizes: Tiling("multiply_add", 16, 16, 64))
    a, b = np.full((2, 20000), 0.1, np.float32), np.ones((20000, 2), np.float32)
    a[:, 0] = 2**21  # Beside it, a running total would lose every 0.1.
    for result in products(a, b):
        assert np.abs(result - (2**21 + 1999.9)).max() < 64


@pytest.mark.parametrize(("shape", "axes"), [((70001,), (0,)), ((2, 1100, 35), (1,))])
def test_programs_share_the_lines_of_a_reduction_to_few_values(shape, axes):
    x = np.abs(normal(*shape))
    model = check(lambda x: [op(x, axes=axes) for op in (ops.reduce_sum, ops.reduce_min)], x)
    assert [step.kind for step in model.program.steps].count("partial_reduction") == 2


def test_a_recurrent_layer_of_many_rows_multiplies_tiles(monkeypatch):
    monkeypatch.setattr(recurrent, "recurrent_tiling", lambda *sizes: Tiling("bfloat16x6", 16, 16, 32))
    weights = [normal(1, 3 * 70, width) / 6 for width in (3, 70)]
    check(lambda x: ops.recurrent(x, *weights, cell="gru"), (2, 18, 3))


@pytest.mark.parametrize(
    ("precision", "instruction", "error"),
    [("bfloat16x6", ".bf16", 1e-6), ("tf32", ".tf32", 4e-3), ("float16", ".f16", 4e-3), ("bfloat16", ".bf16", 3e-2)],
)
def test_only_a_chosen_precision_reaches_the_tensor_cores(precision, instruction, error, compiler):
    a, b, x = normal(20, 40), normal(40, 30), ops.input("a", (20, 40))
    model = fw.compile(fw.Graph([x], x @ b), target="cuda", precision=precision)
    assert_close(model(a), (a.astype(float) @ b).astype(np.float32), error)
    assembly = compiler.submit(model.kernels[0], Gpu()).result()
    assert any("mma" in line and instruction in line for line in assembly.splitlines())


@pytest.mark.parametrize("name", CARDS)
def test_the_largest_tiles_fit_each_card(name, compiler):
    matrix, heads, steps = ops.input("m", [4096, 512]), ops.input("h", [8, 16, 512, 128]), ops.input("s", [4, 256, 8])
    layers = [ops.recurrent(steps, normal(1, 4 * n, 8), normal(1, 4 * n, n), cell="lstm")[0] for n in (64, 256)]
    graph = fw.Graph(
        [matrix, heads, steps], [matrix @ normal(512, 1024), ops.attention(heads, heads, heads, scale=0.1), *layers]
    )
    gpu = Gpu(**CARDS[name])
    for source in generate_all(lower(spelled_out(graph), gpu), gpu).values():
        assembly = compiler.submit(source, gpu).result()
        assert f".target sm_{gpu.capability}" in assembly and ("griddepcontrol" in assembly) == (name == "H100")
        assert "mma" not in assembly
