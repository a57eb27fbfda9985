"""What explanations say of the built-in rules."""

import numpy as np
import pytest
from support import normal
from tool_models import cnn, parsed

import fusewright as fw
from fusewright import ops


def misses(model):
    return [(miss.rule, miss.origins, miss.reason) for miss in fw.explain(fw.load(model)).near_misses]


def test_ordinary_layers_are_no_near_misses():
    assert misses(cnn()) == []


def test_a_miss_is_listed_once_though_its_node_is_rewritten_again_and_again():
    text = """g (float[1, 2, h, w] x) => (float[1, 2, h, w] y) {
        shifted = Add(x, one)
        c = Conv <pads = [1, 1, 1, 1]> (shifted, weights)
        scaled = Mul(c, two)
        y = Add(scaled, one)
    }"""
    ((rule, origins, reason),) = misses(parsed(text, weights=normal(2, 2, 3, 3), one=np.float32(1), two=np.float32(2)))
    assert rule == "fold_before_conv" and "Conv_c" in origins and "pads its input" in reason


def test_what_another_rule_recognises_is_no_near_miss():
    text = """g (float[9] x) => (float[9] y) {
        shifted = Add(x, three)
        clipped = Clip(shifted, zero, six)
        product = Mul(x, clipped)
        y = Div(product, six)
    }"""
    assert misses(parsed(text, zero=np.float32(0), three=np.float32(3), six=np.float32(6))) == []


def test_reasons_use_the_files_names_and_no_size_formulas():
    text = """g (float[1, 1, n] x) => (float[1, 1, ?] y) {
        a = MaxPool <kernel_shape = [2], strides = [2]> (x)
        b = Exp(a)
        gate = Sigmoid(b)
        y = Mul(a, gate)
    }"""
    ((rule, _, reason),) = misses(parsed(text))
    assert rule == "recognise_silu" and "'MaxPool_a'" in reason and "'Exp_b'" in reason and "//" not in reason


@pytest.mark.parametrize(
    ("dtype", "is_input", "advice"),
    [(np.float16, False, "only float32 and float64"), (np.float32, True, "are an input")],
)
def test_weights_that_cannot_be_rescaled(dtype, is_input, advice):
    x, free = ops.input("x", [1, 2, 4], dtype), ops.input("weights", [2, 2, 1], dtype)
    graph = fw.Graph([x, free], ops.conv(x, free if is_input else normal(2, 2, 1).astype(dtype)) * 2)
    (miss,) = fw.explain(graph).near_misses
    assert miss.rule == "fold_after_conv" and advice in miss.reason


def test_steps_that_feed_their_output_back_say_why_they_stay_unrolled():
    first = x = state = ops.input("x", [1, 4])
    for_input, for_state = normal(4, 4), normal(4, 4) * 0.5
    for _ in range(4):
        state = ops.tanh(x @ for_input + state @ for_state)
        x = ops.softmax(state, axis=1)
    (miss,) = fw.explain(fw.Graph([first], x)).about("roll_cells").near_misses
    assert "computed from the step before" in miss.reason
