"""The models in the onnx 1.17 wheel: PyTorch's exports at opset 6, and the classic networks at opset 9."""

import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from arrays import normal
from onnx_peers import checked_against_runtime

import fastnorm as fn


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    options = "--quiet", "--no-deps", "--python-version=3.11", "--platform=manylinux2014_x86_64"
    subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, "-d", folder, "onnx==1.17.0"], check=True
    )
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wanted = [name for name in wheel.namelist() if "/data/pytorch-" in name or "/data/light/" in name]
        wheel.extractall(folder, wanted)
    return folder / "onnx/backend/test/data"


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
