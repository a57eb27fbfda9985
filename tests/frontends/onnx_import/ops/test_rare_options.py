"""Options that few files use. They add no kernels, so the interpreter alone runs them."""

import numpy as np
import pytest
import torch
from single_node import assert_like_onnxruntime, fixed, integers, results_of, single_node
from support import assert_close, normal, run_onnxruntime

import fusewright as fw
from fusewright import ops

X = normal(2, 3, 8)
GROUPED = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}


def result(op_type, *inputs, **options):
    return results_of("interpreter", f"com.microsoft:{op_type}", *inputs, **options)[0]


def gelu(x, approximate="none"):
    return torch.nn.functional.gelu(torch.tensor(x), approximate=approximate).numpy()


def test_fusions_that_onnxruntime_has_only_on_gpus():
    bias, weights = normal(8), normal(8, 8)
    assert_close(result("BiasAdd", X, bias, X), 2 * X + bias)
    assert_close(result("GemmFastGelu", X, weights, bias), gelu(X @ weights + bias, "tanh"))
    assert_close(result("BiasSplitGelu", X, bias), (X + bias)[..., :4] * gelu((X + bias)[..., 4:]))


@pytest.mark.parametrize("opset", [11, 13])
def test_quantised_softmax(opset):
    x = integers(0, 256, 2, 3, 4, dtype=np.uint8)
    model, feed = single_node(
        "com.microsoft:QLinearSoftmax", x, fixed(0.02, "f"), None, fixed(1 / 256, "f"), fixed(0, "B"), axis=1
    )
    model.graph.node[0].attribute.add(name="opset", i=opset, type="INT")
    assert_close(fw.compile(model, target="interpreter")(x), run_onnxruntime(model, feed)[0])


def test_packed_weights_with_group_indices():
    inputs = (
        normal(2, 32),
        fixed(integers(0, 256, 5, 2, 8, dtype=np.uint8)),
        fixed(normal(10)),
        None,
        np.int32([0, 1] * 16),
    )
    assert_like_onnxruntime("interpreter", "com.microsoft:MatMulNBits", *inputs, K=32, N=5, block_size=16)


@pytest.mark.parametrize("bits", range(1, 9))
def test_codes_of_every_width(bits):
    data, words = integers(0, 256, 2, 7, dtype=np.uint8), ops.input("words", [2, 7], np.uint8)
    stream = np.unpackbits(data, axis=1, bitorder="little")[:, : 5 * bits].reshape(2, 5, bits)
    model = fw.compile(fw.Graph([words], ops.unpack_bits(words, bits, 5)), target="interpreter")
    assert_close(model(data), np.packbits(stream, axis=2, bitorder="little")[..., 0])


def test_grouped_attention_with_a_bias_and_sinks():
    past = [normal(2, 2, 9, 16, seed=seed) for seed in range(2)]
    lengths = np.int32([4, 4]), np.int32(5)
    inputs = normal(2, 1, 128), None, None, *past, *lengths, None, None, None, normal(2, 4, 1, 5), normal(4)
    assert_like_onnxruntime("interpreter", "com.microsoft:GroupQueryAttention", *inputs, **GROUPED)


def test_grouped_attention_on_a_padded_prompt():
    inputs = normal(2, 4, 128), None, None, None, None, np.int32([3, 1]), np.int32(4)
    want = run_onnxruntime(*single_node("com.microsoft:GroupQueryAttention", *inputs, **GROUPED))[0]
    got = result("GroupQueryAttention", *inputs, **GROUPED)
    assert_close(got[0], want[0])
    assert_close(got[1, :2], want[1, :2])


def test_an_unsupported_option_is_refused_by_name():
    with pytest.raises(fw.Error, match="past_present_share_buffer"):
        result("Attention", X, normal(8, 24), num_heads=2, past_present_share_buffer=1)
