"""Each scenario runs under the stand-in and under ONNX Runtime, and must observe the same."""

import numpy as np
import onnx
import onnxruntime as real
import pytest
from onnx_text import parse
from support import normal

from fusewright import onnxruntime as ours

MODEL = parse("(float[n, 2] x, float[n, 2] h) => (y, hn) { y = Neg(h) hn = Add(x, h) }").SerializeToString()


def described(value):
    getters = "data_type device_name element_type has_value is_sparse_tensor is_tensor is_tensor_sequence shape"
    return [getattr(value, name)() for name in f"{getters} tensor_size_in_bytes".split()]


def values(engine, session):
    array = normal(3, 2)
    value = engine.OrtValue.ortvalue_from_numpy(array)
    yield described(value), value.data_ptr() == array.ctypes.data
    value.update_inplace(array * 2)
    yield array, value.numpy(), np.asarray(value, np.float64), engine.OrtValue.from_dlpack(array).numpy()
    for element_type in (np.int64, onnx.TensorProto.FLOAT16):
        yield described(engine.OrtValue.ortvalue_from_shape_and_type([2, 0, 3], element_type))
    bits = np.arange(3, dtype=np.uint16)
    yield described(engine.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16))
    yield session.run(None, {"x": value, "h": array})
    yield [result.numpy() for result in session.run_with_ort_values(["hn"], {"x": value, "h": value})]


def outputs_that_the_session_allocates(engine, session):
    binding, x = session.io_binding(), normal(3, 2)
    state = engine.OrtValue.ortvalue_from_numpy(normal(3, 2, seed=1))
    binding.bind_cpu_input("x", x)
    for _ in range(3):
        binding.bind_ortvalue_input("h", state)
        binding.bind_output("hn"), binding.bind_output("y", "cpu")
        binding.synchronize_inputs(), session.run_with_iobinding(binding), binding.synchronize_outputs()
        state = binding.get_outputs()[0]
        yield binding.copy_outputs_to_cpu()
        x += 1
        binding.clear_binding_outputs()


def the_callers_buffers(engine, session):
    binding, (x, h, y) = engine.IOBinding(session), normal(3, 4, 2)
    state = engine.OrtValue.ortvalue_from_shape_and_type([4, 2], np.float32)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_input("h", "cpu", 0, onnx.TensorProto.FLOAT, h.shape, h.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    binding.bind_ortvalue_output("hn", state)
    for _ in range(2):
        h *= 2
        session.run_with_iobinding(binding)
        yield y.copy(), state.numpy().copy(), binding.get_outputs()[0].data_ptr() == y.ctypes.data
    binding.bind_output("y", "cpu", 0, np.float32, (3, 2), y.ctypes.data)
    for _ in range(2):
        with pytest.raises(RuntimeError):
            session.run_with_iobinding(binding)
        binding.clear_binding_inputs()


@pytest.mark.parametrize("scenario", [values, outputs_that_the_session_allocates, the_callers_buffers])
def test_both_observe_the_same(scenario):
    np.testing.assert_equal(*(list(scenario(engine, engine.InferenceSession(MODEL))) for engine in (ours, real)))
