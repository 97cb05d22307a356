"""fastnorm run replaces its output whole, or not at all."""

import io
import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from arrays import assert_same_bits, normal
from onnx_files import model_of
from processes import run
from systems import IS_WINDOWS, needs_posix

from fastnorm.cli import main

X = normal((30, 4))


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model_of("(float[n,4] x) => (float[] y)", "y = Neg(x)"), "m.onnx")
    np.save("x.npy", X)


@needs_posix
@pytest.mark.parametrize("rows", [30, 30_000], ids=["within a buffer", "large"])
@pytest.mark.parametrize("output", ["x.npy", "old.npz", "new.npy"])
def test_a_full_disk_leaves_every_file_as_it_was(tmp_path, output, rows):
    np.save("x.npy", normal((rows, 4)))
    np.savez("old.npz", y=X)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    source = f"""if True:
        import resource, fastnorm.cli
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
        raise SystemExit(fastnorm.cli.main(["run", "m.onnx", "x.npy", "-o", "{output}"]))"""
    finished = run(sys.executable, "-B", "-c", source)
    assert (finished.returncode, finished.stderr) == (1, f"fastnorm: cannot write {output}: File too large\n")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@needs_posix
def test_a_link_and_the_permissions_stay():
    os.symlink("x.npy", "link.npy")
    os.chmod("x.npy", 0o640)
    assert main(["run", "m.onnx", "x.npy", "-o", "link.npy"]) == 0
    assert os.path.islink("link.npy") and stat.S_IMODE(os.stat("x.npy").st_mode) == 0o640
    assert_same_bits(np.load("x.npy"), -X)


@needs_posix
def test_a_pipe_is_written_to_and_not_replaced():
    os.mkfifo("pipe")
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(Path("pipe").read_bytes)
        assert main(["run", "m.onnx", "x.npy", "-o", "pipe"]) == 0
    assert_same_bits(np.load(io.BytesIO(read.result())), -X)


def test_a_missing_folder_is_named(capsys):
    assert main(["run", "m.onnx", "x.npy", "-o", "none/y.npy"]) == 1
    reason = "" if IS_WINDOWS else "No such file"  # Windows gives it in the user's language
    assert f"cannot write {Path('none/y.npy')}: {reason}" in capsys.readouterr().err
