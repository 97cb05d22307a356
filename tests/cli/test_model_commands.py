"""fastnorm run, explain and profile."""

import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from arrays import assert_same_bits, normal
from onnx_files import model_of
from systems import needs_posix

from fastnorm.cli import bench, main

X = normal((3, 4))


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model_of("(float[n,4] x) => (float[] y)", "a = Abs(x) y = Sqrt(a)"), "one.onnx")
    onnx.save(
        model_of("(float[n,4] a, float[4] b) => (float[] file, float[] y)", "file = Add(a, b) y = Neg(a)"),
        "two.onnx",
    )
    np.save("x.npy", X)
    np.savez("ab.npz", a=X, b=X[0])


@pytest.mark.parametrize(
    "saved", [X, np.asfortranarray(X), X.astype(">f4")], ids=["plain", "fortran", "swapped"]
)
def test_run_one_array(saved):
    np.save("x.npy", saved)
    assert main(["run", "one.onnx", "x.npy", "-o", "y.npy"]) == 0
    assert_same_bits(np.load("y.npy"), np.sqrt(abs(X)))


def test_run_several_arrays():
    assert main(["run", "two.onnx", "ab.npz", "-o", "out.npz"]) == 0
    with np.load("out.npz") as results:
        assert_same_bits(results["file"], X + X[0])
        assert_same_bits(results["y"], -X)


@needs_posix
def test_an_array_from_a_pipe(tmp_path):
    reading, writing = os.pipe()
    with open(writing, "wb") as pipe:
        pipe.write((tmp_path / "x.npy").read_bytes())
    with open(reading):
        assert main(["run", "one.onnx", f"/dev/fd/{reading}", "-o", "y.npy"]) == 0
    assert_same_bits(np.load("y.npy"), np.sqrt(abs(X)))


def test_an_archive_may_hold_more_than_the_inputs(capsys):
    np.savez("x.npz", x=X, labels=np.array([{}, None]))
    assert main(["run", "one.onnx", "x.npz", "-o", "y.npy"]) == 0
    assert "labels" in capsys.readouterr().err
    assert_same_bits(np.load("y.npy"), np.sqrt(abs(X)))
    np.savez("x.npz", x=np.array([{}, None]))
    assert main(["run", "one.onnx", "x.npz", "-o", "y.npy"]) == 1
    assert "holds Python objects" in capsys.readouterr().err


