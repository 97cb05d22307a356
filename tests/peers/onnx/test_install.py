"""After install(), ONNX Runtime's own classes run on fastnorm, and no program breaks."""

import copy
import gc
import pickle
import queue
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from arrays import assert_same_bits, normal
from onnx_files import model_of
from onnxruntime import InferenceSession, IOBinding, OrtValue
from onnxruntime.capi._pybind_state import Fail, InvalidArgument, InvalidProtobuf, NoSuchFile

import fastnorm as fn
from fastnorm.onnx._switching.options import _plain
from fastnorm.onnx._switching.recipe import Recipe

pytestmark = pytest.mark.filterwarnings("error", "error:fastnorm leaves")
X, W = normal((64, 256)), normal((256, 256), seed=1)
LINEAR = model_of("(float[n,256] x) => (float[n,256] y)", "y = MatMul(x, w)", w=W).SerializeToString()
LOOKUP = model_of("(int64[n] i) => (float[n,256] y)", "y = Gather(w, i)", w=W).SerializeToString()
STRINGS = model_of("(string[n] x) => (string[n] y)", "y = Identity(x)").SerializeToString()
EXPECTED = X.astype(np.float64) @ W


def is_ours(session):
    return isinstance(session, fn.onnx.InferenceSession)


def assert_right(y):
    np.testing.assert_allclose(y, EXPECTED, atol=2e-4)


@pytest.fixture(autouse=True)
def _installed(install):
    install()


@pytest.fixture
def refusing():
    """fastnorm refuses every model, but only once it sees the inputs."""
    with mock.patch("fastnorm.onnx.execution.engine.Stage", side_effect=ValueError("not this one")):
        yield


def one_warning(words):
    return pytest.warns(UserWarning, match=f"^fastnorm leaves .* to ONNX Runtime: .*{words}")


def test_a_name_imported_earlier_and_its_subclasses_are_switched(tmp_path):
    class Library(InferenceSession):
        input_names = property(lambda self: [value.name for value in self.get_inputs()])

        def run(self, x):
            return InferenceSession.run(self, None, {"x": x})[0]

    (path := tmp_path / "m.onnx").write_bytes(LINEAR)
    session = Library(path, providers=["CPUExecutionProvider"])
    assert is_ours(session) and type(session) is Library and session.input_names == ["x"]
    assert_same_bits(session.run(X), fn.onnx.load(LINEAR)(X))
    assert "linear" in session.explain({"x": X}) or "matmul" in session.explain({"x": X})
    assert session._model_path == str(path) and session._inputs_meta[0].shape == ["n", 256]
    assert isinstance(session.get_session_options(), onnxruntime.SessionOptions)
    assert not hasattr(session, "forward") and is_ours(session)


def test_the_precision_is_that_of_the_last_call(install):
    first = InferenceSession(LINEAR)
    install("fast")
    for session, precision in ((first, "default"), (InferenceSession(LINEAR), "fast")):
        assert_same_bits(session.run(None, {"x": X})[0], fn.onnx.load(LINEAR, precision=precision)(X))
    with pytest.raises(ValueError, match="precision"):
        install("quick")


def test_options_are_honoured():
    options, value = onnxruntime.SessionOptions(), OrtValue.ortvalue_from_numpy(2 * W)
    options.add_initializer("w", value)
    session = InferenceSession(LINEAR, options)
    assert is_ours(session)
    assert_right(session.run(None, {"x": X})[0] / 2)


def test_plain_options_are_not_probed():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    with mock.patch("fastnorm.onnx._session.probed_overrides", side_effect=AssertionError):
        session = InferenceSession(LINEAR, options)
    assert session._fastnorm.session._threads == 3 and session.get_session_options() is options


def test_del_frees_the_model_at_once():
    session = InferenceSession(LINEAR)
    session.run_with_iobinding(bound(session)[0])
    model = weakref.ref(session._fastnorm.session)
    gc.disable()
    try:
        del session
        assert model() is None
    finally:
        gc.enable()


def test_a_refused_model_runs_in_onnx_runtime_with_one_warning():
    with one_warning("input 'x'") as caught:
        session = InferenceSession(STRINGS)
        assert session.run(None, {"x": np.array(["a"], object)})[0].tolist() == ["a"]
    assert not is_ours(session) and [warning.filename for warning in caught] == [__file__]


