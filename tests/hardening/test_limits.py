"""Small files that ask for a great deal are refused, or put off until a run, without the memory being taken."""

import tracemalloc

import numpy as np
import pytest
from onnx_text import parse

import fusewright as fw


@pytest.fixture(autouse=True)
def little_memory():
    fw.compile(fw.load(parse("(float[2] x) => (y) { y = Relu(x) }")))
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 << 20


MAKERS = {
    "fill": "big = ConstantOfShape(shape)",
    "expand": "big = Expand(one, shape)",
    "tile": "big = Tile(one, shape)",
    "range": "end = Squeeze(shape) \n whole = Range(zero, end, step) \n big = Cast <to = 1> (whole)",
    "pad": "pads = Concat <axis = 0> (shape, shape) \n big = Pad(one, pads)",
    "resize": 'big = Resize(one, "", "", shape)',
}


def asking_for(count, maker):
    text = f"(float x) => (y) {{ {MAKERS[maker]} \n y = Mul(big, x) }}"
    return parse(text, shape=[count], one=[1.0], zero=0, step=1)


@pytest.mark.parametrize("maker", MAKERS)
def test_a_terabyte_is_refused(maker):
    with pytest.raises(fw.Error, match="limit"):
        fw.load(asking_for(2**38, maker))


@pytest.mark.parametrize("maker", MAKERS)
def test_a_gigabyte_is_not_made_by_compiling(maker):
    assert fw.compile(fw.load(asking_for(2**28, maker))).outputs["y"].size >= 2**28


def test_a_size_from_data_is_checked(target):
    model = fw.compile(parse("(int64[2] shape) => (y) { y = ConstantOfShape(shape) }"), target=target)
    for shape in ([2**30, 2**30], [2**62, 4], [-1, 3]):
        with pytest.raises(fw.Error):
            model(np.array(shape))
    assert model(np.array([2, 3])).shape == (2, 3)


def test_too_many_axes():
    with pytest.raises(fw.Error, match="32 axes"):
        fw.load(parse("(float x) => (y) { y = Reshape(x, shape) }", shape=[1] * 33))