def test_explain_and_profile(capsys):
    assert main(["explain", "one.onnx"]) == 0
    assert re.match(r"absolute\+sqrt x -> %0 float32\[1, 4\]", capsys.readouterr().out)
    assert main(["profile", "two.onnx", "ab.npz"]) == 0
    shares = re.findall(r"([\d.]+)%  (\w+)", capsys.readouterr().out)
    assert [name for _, name in shares] == ["add", "negative"]
    assert sum(float(share) for share, _ in shares) == pytest.approx(100, abs=0.2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("none.onnx x.npy", "none.onnx"),
        ("x.npy x.npy", "not an ONNX model"),
        ("one.onnx one.onnx", "not an .npy or .npz file"),
        ("one.onnx ab.npz", "no input 'a'"),
        ("two.onnx x.npy", "by name in an .npz"),
        ("two.onnx ab.npz", "name an .npz file"),
        ("one.onnx x.npy --memory-limit 0", "--memory-limit"),
    ],
)
def test_an_error_is_one_line_and_leaves_the_output_alone(arguments, words, capsys, tmp_path):
    (tmp_path / "y.npy").write_text("earlier")
    assert main(["run", *arguments.split(), "-o", "y.npy"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line and (tmp_path / "y.npy").read_text() == "earlier"


def test_damaged_inputs_get_a_message(capsys, tmp_path):
    np.savez_compressed("x.npz", x=normal((200, 4)))
    packed, plain = tmp_path / "x.npz", tmp_path / "x.npy"
    packed.write_bytes(packed.read_bytes()[:56] + b"\xff" * 14 + packed.read_bytes()[70:])
    plain.write_bytes(plain.read_bytes().replace(b"}", b" ", 1))
    for name in ("x.npz", "x.npy"):
        assert main(["run", "one.onnx", name, "-o", "y.npy"]) == 1
        assert "not an .npy or .npz file" in capsys.readouterr().err


def test_bfloat16_is_saved_as_float32():
    onnx.save(model_of("(float[n,4] x) => (bfloat16[] y)", "a = Sign(x) y = Cast<to=16>(a)"), "m.onnx")
    assert main(["run", "m.onnx", "x.npy", "-o", "y.npy"]) == 0
    assert_same_bits(np.load("y.npy"), np.sign(X))


def test_the_ones_for_a_profile_count_against_the_memory_limit(capsys):
    onnx.save(model_of("(float[2000,2000] x) => (float[] y)", "y = Gather(x, i)", i=0), "m.onnx")
    assert main(["profile", "m.onnx", "--memory-limit", "1"]) == 1
    assert "--memory-limit" in capsys.readouterr().err


def test_profile_leads_with_totals_and_names_the_nodes_of_each_step(capsys):
    body = "[first] a = MatMul(x, w) [bias] b = Add(a, c) [relu] r = Relu(b) [second] y = MatMul(r, w)"
    onnx.save(model_of("(float[n,4] x) => (float[] y)", body, w=normal((4, 4)), c=X[0]), "m.onnx")
    assert main(["profile", "m.onnx", "x.npy"]) == 0
    totals, steps = capsys.readouterr().out.split("\n\n")
    assert sum(map(int, re.findall(r"% +(\d+)  \w", totals))) == 2
    assert [re.findall(r"node '(\w+)'", line) for line in steps.splitlines()[2::2]] == [
        ["first", "bias", "relu"],
        ["second"],
    ]


def test_bench_without_onnx_runtime_prints_fastnorm_alone(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert main(["bench", "two.onnx", "ab.npz", "--precision", "fast"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"fastnorm fast +[\d.]+ ms", output) and "pip install onnxruntime" in output
    assert main(["bench", "one.onnx", "ab.npz", "--precision", "fast"]) == 1
    assert "no input 'a'" in capsys.readouterr().err


def test_a_batch_is_taken_to_be_one_on_any_axis(capsys):
    onnx.save(model_of("(float[2,batch,4] x) => (float[] y)", "y = Neg(x)"), "m.onnx")
    assert main(["explain", "m.onnx"]) == 0
    assert "(2, 1, 4)" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("is_ctrl_c", [True, False])
def test_a_bench_that_is_stopped_leaves_no_traceback_and_no_process(is_ctrl_c):
    source = (
        "import signal, sys, fastnorm.cli; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "sys.modules['onnxruntime'] = None; sys.exit(fastnorm.cli.main(['bench', 'one.onnx']))"
    )
    with subprocess.Popen([sys.executable, "-c", source], stderr=subprocess.PIPE, process_group=0) as process:
        assert b"0/4" in process.stderr.readline()
        time.sleep(0.2)  # its child is starting
        os.killpg(process.pid, signal.SIGINT) if is_ctrl_c else process.terminate()
        # The pipe stays open for as long as any child lives.
        assert b"Traceback" not in process.communicate(timeout=60)[1]


def test_a_caches_free_width_is_found_and_the_guesses_are_brief(capsys):
    cache = "float[1,1,{},width]".format
    model = model_of(
        f"(float[1,t,16] q, {cache('past_length')} pk, {cache('past_length')} pv, int32[1] last, "
        f"float[1,t] a, int64[1,t] mask) => (float[] y, {cache('t')} keys, {cache('t')} values)",
        """length = Shape<start=1>(mask)  total = Cast<to=6>(length)  end = Sub(total, last)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>(
            q, q, q, pk, pv, end, total)""",
    )
    onnx.save(model, "m.onnx")
    assert main(["explain", "m.onnx"]) == 0
    notes = capsys.readouterr().err
    assert "'pk' is taken to be (1, 1, 0, 16)" in notes and "1 more" in notes


def test_bench_gives_no_error_for_a_model_that_draws_random_numbers(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr(bench, "_in_new_process", bench._measure)
    onnx.save(model_of("(float[n,4] x) => (float[] y)", "y = RandomNormalLike(x)"), "m.onnx")
    assert main(["bench", "m.onnx"]) == 0
    output = capsys.readouterr().out
    assert "no error can be measured" in output and not re.search(r"\de[-+]\d", output)
