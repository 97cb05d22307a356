"""Bindings and OrtValues. Most tests run in ONNX Runtime too, which shows that they ask for its behaviour."""

import gc
import weakref

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnx_files import model_of
from onnxruntime import OrtValue

from fastnorm.onnx import InferenceSession
from fastnorm.onnx.reader.ort_values import array_of, ort_value_of

MODEL = model_of("(float[n] x) => (float[n] y, float[n] z)", "y = Neg(x) z = Mul(x, x)").SerializeToString()
in_both = pytest.mark.parametrize("make", [InferenceSession, onnxruntime.InferenceSession])


def listed(values):
    assert all(type(value) is OrtValue for value in values)
    return [value.numpy().tolist() for value in values]


@in_both
def test_an_output_is_the_next_input(make):
    session, value = make(MODEL), OrtValue.ortvalue_from_numpy(np.float32([2, 3]))
    for _ in range(3):
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", value)
        binding.bind_output("z", "cpu", 0)
        session.run_with_iobinding(binding)
        (value,) = binding.get_outputs()
    assert listed([value]) == [[2**8, 3**8]]
    assert session.run(["y"], {"x": value})[0].tolist() == [-(2**8), -(3**8)]
    assert listed(session.run_with_ort_values(["y"], {"x": value})) == [[-(2**8), -(3**8)]]


@in_both
def test_a_run_writes_into_the_last_ones_outputs_until_they_are_bound_again(make):
    session, x = make(MODEL), OrtValue.ortvalue_from_numpy(np.float32([2]))
    binding, y = session.io_binding(), OrtValue.ortvalue_from_shape_and_type([1], np.float32)
    binding.bind_ortvalue_input("x", x)
    binding.bind_output("z")
    binding.bind_ortvalue_output("y", y)
    session.run_with_iobinding(binding)
    first = binding.get_outputs()
    assert first[1].data_ptr() == y.data_ptr()
    x.update_inplace(np.float32([3]))
    session.run_with_iobinding(binding)
    assert listed(first) == listed(binding.get_outputs()) == [[9], [-3]]
    x.update_inplace(np.float32([4]))
    binding.bind_output("z")
    session.run_with_iobinding(binding)
    assert listed(first) == [[9], [-4]]
    assert [value.numpy().tolist() for value in binding.get_outputs_as_ortvaluevector()] == [[16], [-4]]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.uint8, np.int64, np.bool_])
@pytest.mark.parametrize("shape", [(), (2, 1, 3), (2, 0)])
def test_ort_values_keep_their_type_and_shape(dtype, shape):
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    element = TensorProto.DataType.Name(code).lower()
    session = InferenceSession(model_of(f"({element}[] x) => ({element}[] y)", "y = Identity(x)"))
    x = OrtValue.ortvalue_from_numpy_with_onnx_type(array := np.ones(shape, dtype), code)
    (y,) = session.run_with_ort_values(None, {"x": x})
    assert (y.data_type(), y.shape()) == (f"tensor({element})", list(shape))
    assert np.array_equal(session.run(None, {"x": y})[0], array)


@pytest.mark.parametrize("view_of", [OrtValue.numpy, lambda value: array_of(value, "x")])
def test_a_view_of_an_ort_value_keeps_the_array_alive(view_of):
    array = np.ones(5, np.float32)
    address, is_alive, view = array.ctypes.data, weakref.ref(array), view_of(ort_value_of(array))
    del array
    gc.collect()
    assert is_alive() is not None
    assert view.ctypes.data == address
    del view
    assert is_alive() is None


@in_both
def test_an_array_that_is_not_in_c_order_is_copied_when_it_is_bound(make):
    binding, x = (session := make(MODEL)).io_binding(), np.float32([1, 2, 3])
    binding.bind_cpu_input("x", x[::2])
    binding.bind_output("y")
    x[:] = 0
    session.run_with_iobinding(binding)
    assert listed(binding.get_outputs()) == [[-1, -3]]


@in_both
def test_none_stands_for_an_input_that_is_not_given(make):
    x = np.float32([1, 2])
    session = make(
        model_of("(float[2] x, float[2] w) => (float[2] y)", "y = Add(x, w)", w=x).SerializeToString()
    )
    for w, expected in ((None, [2, 4]), (2 * x, [3, 6]), (None, [2, 4])):
        assert session.run(None, {"x": x, "w": w})[0].tolist() == expected


def test_a_release_of_onnx_runtime_without_dlpack(monkeypatch):
    monkeypatch.delattr(onnxruntime.capi._pybind_state.OrtValue, "from_dlpack")
    binding, x, z = (session := InferenceSession(MODEL)).io_binding(), np.float32([2]), np.float32([0])
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    binding.bind_output("z", "cpu", 0, z.dtype, z.shape, z.ctypes.data)
    session.run_with_iobinding(binding)
    values = binding.get_outputs()
    x += 1
    session.run_with_iobinding(binding)
    assert listed(values) == [[-3], [9]]


def test_a_shared_cache_holds_what_onnx_runtimes_does():
    model = model_of(
        "(float[1, t, 32] q, float[1, t, 16] k, float[1, 1, 40, 16] pk, float[1, 1, 40, 16] pv,"
        " int32[1] last, int32 total) => (float[1, t, 32] y, float[1, 1, 40, 16] keys,"
        " float[1, 1, 40, 16] values)",
        """v = Neg(k)  y, keys, values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
            q, k, v, pk, pv, last, total)""",
    ).SerializeToString()

    def decode(session):
        rng, binding, total = np.random.default_rng(0), session.io_binding(), 0
        caches = [OrtValue.ortvalue_from_numpy(np.full((1, 1, 40, 16), 7, np.float32)) for _ in range(2)]
        for past, present, cache in zip(("pk", "pv"), ("keys", "values"), caches):
            binding.bind_ortvalue_input(past, cache)
            binding.bind_ortvalue_output(present, cache)
        for tokens in (20, 1, 1):
            total += tokens
            binding.bind_cpu_input("q", rng.standard_normal((1, tokens, 32), np.float32))
            binding.bind_cpu_input("k", rng.standard_normal((1, tokens, 16), np.float32))
            binding.bind_cpu_input("last", np.int32([total - 1]))
            binding.bind_cpu_input("total", np.array(total, np.int32))
            binding.bind_output("y")
            session.run_with_iobinding(binding)
            yield from (value.numpy().copy() for value in binding.get_outputs())

    for ours, theirs in zip(decode(InferenceSession(model)), decode(onnxruntime.InferenceSession(model))):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
