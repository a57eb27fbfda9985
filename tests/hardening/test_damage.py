"""One case for each kind of fault that mutations have found."""

import numpy as np
import pytest
from onnx_text import parse

import fusewright as fw
from fusewright import ops


def with_bad_text(name):
    model = parse("(float[1] input) => (output) { inner = Add(input, bias) \n output = Neg(inner) }", bias=[1.0])
    model.graph.node[0].name = "first"
    return model.SerializeToString().replace(name, b"\xff" + name[1:])


@pytest.mark.parametrize("name", [b"input", b"output", b"inner", b"bias", b"Neg"])
def test_a_name_that_is_no_text_is_refused(name):
    with pytest.raises(fw.Error, match="not UTF-8"):
        fw.load(with_bad_text(name))


def test_a_node_may_have_any_name(target):
    assert fw.compile(with_bad_text(b"first"), target=target)([2]) == -3


def test_strings_that_do_not_suit_an_op(target):
    words = ops.input("words", [1], object)
    with pytest.raises(fw.Error, match="three"):
        fw.compile(fw.Graph([words], ops.cast(words, dtype=np.int32)), target=target)(["three"])


@pytest.mark.parametrize(("dtype", "shape"), [("type: DT_FLOAT", 's: "tall"'), ('s: "wide"', "shape {}")])
def test_a_placeholder_with_attributes_of_the_wrong_kind(dtype, shape, tmp_path):
    attributes = f'attr {{ key: "dtype" value {{ {dtype} }} }} attr {{ key: "shape" value {{ {shape} }} }}'
    text = f'node {{ name: "x" op: "Placeholder" {attributes} }} node {{ name: "y" op: "Neg" input: "x" }}'
    (path := tmp_path / "model.pbtxt").write_text(text)
    with pytest.raises(fw.Error, match="'x'.*another kind"):
        fw.load(path)
