import numpy as np
import pytest
from single_node import single_node
from support import assert_close, run, run_onnxruntime

import fusewright as fw

TEXTS = ["Hello, wide  world!", "", "a ab abc", "naïve café ٣3 日本語 x_1", " edge\n", "a,b;;c"]


@pytest.mark.parametrize("shape", [(6,), (2, 3)])
@pytest.mark.parametrize(
    "options",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": r"\b\w\w+\b", "mark": 1},
        {"tokenexp": "a|ab|abc"},
        {"tokenexp": r"[^ ,a-c\d]\W"},
        {"tokenexp": r"\p{L}+|\d"},
        {"tokenexp": r"[^\s,]+", "mincharnum": 3},
        {"tokenexp": r"[[:alpha:]]*$"},
        {"tokenexp": "."},
        {"separators": [""], "mark": 1},
        {"separators": [" ", "[,;]"]},
        {"separators": [" +", r"\!", "[^a-z]"], "mincharnum": 2},
        {"separators": [r"\s+", "b*"], "mincharnum": 2},
    ],
)
def test_tokens_are_onnx_runtimes(shape, options):
    options = {"mark": 0, "mincharnum": 1, "pad_value": "#", **options}
    model, feed = single_node("com.microsoft:Tokenizer", np.array(TEXTS, object).reshape(shape), **options)
    assert_close(run(model, feed, "interpreter")[0], run_onnxruntime(model, feed)[0])


def test_a_bad_pattern_is_named():
    model, _ = single_node("com.microsoft:Tokenizer", np.array(TEXTS, object), tokenexp="(", mincharnum=1, pad_value="")
    with pytest.raises(fw.Error, match=r"Tokenizer .*'\(' is no regular expression"):
        fw.load(model)
