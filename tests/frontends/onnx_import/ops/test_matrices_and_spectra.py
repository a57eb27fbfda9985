import numpy as np
import pytest
from onnx_text import parse
from single_node import assert_like_onnxruntime, fixed, results_of
from support import assert_close, normal

import fusewright as fw


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhid,bhjd->bhij", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iji,k->kj", [(3, 2, 3), (4,)]),
        ("iii", [(3, 3, 3)]),
        ("bA", [(2, 3)]),
        ("ij,ij->i", [(2, 1), (2, 3)]),
        ("ab,bc", [(2, 0), (0, 3)]),
    ],
)
def test_einsum(target, equation, shapes):
    operands = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    (got,) = results_of(target, "Einsum", *operands, equation=equation, symbolic=(0, 1))
    assert_close(got, np.einsum(equation, *operands))


@pytest.mark.parametrize("equation", ["ijk", "ij->k", "ij->ii", "i.j", "ij,jk"])
def test_bad_equations_are_refused(equation):
    with pytest.raises(fw.Error, match="equation|does not suit"):
        results_of("interpreter", "Einsum", normal(2, 2), equation=equation)


def test_determinant_pivots(target):
    x = normal(3, 5, 5)
    x[1, 0, 0], x[2, :, 1] = 0, 0
    assert_close(results_of(target, "Det", x, symbolic=(0, 1, 2))[0], np.linalg.det(x))


def test_running_sums_do_not_cancel(target):
    x = np.float32([[1, 1e20, np.inf]])
    assert_like_onnxruntime(target, "CumSum", x, fixed(1), exclusive=1, symbolic=(1,))
    assert_like_onnxruntime(target, "CumSum", x, fixed(-1), exclusive=1, reverse=1)


@pytest.mark.parametrize(("length", "symbolic"), [(1, ()), (400, ()), (8192, ()), (67, ()), (1, (1,)), (37, (1,))])
def test_fourier_transform(target, length, symbolic):
    x = normal(2, length, 2)
    want = np.fft.fft(x.astype(np.float64) @ [1, 1j])
    (got,) = results_of(target, "DFT", x, opset=17, symbolic=symbolic)
    assert_close(got, np.stack([want.real, want.imag], -1).astype(np.float32), 1e-7)


@pytest.mark.parametrize("length", [7, 8, 14])
def test_inverse_of_half_a_spectrum(length):
    x = normal(2, 5, 2, dtype=np.float64)
    (got,) = results_of("interpreter", "DFT", x, np.int64(length), opset=17, inverse=1, onesided=1)
    assert_close(got[..., 0], np.fft.irfft(x @ [1, 1j], length), 1e-12)


def test_short_time_transform(target):
    window = fixed(np.hanning(20), np.float32)
    assert_like_onnxruntime(target, "STFT", normal(2, 99, 1), fixed(5), window, opset=17, symbolic=(0, 1))


def test_mel_weights(target):
    inputs = np.int64(20), np.int64(128), np.int64(16000), np.float32(50), np.float32(7000)
    assert_like_onnxruntime(target, "MelWeightMatrix", *inputs)


@pytest.mark.parametrize("op_type", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_windows(op_type):
    assert_like_onnxruntime("interpreter", op_type, np.int64(9), periodic=0)


def test_grouped_product_with_unused_groups(target):
    x, weights, groups, bias = normal(3, 4), normal(6, 4, 5), np.int64([[5, 1], [1, 1], [0, 5]]), normal(6, 5)
    (got,) = results_of(target, "GroupedMatMul", x, fixed(weights), groups, bias, opset=29, symbolic=(0,))
    assert_close(got, np.einsum("mk,mskn->msn", x, weights[groups]) + bias[groups])


def test_the_phase_of_a_spectrum_is_numpys_where_a_bin_is_real(target):
    text = """(float[1, 40] signal) => (phase) {
        spectrum = STFT(signal, hop, window)
        x = Gather<axis = 3>(spectrum, first)  y = Gather<axis = 3>(spectrum, second)
        slope = Div(y, x)  angle = Atan(slope)  above = Greater(y, zero)  left = Less(x, zero)
        forward = Add(angle, pi)  backward = Sub(angle, pi)
        turned = Where(above, forward, backward)  phase = Where(left, turned, angle)
    }"""
    integers, floats = {"hop": 8, "first": 0, "second": 1}, {"zero": 0, "pi": np.pi, "window": np.ones(8)}
    constants = {name: np.int64(item) for name, item in integers.items()}
    model = parse(text, **constants, **{name: np.float32(item) for name, item in floats.items()})
    signal = normal(1, 40) - 0.5
    phase = fw.compile(model, target=target)(signal)
    assert_close(phase, np.angle(np.fft.rfft(signal.reshape(1, 5, 8))))
