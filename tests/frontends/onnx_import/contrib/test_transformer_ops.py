import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from single_node import assert_like_onnxruntime, fixed, integers
from support import assert_close, normal, run_onnxruntime

import fusewright as fw

X, OTHER, THIRD = (normal(2, 3, 32, seed=seed) for seed in range(3))
SCALE, SHIFT, BIAS = (fixed(normal(32, seed=seed)) for seed in range(3))
ANGLES = normal(16, 8)
TABLES = fixed(np.cos(ANGLES)), fixed(np.sin(ANGLES))
PROJECTION = fixed(normal(32, 96) / 6), fixed(normal(96))
PADDING = np.int32([[1, 1, 1], [1, 1, 0]])
WITH_SUM = ["output", "", "", "sum"]


def check(target, op_type, *inputs, **options):
    assert_like_onnxruntime(target, f"com.microsoft:{op_type}", *inputs, **options)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options"),
    [
        ("Gelu", (X,), {}),
        ("BiasGelu", (X, BIAS), {}),
        ("FastGelu", (X, BIAS), {}),
        ("QuickGelu", (X,), {}),
        ("SkipLayerNormalization", (X, OTHER, SCALE, SHIFT, BIAS), {"outputs": WITH_SUM}),
        ("SkipSimplifiedLayerNormalization", (X, OTHER[0], SCALE), {"outputs": WITH_SUM}),
        ("FusedMatMul", (X, OTHER), {"transB": 1, "alpha": 0.5}),
        ("FusedMatMul", (normal(3, 2, 4), normal(2, 3, 5)), {"transA": 1, "transBatchA": 1}),
        ("FusedGemm", (X[0], *PROJECTION), {"activation": "LeakyRelu", "activation_alpha": 0.2}),
        ("FusedConv", (X, normal(4, 3, 3)), {"activation": "Clip", "activation_params": [0.0, 2.0], "pads": [1, 1]}),
        ("RotaryEmbedding", (X, [2], *TABLES), {}),
        ("RotaryEmbedding", (X, integers(0, 16, 2, 3), *TABLES), {"interleaved": 1}),
        ("RotaryEmbedding", (X, integers(0, 16, 2, 3), *TABLES), {"num_heads": 1, "rotary_embedding_dim": 16}),
    ],
)
def test_fused_ops(target, op_type, inputs, options):
    check(target, op_type, *inputs, **options)


def test_simplified_layer_norm(target):
    assert_like_onnxruntime(target, "SimplifiedLayerNormalization", X, SCALE, symbolic=(0, 1))


def test_embedding_layer_norm(target):
    tables = (fixed(normal(rows, 32)) for rows in (9, 5, 2))
    inputs = integers(0, 9, 2, 3, dtype=np.int32), PADDING, *tables, SCALE, SHIFT, PADDING
    check(target, "EmbedLayerNormalization", *inputs, outputs=3, symbolic=(0, 1))


@pytest.mark.parametrize(
    "mask", [None, PADDING, np.int32([3, 2]), np.int32([3, 2, 1, 0]), np.tril(np.ones((2, 3, 3), np.int32))]
)
def test_attention_masks(target, mask):
    check(target, "Attention", X, *PROJECTION, mask, num_heads=4, symbolic=(0, 1))


def test_attention_with_a_past(target):
    inputs = X, *PROJECTION, None, normal(2, 2, 4, 5, 8)
    check(target, "Attention", *inputs, num_heads=4, unidirectional=1, outputs=2, symbolic=(3,))


def test_attention_with_narrow_values(target):
    inputs = X, *PROJECTION, None, None, normal(1, 4, 3, 3)
    check(target, "Attention", *inputs, num_heads=4, qkv_hidden_sizes=[40, 40, 16], scale=0.1)


