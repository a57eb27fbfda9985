import numpy as np
import pytest
from single_node import single_node

import fusewright as fw

MANY = np.zeros((100, 200), np.float32)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "dtype", "mean", "deviation"),
    [
        ("RandomNormal", (), {"shape": [100, 200], "mean": 3.0, "scale": 2.0}, np.float32, 3, 2),
        ("RandomNormalLike", (MANY,), {"dtype": 11}, np.float64, 0, 1),
        ("RandomUniform", (), {"shape": [100, 200], "low": -1.0, "high": 5.0}, np.float32, 2, 3**0.5),
        ("RandomUniformLike", (MANY,), {}, np.float32, 0.5, 12**-0.5),
        ("Bernoulli", (MANY + 0.2,), {}, np.float32, 0.2, 0.4),
        ("Multinomial", (np.log(np.float32([[4, 1]] * 100)),), {"sample_size": 200}, np.int32, 0.2, 0.4),
    ],
)
def test_a_seed_fixes_a_stream_of_the_right_distribution(target, op_type, inputs, options, dtype, mean, deviation):
    proto, feed = single_node(op_type, *inputs, seed=1.5, symbolic=(0,), **options)
    model, twin = (fw.compile(proto, target=target) for _ in range(2))
    first, second = model(*feed.values()), model(*feed.values())
    assert (first.shape, first.dtype) == (MANY.shape, dtype)
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], atol=deviation / 30)
    np.testing.assert_array_equal(twin(*feed.values()), first)
    assert (first != second).any()
