import pytest
from single_node import assert_like_onnxruntime, fixed
from support import normal


@pytest.mark.parametrize(
    ("op_type", "others", "options"),
    [
        ("Affine", (), {"alpha": 2.0, "beta": 3.0}),
        ("Scale", (), {"scale": 2.0}),
        ("ImageScaler", (), {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("ScaledTanh", (), {"alpha": 2.0, "beta": 3.0}),
        ("ParametricSoftplus", (), {"alpha": 2.0, "beta": 3.0}),
        ("Crop", (), {"border": [1, 0, 2, 1]}),
        ("Crop", (), {"border": [1, 0, 0, 0], "scale": [2, 3]}),
        ("DynamicSlice", (fixed([1]), fixed([-1]), fixed([2])), {}),
        ("MeanVarianceNormalization", (), {"across_channels": 1}),
        ("MeanVarianceNormalization", (), {"normalize_variance": 0}),
        ("LayerNormalization", (normal(5), normal(5, seed=1)), {}),
    ],
)
def test_ops_outside_the_standard_of_their_time(op_type, others, options):
    assert_like_onnxruntime("interpreter", op_type, normal(2, 3, 4, 5), *others, opset=7, **options)
