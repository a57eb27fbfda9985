"""The contrib ops that ONNX Runtime's optimiser and quantisers write."""

import numpy as np
import pytest
from single_node import assert_like_onnxruntime, fixed, integers, results_of, single_node
from support import assert_close, normal, run_onnxruntime


def check(target, op_type, *inputs, **options):
    assert_like_onnxruntime(target, f"com.microsoft:{op_type}", *inputs, **options)


def codes(*shape, seed=0):
    return integers(0, 256, *shape, dtype=np.uint8, seed=seed)


def grid(scale, zero_point):
    return fixed(scale, np.float32), fixed(zero_point, np.uint8)


@pytest.mark.parametrize("channels_last", [0, 1])
def test_quantised_convolution(target, channels_last):
    inputs = codes(2, 4, 4, 4), *grid(0.02, 100), fixed(codes(6, 4, 3, 3)), *grid(0.01, 128), *grid(0.13, 90)
    bias = fixed(integers(-999, 999, 6, dtype=np.int32))
    check(target, "QLinearConv", *inputs, bias, pads=[1, 0, 1, 0], channels_last=channels_last)


def test_pool_with_channels_last(target):
    check(target, "NhwcMaxPool", codes(2, 7, 6, 3), kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 0, 1], ceil_mode=1)


@pytest.mark.parametrize("segments", [False, True])
def test_quantised_embeddings(segments):
    tokens, mask = integers(0, 9, 2, 3, dtype=np.int32), np.int32([[1, 1, 1], [1, 1, 0]])
    tables = [fixed(codes(*shape, seed=seed)) for seed, shape in enumerate([(9, 8), (5, 8), (2, 8), (8,), (8,)])]
    scales, zero_points = map(list, zip(*(grid(0.01 * step, 100 + step) for step in range(1, 6)), strict=True))
    if not segments:
        tables[2] = scales[2] = zero_points[2] = None
    inputs = tokens, mask if segments else None, *tables, mask, *scales, *zero_points
    check("interpreter", "QEmbedLayerNormalization", *inputs, outputs=2)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_bitsandbytes_weights(quant_type):
    weights = fixed(codes(74)), fixed(normal(10))
    options = {"K": 21, "N": 7, "block_size": 16, "quant_type": quant_type}
    check("interpreter", "MatMulBnb4", normal(2, 3, 21), *weights, **options)
    # Without transB, ONNX Runtime's kernel for processors fills only part of its result.
    (transposed,) = run_onnxruntime(
        *single_node("com.microsoft:MatMulBnb4", np.eye(21, dtype=np.float32), *weights, **options)
    )
    (got,) = results_of("interpreter", "com.microsoft:MatMulBnb4", normal(3, 7), *weights, transB=0, **options)
    assert_close(got, normal(3, 7) @ transposed.T)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances(metric):
    check("interpreter", "CDist", normal(5, 3), normal(4, 3), metric=metric)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.4},
        {"activation": "Selu", "activation_alpha": 1.5, "activation_gamma": 2.0},
        {"activation": "ScaledTanh", "activation_alpha": 1.5, "activation_beta": 2.0},
    ],
)
def test_parameters_of_a_fused_activation(options):
    check("interpreter", "FusedGemm", normal(5, 3), normal(3, 4), **options)


def test_image_ops_that_only_gpus_run():
    """The oracle is the standard op, between transposes."""
    x, skip, weights = normal(2, 4, 5, 6), normal(2, 6), normal(3, 2, 2, 6)
    scale, shift, bias = (normal(6, seed=seed) for seed in range(3))
    total = x + skip[:, None, None] + bias
    standard = single_node("GroupNormalization", total.transpose(0, 3, 1, 2), scale, shift, num_groups=3, opset=21)
    want = run_onnxruntime(*standard)[0].transpose(0, 2, 3, 1)
    got = results_of(
        "interpreter", "com.microsoft:SkipGroupNorm", x, scale, shift, skip, bias, groups=3, activation=1, outputs=2
    )
    assert_close(got[0], want / (1 + np.exp(-want)))
    assert_close(got[1], total)
    assert_close(
        results_of("interpreter", "com.microsoft:GroupNorm", total, scale, shift, groups=3, activation=0)[0], want
    )
    (want,) = run_onnxruntime(*single_node("Conv", x.transpose(0, 3, 1, 2), weights.transpose(0, 3, 1, 2)))
    assert_close(results_of("interpreter", "com.microsoft:NhwcConv", x, weights)[0], want.transpose(0, 2, 3, 1))


SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.7, "activation_beta": 1.0}


@pytest.mark.parametrize(
    "options",
    [
        {"activation_type": "relu"},
        {"activation_type": "gelu", "normalize_routing_weights": 1},
        {"activation_type": "silu"},
        {**SWIGLU, "swiglu_limit": 0.8},
    ],
)
def test_mixture_of_experts(target, options):
    inner = 32 if "swiglu_fusion" in options else 16
    weights = (fixed(normal(*shape) / 3) for shape in ((4, inner, 8), (4, inner), (4, 8, 16), (4, 8)))
    check(target, "MoE", normal(2, 3, 8), normal(6, 4), *weights, k=2, symbolic=(0,), **options)


@pytest.mark.parametrize(
    ("bits", "blocks", "zeros", "options"),
    [
        (4, (), False, {}),
        (8, (), False, {"normalize_routing_weights": 1}),
        (4, (2,), True, {"block_size": 16}),
        (4, (), True, {"router": True}),
        (4, (), False, {"router": True, "normalize_routing_weights": 1}),
    ],
)
def test_mixture_of_quantised_experts(target, bits, blocks, zeros, options):
    inputs, zero_points, options = [], [], dict(options)
    for outputs in (64, 32):
        scales = np.abs(normal(4, outputs, *blocks)) / 2**bits
        inputs += map(fixed, (codes(4, outputs, 4 * bits), scales, normal(4, outputs)))
        zero_points.append(fixed(codes(*scales.shape[:-1], scales.shape[-1] // 2)) if zeros else None)
    shares = np.abs(normal(5, 4, seed=1)) if options.pop("router", False) else None
    inputs += [None, None, None, *zero_points, None, shares]
    check(target, "QMoE", normal(5, 32), normal(5, 4), *inputs, k=2, expert_weight_bits=bits, **SWIGLU, **options)


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
def test_linear_attention(target, rule):
    inputs = normal(2, 3, 16), normal(2, 3, 8) / 3, normal(2, 3, 12), normal(2, 2, 4, 6)
    gates = -np.abs(normal(2, 3, 2)) if "gated" in rule else None, np.abs(normal(2, 3, 2)) if "delta" in rule else None
    options = {"q_num_heads": 4, "kv_num_heads": 2, "update_rule": rule, "outputs": 2}
    check(target, "LinearAttention", *inputs, *gates, symbolic=(0,), **options)


def test_causal_convolution_with_state(target):
    inputs = normal(2, 6, 5), fixed(normal(6, 1, 3)), fixed(normal(6)), normal(2, 6, 4)
    check(target, "CausalConvWithState", *inputs, activation="silu", dilation=2, ndim=1, outputs=2, symbolic=(0,))


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_gated_norm(activation):
    check("interpreter", "GatedRMSNorm", normal(2, 3, 8), normal(4), normal(2, 3, 8, seed=1), activation=activation)
