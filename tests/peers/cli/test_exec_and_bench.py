"""The commands that need ONNX Runtime."""

import re
import sys

import onnx
import pytest
from arrays import normal
from onnx_files import model_of
from processes import output_of, run

FASTNORM = sys.executable, "-m", "fastnorm"
PROGRAM = """
import importlib.util, multiprocessing, os, sys
os.environ["OMP_NUM_THREADS"] = "1"  # as some libraries do, for PyTorch's sake
importlib.util.find_spec("onnxruntime")

def describe(path):
    assert "fastnorm" not in sys.modules
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
    session = InferenceSession(path)._fastnorm.session
    return session._engine.precision, session._threads

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.map(describe, sys.argv[1:]), describe(sys.argv[1]))
"""


@pytest.fixture
def model(tmp_path):
    linear = model_of("(float[64,256] x) => (float[64,256] y)", "y = MatMul(x, w)", w=normal((256, 256)))
    onnx.save(linear, path := tmp_path / "a modèle.onnx")
    return str(path)


def test_exec_reaches_a_programs_workers(model, tmp_path):
    (script := tmp_path / "app.py").write_text(PROGRAM)
    cores = int(re.search(r"threads: (\d+)", output_of(*FASTNORM, "info"))[1])
    output = output_of(*FASTNORM, "exec", "--precision", "int8", sys.executable, str(script), model)
    assert output == f"{('int8', cores)} {('int8', cores)}"


def test_a_python_without_fastnorm_warns_and_goes_on(model):
    source = (
        "import sys; sys.modules['fastnorm'] = None; import onnxruntime as o; o.InferenceSession(sys.argv[1])"
    )
    finished = run(*FASTNORM, "exec", sys.executable, "-c", source, model)
    assert finished.returncode == 0 and finished.stderr.count("UserWarning: fastnorm leaves") == 1


@pytest.mark.parametrize(("rule", "status"), [("error:::sitecustomize", 0), ("error:fastnorm leaves", 1)])
def test_that_warning_is_an_error_only_by_name(rule, status):
    source = "import sys; sys.modules['fastnorm'] = None; import onnxruntime"
    finished = run(*FASTNORM, "exec", sys.executable, "-W", rule, "-c", source)
    assert finished.returncode == status and "install fastnorm with its onnx extra" in finished.stderr


def test_another_finder_may_ask_all_the_others():
    source = """if True:
        import sys
        sys.meta_path[:0] = [type(finder)() for finder in sys.meta_path if "Watcher" in str(finder)]
        import onnxruntime
        print("fastnorm" in sys.modules)
    """
    assert output_of(*FASTNORM, "exec", sys.executable, "-c", source) == "True"


def test_bench_gives_a_gain_and_an_error_for_each_precision(model):
    finished = run(*FASTNORM, "bench", model, timeout=180)
    theirs = float(re.search(r"ONNX Runtime +([\d.]+) ms", finished.stdout)[1])
    rows = re.findall(r"fastnorm (\w+) +([\d.]+) ms +([\d.]+)x +(\S+)", finished.stdout)
    assert [row[0] for row in rows] == ["high", "default", "fast", "int8"] and "4/5" in finished.stderr
    for (_, ours, gain, error), bound in zip(rows, (1e-6, 1e-5, 1e-3, 3e-2)):
        assert float(gain) == pytest.approx(theirs / float(ours), rel=0.1, abs=0.01) and float(error) < bound
