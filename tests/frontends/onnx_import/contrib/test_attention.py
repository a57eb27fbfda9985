"""The corners of the attention ops, in which ONNX Runtime's kernels are the specification."""

import numpy as np
import onnx
import pytest
from single_node import assert_like_onnxruntime, fixed, integers, single_node
from support import assert_close, normal, run, run_onnxruntime

ANGLES = normal(64, 8)
TABLES = fixed(np.cos(ANGLES)), fixed(np.sin(ANGLES))
NO_TABLES = None, None


def grouped(target, ends, *rest, queries, new=None, past=0, outputs=3, **options):
    batch, new = len(ends), queries if new is None else new
    fresh, cached = (
        [normal(*shape, seed=seed) for seed in (1, 2)] for shape in ((batch, new, 32), (batch, 2, past, 16))
    )
    inputs = normal(batch, queries, 64), *fresh, *cached, np.int32(ends) - 1, np.int32(max(ends)), *rest
    options |= {"num_heads": 4, "kv_num_heads": 2, "outputs": outputs}
    assert_like_onnxruntime(target, "com.microsoft:GroupQueryAttention", *inputs, **options)


@pytest.mark.parametrize(("ends", "queries", "past"), [([4, 4], 4, 0), ([1, 1], 1, 0), ([6, 3], 1, 5), ([5], 3, 2)])
def test_position_ids_of_a_first_prompt_and_of_later_steps(target, ends, queries, past):
    grouped(target, ends, *TABLES, integers(0, 50, len(ends), queries), queries=queries, past=past, do_rotary=1)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("options", [{"softcap": 2.0}, {"local_window_size": 2}, {"causal": 0}])
def test_scores_of_a_padded_prompt(target, stage, options):
    grouped(target, [4, 2], *NO_TABLES, None, normal(2, 1, 4, 4), queries=4, outputs=4, qk_output=stage, **options)


@pytest.mark.parametrize("symbolic", [(), (1,)])
@pytest.mark.parametrize(("ends", "queries"), [([4, 3], 4), ([5, 2], 1), ([5], 2)])
def test_a_layer_that_shares_the_cache_of_another(target, ends, queries, symbolic):
    if not symbolic:
        return grouped(target, ends, *TABLES, queries=queries, new=0, past=5, do_rotary=1)
    inputs = normal(len(ends), queries, 32), *[normal(len(ends), 0, 32)] * 2, *[normal(len(ends), 2, 5, 16)] * 2
    inputs += np.int32(ends) - 1, np.int32(max(ends))
    options = {"num_heads": 2, "kv_num_heads": 2, "outputs": 3, "symbolic": symbolic}
    assert_like_onnxruntime(target, "com.microsoft:GroupQueryAttention", *inputs, **options)


@pytest.mark.parametrize("options", [{"softcap": -1.0}, {"local_window_size": 0}, {"scale": 0.0}])
def test_values_that_switch_an_option_off(options):
    grouped("interpreter", [4], queries=1, past=3, **options)


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("symbolic", [(), (1,)])
def test_the_last_causal_query_sees_every_key(target, queries, symbolic):
    inputs = normal(2, queries, 16), normal(2, 5, 16), normal(2, 5, 16, seed=1)
    options = {"num_heads": 2, "unidirectional": 1, "symbolic": symbolic}
    assert_like_onnxruntime(target, "com.microsoft:MultiHeadAttention", *inputs, **options)


def test_a_cache_that_is_a_buffer(target):
    fresh, buffers = (
        [normal(2, 1, 16, seed=seed) for seed in range(3)],
        [normal(2, 2, 4, 8, seed=seed) for seed in (1, 2)],
    )
    inputs = *fresh, None, None, None, *buffers, np.int32([3])
    assert_like_onnxruntime(target, "com.microsoft:MultiHeadAttention", *inputs, num_heads=2, outputs=3)


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_scores_of_multi_head_attention(unidirectional):
    inputs = *(normal(1, 3, 16, seed=seed) for seed in range(3)), None, np.int32([[1, 0, 1]]), normal(1, 2, 3, 3)
    model, feed = single_node(
        "com.microsoft:MultiHeadAttention", *inputs, num_heads=2, outputs=4, unidirectional=unidirectional
    )
    model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    got, want = run(model, feed, "interpreter"), run_onnxruntime(model, feed)
    assert_close(got[0], want[0])
    np.testing.assert_allclose(got[3], want[3], rtol=1e-5, atol=1e-5)
