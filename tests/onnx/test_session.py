"""InferenceSession and SessionOptions. tests/peers holds them to ONNX Runtime's behaviour."""

import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx_files import model_of
from processes import python

import fastnorm as fn
from fastnorm.onnx import InferenceSession, SessionOptions, load

pytestmark = pytest.mark.filterwarnings("error")
MODEL = model_of(
    "(float[n,?] x, int32 k) => (float[] y, int32 j)", "y = Mul(x, w) j = Neg(k)", w=np.float32(2)
)
MODEL.metadata_props.add(key="character", value="a\nb")
BYTES = MODEL.SerializeToString()
FEED = {"x": np.float32([[1, 2]]), "k": np.array(3, np.int32)}


def results(model, feed=FEED):
    return [output.tolist() for output in model.run(None, feed)]


def listed(arguments):
    return [(argument.name, argument.type, argument.shape) for argument in arguments]


@pytest.mark.parametrize("make", [load, InferenceSession])
def test_the_arguments_have_onnx_runtimes_names(make):
    for model in (make(BYTES), make(path_or_bytes=BYTES)):
        assert results(model) == [[[2, 4]], -3]
    assert model.run(output_names=["j"], input_feed=FEED) == [-3]
    for call in (lambda: make(source=BYTES), lambda: model.run(None, feed=FEED)):
        with pytest.raises(TypeError, match="argument"):
            call()


@pytest.mark.parametrize("make", [load, InferenceSession])
def test_a_model_describes_itself_also_after_pickling(make):
    for model in (make(BYTES), pickle.loads(pickle.dumps(make(BYTES)))):
        model.get_outputs()[0].shape.clear()
        model.get_modelmeta().custom_metadata_map.clear()
        assert listed(model.get_inputs()) == [("x", "tensor(float)", ["n", None]), ("k", "tensor(int32)", [])]
        assert listed(model.get_outputs()) == [
            ("y", "tensor(float)", ["n", None]),
            ("j", "tensor(int32)", []),
        ]
        assert model.get_modelmeta().custom_metadata_map == {"character": "a\nb"}
        assert model.get_providers() == ["CPUExecutionProvider"]


def test_a_pickle_without_a_description_still_gives_its_outputs():
    state = load(BYTES).__getstate__()
    del state["threads"], state["contents"]["output_types"], state["contents"]["metadata"]
    model = object.__new__(fn.onnx.Model)
    model.__setstate__(state)
    assert listed(model.get_outputs()) == listed(load(BYTES).get_outputs())
    assert model.get_modelmeta().custom_metadata_map == {}


def test_lists_and_numbers_take_the_inputs_dtype_but_arrays_do_not():
    session = InferenceSession(BYTES)
    assert results(session, {"x": [[1, 0.25]], "k": 3}) == [[[2, 0.5]], -3]
    assert results(session, {"x": [np.ones(2)], "k": [3]}) == [[[2, 2]], [-3]]
    for wrong in ({"k": 1.5}, {"k": [2**40]}, {"k": np.nan}, {"x": np.ones((1, 2))}, {"x": [["a"]]}):
        with pytest.raises(TypeError, match=r"input '.' must"):
            session.run(None, FEED | wrong)
    for wrong in ({"k": [1, 2]}, {"x": [[1], [1, 2]]}):
        with pytest.raises(ValueError, match=r"input '.'"):
            session.run(None, FEED | wrong)


def test_run_options():
    session = InferenceSession(BYTES)
    assert session.run(["j"], FEED, SimpleNamespace(terminate=False)) == [-3]
    with pytest.raises(RuntimeError, match="terminate"):
        session.run(None, FEED, SimpleNamespace(terminate=True))
    with pytest.raises(TypeError, match="RunOptions"):
        session.run(None, FEED, {})


def test_what_is_not_honoured_is_named():
    options = SessionOptions(enable_profiling=True, optimized_model_filepath="a.onnx")
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.warns(UserWarning) as caught:
        InferenceSession(BYTES, options, [("CUDAExecutionProvider", {})], precison="high")
    for name in ("CUDA", "enable_profiling", "optimized_model_filepath", "denormal", "precison"):
        assert name in str(caught[0].message) and caught[0].filename == __file__
    with pytest.warns(UserWarning, match="Dml"):
        InferenceSession(BYTES).set_providers(["DmlExecutionProvider"])


def test_what_only_tunes_onnx_runtime_is_taken_quietly():
    options = SessionOptions(inter_op_num_threads=4, enable_cpu_mem_arena=False)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    with warnings.catch_warnings(record=True) as caught:
        InferenceSession(BYTES, options, ("CPUExecutionProvider",), [{"a": 1}], disabled_optimizers=["a"])
    assert not caught


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"sess_options": ["CPUExecutionProvider"]}, TypeError),
        ({"sess_options": SessionOptions(1.5)}, TypeError),
        ({"providers": [3]}, ValueError),
        ({"providers": ["CPUExecutionProvider"], "provider_options": []}, ValueError),
        ({"precision": "low"}, ValueError),
    ],
)
def test_bad_arguments(arguments, error):
    with pytest.raises(error, match="must"):
        InferenceSession(BYTES, **arguments)


