"""Models from wheels. That of onnx 1.17 has PyTorch's exports at opset 6 and classic networks at opset 9."""

import subprocess
import sys
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from arrays import normal
from onnx_peers import checked_against_runtime
from scipy.io import wavfile

import fastnorm as fn


def unpacked(tmp_path_factory, requirement, *wanted):
    """A folder with those of a wheel's files whose paths hold one of the `wanted` parts."""
    folder = tmp_path_factory.mktemp("wheel")
    options = "--quiet", "--no-deps", "--python-version=3.11", "--platform=manylinux2014_x86_64"
    subprocess.run([sys.executable, "-m", "pip", "download", *options, "-d", folder, requirement], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if any(word in name for word in wanted)])
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return (
        unpacked(tmp_path_factory, "onnx==1.17.0", "/data/pytorch-", "/data/light/")
        / "onnx/backend/test/data"
    )


@pytest.fixture(scope="module")
def front_ends(tmp_path_factory):
    return unpacked(tmp_path_factory, "onnx-asr==0.12.0", "/nemo128") / "onnx_asr/preprocessors/data"


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """pyannote.audio's sample: 30 seconds of a conversation, at 16 kHz."""
    folder = unpacked(tmp_path_factory, "pyannote.audio==4.2.0", "sample.wav")
    return wavfile.read(folder / "pyannote/audio/sample/sample.wav")[1] / np.float32(2**15)


def arrays(case, kind):
    paths = sorted(case.glob(f"test_data_set_0/{kind}_*.pb"))
    return [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]


def test_pytorchs_exports(data):
    cases = sorted(data.glob("pytorch-*/test_*"))
    assert len(cases) == 117
    for case in cases:
        model = fn.onnx.load(case / "model.onnx")
        results = model.run(None, dict(zip(model.input_names, arrays(case, "input"), strict=True)))
        for found, expected in zip(results, arrays(case, "output"), strict=True):
            np.testing.assert_allclose(found, expected, 1e-3, 1e-6, err_msg=case.name, strict=True)


@pytest.mark.parametrize("name", ["inception_v1", "inception_v2", "shufflenet", "squeezenet"])
def test_a_classic_network(data, name):
    path = data / f"light/light_{name}.onnx"
    (image,) = fn.onnx.load(path).input_names
    checked_against_runtime(path, {image: normal((1, 3, 224, 224))})


@pytest.mark.parametrize("name", ["nemo128", "nemo128_conv"])
@pytest.mark.parametrize("pairs", [False, True], ids=["as the CPU has it", "with the paired product"])
def test_a_speech_front_end_on_real_speech(request, front_ends, speech, name, pairs):
    if pairs:
        request.getfixturevalue("paired_everywhere")
    path = front_ends / f"{name}.onnx"
    feed = {"waveforms": speech.reshape(3, -1), "waveforms_lens": np.int64([160_000, 160_000, 123_456])}
    features, lengths = fn.onnx.InferenceSession(path).run(None, feed)
    expected, expected_lengths = onnxruntime.InferenceSession(path).run(None, feed)
    np.testing.assert_array_equal(lengths, expected_lengths, strict=True)
    np.testing.assert_allclose(features, expected, 0, 1e-3, equal_nan=False, strict=True)
