"""What is given to ONNX Runtime's own option objects is honoured or refused, and never ignored."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_files import model_of

from fastnorm.onnx import InferenceSession

pytestmark = pytest.mark.filterwarnings("error")
value_of = onnxruntime.OrtValue.ortvalue_from_numpy
W, B, NEW_W, NEW_B = np.float32([[1, 2], [10, 20], [3, 4], [30, 40]])
FEED = {"x": np.ones((1, 2), np.float32)}


def affine(inputs=""):
    return model_of(f"(float[n,2] x{inputs}) => (float[n,2] y)", "a = Mul(x, w) y = Add(a, b)", w=W, b=B)


def result(session, *run_options):
    return session.run(None, FEED, *run_options)[0].ravel().tolist()


@pytest.fixture
def options(capfd):
    yield onnxruntime.SessionOptions()
    assert capfd.readouterr() == ("", "")


@pytest.fixture
def external(tmp_path):
    onnx.save(affine(), tmp_path / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    return tmp_path / "m.onnx"


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
def test_an_initializer_takes_the_place_of_the_files(options, level, external):
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    assert result(InferenceSession(external, options)) == [11, 22]
    options.add_initializer("w", weight := value_of(NEW_W))
    options.add_initializer("of another model", weight)
    for source in (affine().SerializeToString(), affine(", float[2] w").SerializeToString(), external):
        session = InferenceSession(source, options)
        assert result(session) == result(pickle.loads(pickle.dumps(session))) == [13, 24]


def test_constants_and_the_weights_of_branches_are_initializers_too(options):
    body = """w = Constant<value = float[2] {1, 2}>()
        y = If<then_branch = t () => (float[] r) <float[2] b = {10, 20}> { r = Add(w, b) },
               else_branch = e () => (float[] r) { r = Neg(w) }>(c)"""
    values = {"w": value_of(NEW_W), "b": value_of(NEW_B)}
    for name, initializer in values.items():
        options.add_initializer(name, initializer)
    assert InferenceSession(model_of("(bool c) => (float[] y)", body), options)(True).tolist() == [33, 44]


@pytest.mark.parametrize(
    ("attribute", "new"),
    [
        ("value_float = 1.0", np.array(5, np.float32)),
        ("value_floats = [1.0, 2.0]", NEW_W),
        ("value_int = 1", np.array(5)),
        ("value_ints = [1, 2]", np.array([5, 6])),
    ],
)
def test_a_constant_of_plain_numbers_is_an_initializer_too(options, attribute, new):
    # ONNX Runtime would fold the Cast with the value in the file.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    body = f"w = Constant<{attribute}>() y = Cast<to=1>(w)"
    model = model_of("() => (float[] y)", body).SerializeToString()
    options.add_initializer("w", weight := value_of(new))
    for kind in (InferenceSession, onnxruntime.InferenceSession):
        assert kind(model, options).run(None, {})[0].tolist() == new.tolist()
    del weight


def test_a_session_keeps_its_own_copy_of_an_initializer(options):
    options.add_initializer("w", weight := value_of(array := NEW_W.copy()))
    session = InferenceSession(affine(), options)
    array[:] = 0
    assert result(session) == [13, 24]
    del weight


def test_a_large_initializer_of_bfloat16(options):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
    model = model_of("() => (float[] y)", "y = Cast<to=1>(w)", w=np.zeros(1 << 20, dtype))
    bits = np.ones(1 << 20, dtype).view(np.uint16)
    weight = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    options.add_initializer("w", weight)
    assert (InferenceSession(model, options)() == 1).all()


@pytest.mark.parametrize("wrong", [np.ones(3, np.float32), np.ones(2, np.int32)])
def test_an_initializer_that_does_not_fit_is_refused(options, wrong):
    options.add_initializer("w", weight := value_of(wrong))
    with pytest.raises(ValueError, match=r"no weight 'w'|sess_options"):
        InferenceSession(affine(), options)
    del weight


@pytest.mark.parametrize(("names", "expected"), [("w", [13, 24]), ("b", [31, 42]), ("wb", [33, 44])])
def test_external_initializers(options, external, names, expected):
    values = [value_of({"w": NEW_W, "b": NEW_B}[name]) for name in names]
    options.add_external_initializers(list(names), values)
    assert result(InferenceSession(external, options)) == expected
    if len(names) == 2:
        assert result(InferenceSession(external.read_bytes(), options)) == expected
    with pytest.raises(ValueError, match="refuses the sess_options"):
        InferenceSession(affine(), options)


def test_external_files_in_memory(options, external):
    data = np.concatenate([NEW_W, NEW_B]).tobytes()
    options.add_external_initializers_from_files_in_memory(["data"], [data], [len(data)])
    for source in (external, external.read_bytes()):
        assert result(InferenceSession(source, options)) == [33, 44]


def test_a_file_in_memory_that_is_too_short_is_refused(options, external):
    options.add_external_initializers_from_files_in_memory(["data"], [data := bytes(9)], [len(data)])
    with pytest.raises(ValueError, match="refuses the sess_options"):
        InferenceSession(external, options)


def test_no_weights_are_taken_from_the_working_directory(options, external, monkeypatch):
    (elsewhere := external.parent / "elsewhere").mkdir()
    (elsewhere / "data").write_bytes(bytes(16))
    monkeypatch.chdir(elsewhere)
    assert result(InferenceSession(external, options)) == [11, 22]


def test_dimension_overrides(options):
    model = model_of("(float[n,m,k,?] x) => (float[n,m,k,?] y)", "y = Neg(x)")
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
    options.add_free_dimension_override_by_name("n", 3)
    options.add_free_dimension_override_by_denotation("DATA_CHANNEL", 4)
    session = InferenceSession(model, options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [3, 4, "k", None]
    with pytest.raises(ValueError, match="must have shape"):
        session(np.ones((2, 4, 1, 1), np.float32))


def test_the_options_and_their_files_are_left_alone(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(onnxruntime, "InferenceSession", InferenceSession)
    options.enable_profiling, options.optimized_model_filepath = True, "optimized.onnx"
    with pytest.warns(UserWarning, match="enable_profiling, optimized_model_filepath"):
        assert result(onnxruntime.InferenceSession(affine(), options)) == [11, 22]
    assert options.enable_profiling and options.optimized_model_filepath == "optimized.onnx"
    assert options.log_severity_level == -1 and not list(tmp_path.iterdir())


def test_lora_adapters(tmp_path):
    written, adapter = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter()
    written.set_parameters({"w": (weight := value_of(NEW_W))})
    written.export_adapter(str(tmp_path / "a.onnx_adapter"))
    adapter.Load(str(tmp_path / "a.onnx_adapter"))
    del weight
    model, run_options = affine(", float[?] w").SerializeToString(), onnxruntime.RunOptions()
    sessions = InferenceSession(model), onnxruntime.InferenceSession(model)
    assert [result(session, run_options) for session in sessions] == [[11, 22]] * 2
    run_options.add_active_adapter(adapter)
    assert [result(session, run_options) for session in sessions] == [[13, 24]] * 2
    assert result(sessions[0]) == result(pickle.loads(pickle.dumps(sessions[0]))) == [11, 22]
    with pytest.raises(ValueError, match=r"refuses the run_options.*\bw\b"):
        result(InferenceSession(affine()), run_options)