def test_options_replace_a_weight_and_fix_a_length():
    options = SessionOptions()
    options.add_initializer("w", np.float32(5))
    options.add_initializer("of another model", np.float32(7))
    options.add_free_dimension_override_by_name("n", 1)
    session = InferenceSession(BYTES, options)
    assert results(session)[0] == [[5, 10]] and session.get_inputs()[0].shape == [1, None]
    with pytest.raises(ValueError, match="must have shape"):
        session.run(None, FEED | {"x": [[1], [2]]})
    options.add_initializer("w", np.ones(2, np.float32))
    with pytest.raises(ValueError, match="no weight 'w'"):
        InferenceSession(BYTES, options)


def test_each_session_has_its_own_thread_count():
    fn.set_num_threads(3)
    together = Barrier(4, timeout=60)

    def counts(threads):
        seen = []

        class Witness:
            def __array__(self, dtype=None, copy=None):
                together.wait()
                seen.append(fn.get_num_threads())
                together.wait()
                return FEED["x"]

        session = pickle.loads(pickle.dumps(InferenceSession(BYTES, SessionOptions(threads))))
        with pytest.raises(TypeError):
            session.run(None, {"x": Witness(), "k": 0.5})
        return *seen, fn.get_num_threads()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(counts, (1, 5, 0, -1))) == [(1, 3), (5, 3), (3, 3), (3, 3)]


@pytest.mark.skipif(sys.platform != "linux", reason="uses /proc")
def test_a_session_starts_just_its_threads_and_imports_no_peer():
    model = model_of("(float[n,n] x) => (float[n,n] y)", "y = MatMul(x, x)").SerializeToString()
    source = f"""
        import os, sys, numpy as np
        from fastnorm.onnx import InferenceSession, SessionOptions
        for threads in (1, 4):
            session = InferenceSession({model!r}, SessionOptions(threads))
            before = len(os.listdir("/proc/self/task"))
            session(np.ones((500, 500), "f"))
            print(len(os.listdir("/proc/self/task")) - before)
        print("onnxruntime" in sys.modules)
    """
    assert python(source, FASTNORM_NUM_THREADS="2").split() == ["0", "3", "False"]


@pytest.mark.parametrize("step", ["t = Neg(s)", "places = NonZero(s) t = Gather(s, places)"])
def test_terminate_stops_a_run_that_would_never_end(step):
    class Options:
        reads = 0

        @property
        def terminate(self):
            self.reads += 1
            return self.reads > 3

    body = f"""y = Loop<body = b (int64 i, bool c, float[] s) => (bool go, float[] r) {{
        go = Identity(c) {step} r = Reshape(t, flat) }}>("", k, x)"""
    session = InferenceSession(model_of("(float[4] x, bool k) => (float[] y)", body, flat=[-1]))
    with pytest.raises(RuntimeError, match="terminate"):
        session.run(None, {"x": np.ones(4, np.float32), "k": True}, Options())


def test_the_options_may_name_the_folder_of_the_weights(tmp_path):
    for folder, weight in (("own", 2), ("other", 5)):
        (tmp_path / folder).mkdir()
        model = model_of("() => (float[] y)", "y = Neg(w)", w=np.float32([weight]))
        path = tmp_path / folder / "m.onnx"
        onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    options, path = SessionOptions(), tmp_path / "own/m.onnx"
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(tmp_path / "other"))
    assert [InferenceSession(source, options)() for source in (path, path.read_bytes())] == [-5, -5]


@pytest.mark.parametrize(("version", "count"), [(3, 0), (4, 1)])
def test_initializers_are_overridable_from_the_fourth_version_of_the_ir(version, count):
    model = model_of("(float[1] x, float[1] w) => (float[1] y)", "y = Add(x, w)", 9, w=np.float32([2]))
    model.ir_version = version
    session = InferenceSession(model)
    assert len(session.get_overridable_initializers()) == count and session([1]) == 3


@pytest.mark.parametrize(("last", "shape"), [("b", [4, 7]), ("given", ["h", "w"])])
def test_the_outputs_shape_follows_from_pads_that_constants_give(last, shape):
    body = f"whole = Concat<axis=0>(a, {last}) pads = Abs(whole) y = Pad(x, pads)"
    model = model_of("(float[2, 3] x, int64[2] given) => (float[h, w] y)", body, a=[1, -2], b=[1, 2])
    assert InferenceSession(model).get_outputs()[0].shape == shape