def test_quantised_attention(target):
    x, weights = integers(0, 256, 2, 3, 32, dtype=np.uint8), fixed(integers(-60, 60, 32, 96, dtype=np.int8))
    scales = np.float32(0.01), np.float32(0.005)
    check(target, "QAttention", x, weights, PROJECTION[1], *scales, PADDING, np.uint8(128), num_heads=4)


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ((X, OTHER, THIRD, PROJECTION[1], PADDING, normal(2, 1, 3, 3)), {}),
        ((X, normal(2, 4, 5, 8), normal(2, 4, 5, 8, seed=1)), {}),
        (
            (X, OTHER, THIRD, None, None, None, normal(2, 4, 5, 8), normal(2, 4, 5, 8, seed=1)),
            {"unidirectional": 1, "outputs": 3},
        ),
    ],
)
def test_multi_head_attention(target, inputs, options):
    check(target, "MultiHeadAttention", *inputs, num_heads=4, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"do_rotary": 1, "rotary_interleaved": 1}, {"local_window_size": 2}, {"softcap": 2.0}, {"smooth_softmax": 1}],
)
def test_grouped_attention_with_caches_of_unequal_length(target, options):
    new, past = normal(2, 1, 128), [normal(2, 2, 5, 16, seed=seed) for seed in range(2)]
    inputs = new, None, None, *past, np.int32([5, 3]), np.int32(6), *(TABLES if "do_rotary" in options else ())
    check(target, "GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, outputs=3, **options)


@pytest.mark.parametrize("options", [{"is_causal": 1}, {"softcap": 1.5}])
def test_standard_attention_with_unknown_sizes(target, options):
    inputs = normal(2, 4, 3, 8), *(normal(2, 2, 3, 8, seed=seed) for seed in range(2)), normal(3, 7)
    past = (normal(2, 2, 4, 8, seed=seed) for seed in range(2))
    assert_like_onnxruntime(target, "Attention", *inputs, *past, opset=23, outputs=3, symbolic=(0, 2), **options)


def decoder(attention):
    """One layer of a language model, spelled as ONNX Runtime's model builder does, with 4-bit weights."""
    weights = {"table": normal(50, 32), "scale": 1 + normal(32) / 9, "head": normal(32, 50), "one": np.int64(1)}
    weights |= {"cosines": TABLES[0].array, "sines": TABLES[1].array, "axes": np.int64([1])}
    nodes = []

    def add(op_type, inputs, outputs, **attributes):
        domain, _, op_type = op_type.replace("ms:", "com.microsoft:").rpartition(":")
        nodes.append(helper.make_node(op_type, inputs.split(","), outputs.split(","), domain=domain, **attributes))

    add("Gather", "table,tokens", "embedded")
    add("SimplifiedLayerNormalization", "embedded,scale", "normed")
    for seed, name in enumerate("qkv"):
        weights |= {
            f"{name}_codes": integers(0, 256, 32, 2, 8, dtype=np.uint8, seed=seed),
            f"{name}_steps": normal(64, seed=seed) / 20,
        }
        add("ms:MatMulNBits", f"normed,{name}_codes,{name}_steps", name, K=32, N=32, block_size=16)
    results = "mixed,present_key,present_value"
    add("Cast", "mask", "mask32", to=TensorProto.INT32)
    add("ReduceSum", "mask,axes", "lengths")
    if attention == "grouped":
        add("Sub", "lengths,one", "last")
        add("Cast", "last", "last32", to=TensorProto.INT32)
        add("Shape", "mask", "shape")
        add("Gather", "shape,one", "total")
        add("Cast", "total", "total32", to=TensorProto.INT32)
        inputs = "q,k,v,past_key,past_value,last32,total32,cosines,sines"
        add("ms:GroupQueryAttention", inputs, results, num_heads=2, kv_num_heads=2, do_rotary=1)
    else:
        add("Shape", "past_key", "offset", start=2, end=3)
        for name in "qk":
            add("ms:RotaryEmbedding", f"{name},offset,cosines,sines", f"turned_{name}")
        inputs = "turned_q,turned_k,v,,mask32,,past_key,past_value"
        add("ms:MultiHeadAttention", inputs, results, num_heads=2, unidirectional=1)
    add("ms:SkipSimplifiedLayerNormalization", "mixed,embedded,scale", "hidden")
    add("MatMul", "hidden,head", "logits")
    inputs = [
        helper.make_tensor_value_info("tokens", TensorProto.INT64, ["batch", "new"]),
        helper.make_tensor_value_info("mask", TensorProto.INT64, ["batch", "total"]),
        *(
            helper.make_tensor_value_info(f"past_{name}", TensorProto.FLOAT, ["batch", 2, "past", 16])
            for name in ("key", "value")
        ),
    ]
    outputs = list(map(helper.make_empty_tensor_value_info, ["logits", "present_key", "present_value"]))
    initializers = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(
        helper.make_graph(nodes, "decoder", inputs, outputs, initializers), opset_imports=opsets, ir_version=10
    )


def generate(step):
    tokens, chosen = np.int64([[3, 14, 15], [9, 2, 6]]), []
    key = value = np.zeros((2, 2, 0, 16), np.float32)
    for _ in range(8):
        mask = np.ones((2, key.shape[2] + tokens.shape[1]), np.int64)
        logits, key, value = step({"tokens": tokens, "mask": mask, "past_key": key, "past_value": value})
        tokens = logits[:, -1:].argmax(-1)
        chosen.append(tokens)
    return np.hstack(chosen), logits, key, value


@pytest.mark.parametrize("attention", ["grouped", "multi-head"])
def test_a_decoder_generates_the_same_tokens(target, attention):
    proto = decoder(attention)
    model = fw.compile(proto, target=target, strict=True)
    wanted = generate(lambda feed: run_onnxruntime(proto, feed))
    assert len(np.unique(wanted[0])) > 4
    for got, want in zip(generate(lambda feed: model.run(feed).values()), wanted, strict=True):
        assert_close(got, want)
