"""What differs most between systems: names outside ASCII, and Ctrl-C."""

import sys

import numpy as np
import onnx
import pytest
from arrays import assert_same_bits, normal
from onnx_files import model_of
from processes import output_of, run

from fastnorm.cli import main

FASTNORM = sys.executable, "-m", "fastnorm"
X, WEIGHT = normal((3,)), normal((100_000, 3))


@pytest.fixture
def model(tmp_path):
    proto = model_of("(float[3] x) => (float[] y)", "y = Add(x, w)", w=WEIGHT)
    proto.graph.node[0].name = "加法"
    (folder := tmp_path / "Zoë's 模型").mkdir()
    weight = proto.graph.initializer[0]
    (folder / "große 权重").write_bytes(WEIGHT.tobytes())
    onnx.external_data_helper.set_external_data(weight, "große 权重")
    weight.ClearField("raw_data")
    (path := folder / "modèle 一.onnx").write_bytes(proto.SerializeToString())
    return path


def test_paths_with_spaces_and_any_letters(model):
    given, result = model.with_name("输入 é.npy"), model.with_name("résultat 二.npy")
    np.save(given, X)
    for _ in ("new", "replaced"):
        assert main(["run", str(model), str(given), "-o", str(result)]) == 0
        assert_same_bits(np.load(result), X + WEIGHT)


def test_a_name_that_the_output_cannot_encode_is_escaped(model):
    """Windows gives a pipe such an encoding."""
    output = output_of(*FASTNORM, "profile", model, PYTHONIOENCODING="cp1252:surrogateescape")
    assert r"\u52a0\u6cd5" in output


def test_under_exec_the_command_decides_what_ctrl_c_means(tmp_path):
    (script := tmp_path / "mon 程序.py").write_text(
        """if True:
        import signal, time, systems
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        try:
            systems.press_ctrl_c()
            time.sleep(30)
        except KeyboardInterrupt:
            time.sleep(0.3)
            print("tidied up")
            raise SystemExit(5)""",
        "utf-8",
    )
    finished = run(*FASTNORM, "exec", sys.executable, script)
    assert (finished.returncode, finished.stdout) == (5, "tidied up\n") and "Traceback" not in finished.stderr
