import numpy as np
import pytest
from classical_models import assert_like_onnxruntime, ml_node, tensor
from single_node import fixed
from support import normal, run

from fusewright.errors import InputError

HOLES = np.float32([[1, np.nan, -2], [0, 0, 0], [np.nan, 4, 1]])
WHOLE = np.int64([[1, 5, -2], [0, 0, 0], [-7, -4, -1]])
WORDS = np.array([["b"], ["?"], ["a"]], object)
CASES = [
    ("Scaler", [HOLES], {"offset": [1.0, 2.0, 3.0], "scale": [0.5, 2.0, -1.0]}),
    ("Scaler", [WHOLE], {"offset": [0.5], "scale": [3.0]}),
    ("Scaler", [normal(2, 3, dtype=np.float64) + 1e6], {"offset": [1e6], "scale": [3.0]}),
    ("Imputer", [HOLES], {"imputed_value_floats": [7.0, 8.0, 9.0], "replaced_value_float": np.nan}),
    ("Imputer", [HOLES], {"imputed_value_floats": [7.0], "replaced_value_float": 1.0}),
    ("Imputer", [WHOLE], {"imputed_value_int64s": [7, 8, 9], "replaced_value_int64": 0}),
    *(("Normalizer", [WHOLE], {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    ("Normalizer", [normal(5)], {"norm": "L2"}),
    ("Binarizer", [np.float32(WHOLE)], {"threshold": 1.0}),
    ("ArrayFeatureExtractor", [HOLES, fixed([[2], [0]])], {}),
    ("ArrayFeatureExtractor", [WHOLE[0], np.int64([2, 2, 0, 1])], {}),
    ("FeatureVectorizer", [HOLES, HOLES, HOLES], {"inputdimensions": [2, 3, 5]}),
    ("OneHotEncoder", [WHOLE], {"cats_int64s": [5, 0, -7]}),
    ("OneHotEncoder", [np.float32([0.5, 3, 1e9])], {"cats_int64s": [3, 10**9, 0], "zeros": 0}),
    ("OneHotEncoder", [WORDS], {"cats_strings": ["a", "b"]}),
    ("CategoryMapper", [WORDS], {"cats_strings": ["a", "b"], "cats_int64s": [4, 2]}),
    ("LabelEncoder", [WORDS], {"classes_strings": ["a", "b"], "version": 1}),
    ("LabelEncoder", [WHOLE], {"keys_int64s": [0, 5], "values_strings": ["a", "b"], "default_string": "c"}),
    ("LabelEncoder", [WHOLE], {"keys_int64s": [5, -2, 0, 5], "values_floats": [0.5, 1.5, 2.5, 3.5]}),
    (
        "LabelEncoder",
        [HOLES + np.array([0, 0, 0.5])],
        {"keys_tensor": tensor([4, 1, 0], np.float64), "values_int64s": [3, 2, 1], "version": 4},
    ),
    ("LabelEncoder", [HOLES], {"keys_floats": [np.nan, 4.0, 0.25], "values_int64s": [3, 2, 1], "version": 4}),
    ("LabelEncoder", [HOLES], {"keys_floats": [np.nan, 4.0], "values_strings": ["a", "b"], "version": 4}),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), CASES)
def test_like_onnxruntime(op_type, inputs, attributes):
    assert_like_onnxruntime(*ml_node(op_type, *inputs, **attributes))


@pytest.mark.parametrize("count", [1, 2, 7, 300])
def test_searches_among_scattered_keys(count):
    random = np.random.default_rng(count)
    keys = random.integers(-(2**62), 2**62, count)
    x = random.permutation(np.concatenate([keys, keys + 1, keys - 1])).reshape(-1, 3)
    assert_like_onnxruntime(*ml_node("LabelEncoder", x, keys_int64s=keys, values_floats=normal(count)))


@pytest.mark.parametrize(("x", "known"), [(WHOLE, {"cats_int64s": [0]}), (WORDS, {"cats_strings": ["a"]})])
def test_an_unknown_category_can_be_an_error(target, x, known):
    with pytest.raises(InputError, match=r"out of range|none of its categories"):
        run(*ml_node("OneHotEncoder", x, zeros=0, **known), target)
