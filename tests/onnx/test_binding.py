"""Bindings of arrays and addresses, and runs in the background. tests/peers has those of OrtValues."""

import queue
import threading

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_files import model_of
from processes import python

from fastnorm.onnx import InferenceSession, IOBinding

MODEL = model_of("(float[n] x) => (float[n] y, float[n] z)", "y = Neg(x) z = Mul(x, x)")


def bind(method, name, array, element_type=None):
    method(name, "cpu", 0, element_type or array.dtype, array.shape, array.ctypes.data)


def bound(x, **outputs):
    session = InferenceSession(MODEL)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    for name, array in outputs.items():
        binding.bind_output(name) if array is None else bind(binding.bind_output, name, array)
    return session, binding


def copies(binding):
    return [output.tolist() for output in binding.copy_outputs_to_cpu()]


def test_each_run_reads_the_bound_array_and_gives_the_outputs_in_the_order_of_binding():
    session, binding = bound(x := np.float32([1, 2]), z=None, y=None)
    binding.bind_output("z")
    with pytest.raises(RuntimeError, match="'z' has no value"):
        binding.copy_outputs_to_cpu()
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    binding.copy_outputs_to_cpu()[0][:] = 0
    assert copies(binding) == [[1, 4], [-1, -2]]
    x += 1
    session.run_with_iobinding(binding)
    assert copies(binding) == [[4, 9], [-2, -3]]
    binding.bind_cpu_input("x", np.float32([1, 2, 3])[::-1])
    session.run_with_iobinding(binding)
    assert copies(binding) == [[9, 4, 1], [-3, -2, -1]]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int64, np.bool_])
@pytest.mark.parametrize("shape", [(), (2, 3), (2, 0)])
def test_addresses_are_bound_with_either_name_of_a_type(dtype, shape):
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    declared = TensorProto.DataType.Name(code).lower() + "[]"
    session = InferenceSession(model_of(f"({declared} x) => ({declared} y)", "y = Identity(x)"))
    for element_type in (dtype, code):
        x, y, binding = np.ones(shape, dtype), np.zeros(shape, dtype), IOBinding(session)
        bind(binding.bind_input, "x", x, element_type)
        bind(binding.bind_output, "y", y, element_type)
        session.run_with_iobinding(binding)
        assert np.array_equal(x, y)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (np.zeros(3, np.float32), ValueError, r"'z' has shape \(2,\), but is bound to \(3,\)"),
        (np.zeros((1, 2), np.float32), ValueError, "'z' has shape"),
        (np.zeros(2, np.int32), TypeError, "'z' has dtype float32, but is bound to int32"),
    ],
)
def test_an_output_that_does_not_fit_is_refused_and_nothing_is_written(wrong, error, message):
    session, binding = bound(np.float32([1, 2]), y=(y := np.zeros(2, np.float32)), z=wrong)
    for _ in range(2):
        with pytest.raises(error, match=message):
            session.run_with_iobinding(binding)
    assert not y.any()
    assert not wrong.any()


@pytest.mark.parametrize("shift", [0, 1, -1])
def test_an_output_may_lie_over_an_input(shift):
    memory = np.arange(100_002, dtype=np.float32)
    x, y, z = memory[1:-1], memory[1 + shift :][:100_000], np.empty(100_000, np.float32)
    session, binding = bound(x, y=y, z=z)
    for _ in range(2):
        before = x.copy()
        session.run_with_iobinding(binding)
        assert np.array_equal(y, -before)
        assert np.array_equal(z, before * before)


def test_mistakes_in_binding_are_named():
    session, binding = bound(x := np.float32([1, 2]), y=None)
    address = x.ctypes.data
    for call, error, message in [
        (lambda: binding.bind_cpu_input("w", x), ValueError, "no input 'w'"),
        (lambda: binding.bind_output("w"), ValueError, "no output 'w'"),
        (lambda: binding.bind_output("y", "cuda"), ValueError, "not 'cuda'"),
        (lambda: binding.bind_output("y", buffer_ptr=address), ValueError, "needs an element_type"),
        (lambda: binding.bind_input("x", "cpu", 0, np.float32, [2], 0), ValueError, "have an address"),
        (lambda: binding.bind_input("x", "cpu", 0, np.float32, [-1], address), ValueError, "negative"),
        (lambda: binding.bind_input("x", "cpu", 0, object, [1], address), TypeError, "element type"),
        (lambda: binding.bind_input("x", "cpu", 0, 8, [1], address), TypeError, "element type"),
        (lambda: binding.bind_ortvalue_input("x", x), TypeError, "must be an OrtValue"),
        (lambda: InferenceSession(MODEL).run_with_iobinding(binding), ValueError, "of this session"),
        (lambda: IOBinding(MODEL), TypeError, "session must be"),
    ]:
        with pytest.raises(error, match=message):
            call()
    binding.clear_binding_inputs()
    with pytest.raises(ValueError, match="'x' is missing"):
        session.run_with_iobinding(binding)
    binding.clear_binding_outputs()
    with pytest.raises(ValueError, match="no output is bound"):
        session.run_with_iobinding(binding)


def test_run_async_calls_back_from_another_thread():
    session, calls = InferenceSession(MODEL), queue.Queue()

    def callback(*arguments):
        calls.put((*arguments, threading.current_thread()))

    session.run_async(["z"], {"x": np.float32([3])}, callback, "mine")
    *arguments, thread = calls.get(timeout=60)
    assert arguments == [[9], "mine", ""]
    assert thread is not threading.current_thread()
    session.run_async(None, {"x": np.float64([3])}, callback, None)
    assert calls.get(timeout=60)[:3] == ([], None, "input 'x' must have dtype float32, not float64")
    with pytest.raises(ValueError, match="'x' is missing"):
        session.run_async(None, {}, callback, None)


def test_run_async_works_after_the_main_thread_has_ended():
    output = python("""
        import threading, fastnorm.onnx, onnx_files
        session = fastnorm.onnx.InferenceSession(onnx_files.model_of("(float x) => (float y)", "y = Neg(x)"))
        def serve():
            threading.main_thread().join()
            session.run_async(None, {"x": 2}, lambda outputs, *_: print(*outputs), None)
        threading.Thread(target=serve).start()
    """)
    assert output == "-2.0"


@pytest.mark.parametrize("body", ["y = Mul(x, x)", "places = NonZero(keep) y = Gather(x, places)"])
def test_a_bound_output_is_written_directly_and_so_takes_no_memory(body):
    x, y = np.ones((3, 100_000), np.float32), np.zeros((1, 3, 100_000), np.float32)
    model = model_of("(float[3, n] x, bool[3] keep) => (float[] y)", body)
    session = InferenceSession(model, memory_limit=x.nbytes // 2)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_cpu_input("keep", np.ones(3, bool))
    bind(binding.bind_output, "y", y if "NonZero" in body else y[0])
    session.run_with_iobinding(binding)
    assert (y == 1).all()