def test_a_session_that_must_write_a_file_runs_in_onnx_runtime(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimized.onnx"), 4
    with one_warning("optimized_model_filepath"):
        InferenceSession(LINEAR, options)
    assert onnx.load(tmp_path / "optimized.onnx").graph.node


def test_only_a_gpu_that_is_really_there_takes_the_session():
    providers = [("CUDAExecutionProvider", {}), "CPUExecutionProvider"]
    assert is_ours(InferenceSession(LINEAR, providers=providers))
    names = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    with (
        mock.patch.object(onnxruntime, "get_available_providers", return_value=names),
        pytest.warns(UserWarning, match="not in available provider"),
    ):
        session = InferenceSession(LINEAR, providers=providers)
        assert is_ours(session)  # its library did not load
        with mock.patch.object(InferenceSession, "get_providers", return_value=names), one_warning("CUDA"):
            assert not is_ours(InferenceSession(LINEAR, providers=providers))
        session.set_providers(["CPUExecutionProvider"])
        assert is_ours(session)
        with one_warning("CUDA"):
            session.set_providers(names)
    assert_right(session.run(None, {"x": X})[0])


def bound(session):
    binding, y = IOBinding(session), np.empty_like(X)
    binding.bind_cpu_input("x", np.zeros_like(X))
    binding.bind_input(
        name="x",
        device_type="cpu",
        device_id=0,
        element_type=np.float32,
        shape=X.shape,
        buffer_ptr=X.ctypes.data,
    )
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    binding.buffer = y
    return binding, y


def by_binding(session):
    binding, y = bound(session)
    session.run_with_iobinding(binding)
    assert_same_bits(binding.get_outputs()[0].numpy(), y)
    return y


def by_ort_values(session):
    return session.run_with_ort_values(["y"], {"x": OrtValue.ortvalue_from_numpy(X)})[0].numpy()


def by_callback(session):
    replies = queue.Queue()
    session.run_async(["y"], {"x": X}, lambda *reply: replies.put(reply), "mine")
    outputs, user_data, message = replies.get(timeout=30)
    assert (user_data, message) == ("mine", "")
    return outputs[0]


WAYS = [lambda session: session.run(None, input_feed={"x": X})[0], by_binding, by_ort_values, by_callback]


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_run(way):
    assert_right(way(session := InferenceSession(LINEAR)))
    assert is_ours(session)


@pytest.mark.parametrize("way", WAYS)
def test_a_refusal_at_the_first_run_hands_the_session_back(way, refusing, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(LINEAR)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2  # ONNX Runtime's run_async needs a pool
    session = InferenceSession(path, options)
    earlier, y = bound(session)
    path.write_bytes(LOOKUP)
    with one_warning("not this one") as caught:
        for _ in range(2):
            assert_right(way(session))
        session.run_with_iobinding(earlier)
    assert_right(y)
    assert len(caught) == 1 and not is_ours(session) and session._model_path == str(path)


def test_a_large_file_that_has_changed_is_not_run_in_its_place(refusing, tmp_path, monkeypatch):
    monkeypatch.setattr("fastnorm.onnx._switching.recipe._LARGEST_KEPT", 0)
    (path := tmp_path / "m.onnx").write_bytes(LINEAR)
    session = InferenceSession(path)
    path.write_bytes(LOOKUP)
    with pytest.raises(ValueError, match="not this one"):
        session.run(None, {"x": X})


def test_what_fastnorm_lacks_hands_the_session_back():
    with one_warning("_sess"):
        assert_right(InferenceSession(LINEAR)._sess.run(["y"], {"x": X}, None)[0])
    with one_warning("get_input_memory_infos"):
        InferenceSession(LINEAR).get_input_memory_infos()


def test_private_attributes_hand_the_session_back():
    with one_warning("_fallback_providers"):
        assert InferenceSession(LINEAR)._fallback_providers == ["CPUExecutionProvider"]
    binding, y = bound(session := InferenceSession(LINEAR))
    with one_warning("_sess"):
        session._sess.run_with_iobinding(binding._iobinding, None)
    assert_right(y)


def test_outputs_survive_a_binding_being_handed_back():
    binding = (session := InferenceSession(LINEAR)).io_binding()
    binding.bind_cpu_input("x", 2 * X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    value = binding._iobinding.get_outputs()[0]
    with one_warning("_iobinding.copy_outputs_to_cpu"):
        assert_right(binding._iobinding.copy_outputs_to_cpu()[0] / 2)
    binding.bind_cpu_input("x", X)
    session.run_with_iobinding(binding)
    assert_right(value.numpy())


@pytest.mark.parametrize(("device", "words"), [("cpu", "'unused' is missing"), ("cuda", "not 'cuda'")])
def test_a_binding_that_only_onnx_runtime_takes_is_handed_back(device, words):
    model = model_of("(float[n,256] x, float unused) => (float[n,256] y)", "y = MatMul(x, w)", w=W)
    binding = (session := InferenceSession(model.SerializeToString())).io_binding()
    binding.bind_cpu_input("x", X)
    with one_warning(words):
        binding.bind_output("y", device)
        session.run_with_iobinding(binding)
    assert_right(binding.copy_outputs_to_cpu()[0])


def test_threads_that_are_refused_at_once_share_one_session():
    session, together = InferenceSession(LINEAR), threading.Barrier(3, timeout=30)

    def refuse(*_):
        together.wait()
        raise ValueError("not this one")

    bindings, outputs = zip(*(bound(session) for _ in range(3)))
    with (
        mock.patch("fastnorm.onnx._binding.IOBinding._run", refuse),
        mock.patch.object(Recipe, "session", autospec=True, side_effect=Recipe.session) as loads,
        one_warning("not this one"),
        ThreadPoolExecutor(3) as pool,
    ):
        list(pool.map(session.run_with_iobinding, bindings * 2))
    assert loads.call_count == 1
    assert_right(outputs[2])


def test_feeds_and_providers_that_onnx_runtime_lets_through():
    session = InferenceSession(LINEAR, providers=[["CPUExecutionProvider", {}]])
    assert_right(session.run(None, {"x": X, "token_type_ids": None})[0])
    session = InferenceSession(model_of("(float x) => (float y)", "y = Neg(x)").SerializeToString())
    with one_warning("must have shape"):
        assert_same_bits(session.run(None, {"x": X})[0], -X)


def test_a_late_load_does_not_write_over_a_later_sessions_file(refusing, tmp_path):
    session = InferenceSession(LINEAR, options := onnxruntime.SessionOptions())
    (path := tmp_path / "optimized.onnx").write_bytes(LOOKUP)
    options.optimized_model_filepath = str(path)
    with one_warning("not this one"):
        session.run(None, {"x": X})
    assert path.read_bytes() == LOOKUP and options.optimized_model_filepath == str(path)


@pytest.mark.parametrize("has_initializer", [False, True])
@pytest.mark.parametrize("precedes_install", [False, True])
def test_a_late_load_takes_the_options_as_they_were(refusing, has_initializer, precedes_install):
    body = "p = MatMul(x, w) y = Mul(p, gain)"
    model = model_of("(float[n,256] x) => (float[n,256] y)", body, w=W, gain=np.float32([1]))
    options, providers = onnxruntime.SessionOptions(), ["CPUExecutionProvider"]
    if precedes_install:
        _plain.discard(options)
    options.intra_op_num_threads, options.logid = 2, "first"
    doubled, tripled = map(OrtValue.ortvalue_from_numpy, (2 * W, np.float32([3])))
    if has_initializer:
        options.add_initializer("w", doubled)
    session = InferenceSession(model.SerializeToString(), options, providers)
    assert is_ours(session) and (options.intra_op_num_threads, options.log_severity_level) == (2, -1)
    options.add_initializer("gain", tripled)
    options.add_free_dimension_override_by_name("n", 1)
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    options.intra_op_num_threads, options.logid, providers[0] = 1, "second", "NoSuchProvider"
    with one_warning("not this one"):
        assert_right(session.run(None, {"x": X})[0] / (1 + has_initializer))
    taken = session.get_session_options()
    assert (taken.intra_op_num_threads, taken.logid, taken.log_severity_level) == (2, "first", -1)
    with pytest.raises(RuntimeError):
        taken.get_session_config_entry("session.set_denormal_as_zero")


def test_a_late_load_takes_the_external_initializers_of_its_options(refusing, tmp_path):
    path, options = tmp_path / "m.onnx", onnxruntime.SessionOptions()
    onnx.save(onnx.load_from_string(LINEAR), path, save_as_external_data=True)
    options.add_external_initializers(["w"], [doubled := OrtValue.ortvalue_from_numpy(2 * W)])
    session = InferenceSession(path, options)
    with one_warning("not this one"):
        assert_right(session.run(None, {"x": X})[0] / 2)
    del doubled


def test_a_seeded_program_draws_the_same_numbers_each_time():
    noise = model_of("(float[n,256] x) => (float[n,256] y)", "y = RandomNormalLike(x)").SerializeToString()
    assert is_ours(InferenceSession(noise))
    onnxruntime.set_seed(3)
    with one_warning("set_seed"):
        assert_same_bits(*(InferenceSession(noise).run(None, {"x": X})[0] for _ in range(2)))
    assert is_ours(InferenceSession(LINEAR))


def test_the_warning_is_an_error_only_by_name(capsys):
    with pytest.raises(UserWarning, match="fastnorm leaves"):
        InferenceSession(STRINGS)
    with warnings.catch_warnings():
        warnings.resetwarnings()
        warnings.simplefilter("error")
        InferenceSession(STRINGS)
    assert "fastnorm leaves a model" in capsys.readouterr().err


@pytest.mark.parametrize("fail", [lambda *_: np.empty(1 << 60, np.uint8), lambda *_: b"\xff".decode()])
def test_an_error_that_is_not_made_from_a_message_has_both_classes(fail):
    session = InferenceSession(LOOKUP)
    with mock.patch("fastnorm.onnx.execution.engine.Stage", fail), pytest.raises(InvalidArgument) as caught:
        session.run(None, {"i": np.int64([256])})
    assert isinstance(caught.value, MemoryError | UnicodeDecodeError) and "fastnorm: " in str(caught.value)


def test_a_binding_belongs_to_its_session():
    with one_warning("input 'x'"):
        theirs = InferenceSession(STRINGS)
    ours = InferenceSession(LINEAR)
    copy.copy(ours).run_with_iobinding(bound(ours)[0])
    for session, other in ((ours, InferenceSession(LINEAR)), (ours, theirs), (theirs, ours)):
        with pytest.raises(ValueError, match="the session that created it"):
            session.run_with_iobinding(other.io_binding())


@pytest.mark.parametrize(
    ("source", "kind"), [(b"not a model", InvalidProtobuf), ("nowhere.onnx", NoSuchFile)]
)
def test_errors_in_loading_have_both_classes(source, kind):
    with pytest.raises(kind) as caught:
        InferenceSession(source)
    assert isinstance(caught.value, ValueError | FileNotFoundError) and "[ONNXRuntimeError]" in str(
        caught.value
    )
    twin = pickle.loads(pickle.dumps(caught.value))
    assert type(twin) is type(caught.value) and str(twin) == str(caught.value)


def test_errors_in_running_have_both_classes_and_load_the_model_once_at_most():
    session, stop = InferenceSession(LOOKUP), onnxruntime.RunOptions()
    stop.terminate = True
    with mock.patch.object(Recipe, "session", autospec=True, side_effect=Recipe.session) as loads:
        for feed, kind in (({"i": X}, TypeError), ({}, ValueError), ({"i": np.int64([[1]])}, ValueError)):
            with pytest.raises(InvalidArgument) as caught:
                session.run(None, feed)
            assert isinstance(caught.value, kind)
        with pytest.raises(Fail):
            session.run(None, {"i": np.int64([1])}, stop)
        assert not loads.called
        for index in (256, 1000, -300):
            with pytest.raises(InvalidArgument) as caught:
                session.run(None, {"i": np.int64([index])})
            assert isinstance(caught.value, IndexError)
        assert loads.call_count == 1
    assert is_ours(session)
    assert_same_bits(session.run(None, {"i": np.int64([3])})[0], W[3:4])
