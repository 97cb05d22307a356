"""Our session takes what ONNX Runtime's takes, and tells what it tells."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_files import model_of

from fastnorm.onnx import InferenceSession, SessionOptions

pytestmark = pytest.mark.filterwarnings("error")
FEED = {"x": [[[1, -2, 3]]], "k": np.array(1), "u": [True, False]}


@pytest.fixture
def path(tmp_path):
    model = model_of(
        "(float[n,?,3] x, int64 k, bool[] u, float[2] w)"
        " => (float[] y, int64 j, bool[] v, float[?] r, float[a,b,c] z, float16[?,?] h)",
        "y = Relu(x) j = Neg(k) v = Not(u) r = Relu(w) z = MatMul(x, m) f = Reshape(x, s) h = Cast<to=10>(f)",
        w=np.float32([1, 2]),
        m=np.ones((3, 50), np.float32),
        s=np.int64([-1, 3]),
    )
    model.graph.output.add(name="f")
    model.producer_name, model.domain, model.doc_string, model.graph.doc_string = "abcd"
    model.metadata_props.add(key="classes", value="cat\ndog")
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def told(session):
    lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    names = [name for name in dir(onnxruntime.ModelMetadata) if not name.startswith("_")]
    return (
        [[(argument.name, argument.type, argument.shape) for argument in arguments] for arguments in lists],
        {name: getattr(session.get_modelmeta(), name) for name in names},
        session.get_providers(),
        session.get_provider_options(),
    )


@pytest.mark.parametrize("version", [None, 7])
def test_both_tell_the_same(path, version):
    model = onnx.load(path)
    model.MergeFrom(onnx.ModelProto(model_version=version))
    onnx.save(model, path)
    expected = told(onnxruntime.InferenceSession(path))
    for source in (path, str(path), path.read_bytes()):
        assert told(InferenceSession(source)) == expected


@pytest.mark.parametrize("names", [None, [], ("z", "j"), ["j", "j"]])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"k": [4]},
        {"w": np.float32([3, 4])},
        {"x": onnxruntime.OrtValue.ortvalue_from_numpy(np.ones((2, 1, 3), "f"))},
    ],
)
def test_both_take_the_same_calls(path, names, changes):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 4
    providers = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
    found, expected = (
        kind(path_or_bytes=path, sess_options=options, providers=providers).run(
            output_names=names, input_feed=FEED | changes, run_options=onnxruntime.RunOptions()
        )
        for kind in (InferenceSession, onnxruntime.InferenceSession)
    )
    for result, reference in zip(found, expected, strict=True):
        np.testing.assert_array_equal(result, reference, strict=True)


def test_our_options_have_the_attributes_and_defaults_of_theirs():
    theirs = onnxruntime.SessionOptions()
    for name in (name for name in SessionOptions.__slots__ if not name.startswith("_")):
        default = getattr(theirs, name)
        assert getattr(default, "value", default) == getattr(SessionOptions(), name), name


def test_their_options_are_read(path):
    assert InferenceSession(path, None, onnxruntime.get_available_providers()).get_providers()
    options, run_options = onnxruntime.SessionOptions(), onnxruntime.RunOptions()
    options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    run_options.terminate = True
    with pytest.warns(UserWarning, match="enable_gelu_approximation"):
        session = InferenceSession(path, options)
    with pytest.raises(RuntimeError, match="terminate"):
        session.run(None, FEED, run_options)


def test_it_has_what_libraries_use_beyond_the_documented(path):
    """kokoro-onnx reads the path, and insightface the providers."""

    def used(session):
        session.disable_fallback()
        session.enable_fallback()
        assert session._sess_options.intra_op_num_threads == 0
        return session._model_path, session._providers, session._provider_options, session.end_profiling()

    for source in (path, str(path), path.read_bytes()):
        ours, expected = InferenceSession(source), used(onnxruntime.InferenceSession(source))
        assert used(ours) == used(pickle.loads(pickle.dumps(ours))) == expected
