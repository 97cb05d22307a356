"""fastnorm exec leaves its command as it would be, but for the switch."""

import json
import os
import signal
import subprocess
import sys

import pytest
from processes import output_of, python, run
from systems import needs_posix

EXEC = sys.executable, "-m", "fastnorm", "exec"


@pytest.mark.parametrize("ours", [[], ["--"], ["--precision", "fast"]], ids=str)
def test_arguments_and_the_exit_status_pass_through(ours):
    words = ["--precision", "x", "--", "-h", "--ver", "a b", "", "$HOME", "*", 'é"', "--=1"]
    source = "import sys, json; print(json.dumps(sys.argv[1:])); sys.exit(7)"
    finished = run(*EXEC, *ours, sys.executable, "-c", source, *words)
    assert (finished.returncode, json.loads(finished.stdout)) == (7, words)


def test_a_python_without_onnx_runtime_is_as_it_was():
    source = "import sys; print(ascii(sys.path), sorted(set(sys.modules) - {'sitecustomize'}))"
    assert output_of(*EXEC, *EXEC, sys.executable, "-c", source) == output_of(sys.executable, "-c", source)


def test_the_users_own_sitecustomize_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('first'); MINE = 'mine'")
    source = "import sitecustomize; print(sitecustomize.MINE)"
    path = os.pathsep.join([str(tmp_path), *sys.path])
    assert output_of(*EXEC, sys.executable, "-c", source, PYTHONPATH=path).split() == [
        "first",
        "first",
        "mine",
    ]


@needs_posix
def test_the_command_takes_the_place_of_the_process():
    with subprocess.Popen([*EXEC, "sh", "-c", "echo $$; exec sleep 60"], stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(signal.SIGPIPE)  # which Python ignores
        assert process.wait(30) == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [([], 1, "name a command"), (["nowhere.py"], 127, "try: fastnorm exec python nowhere.py")],
)
def test_a_command_that_cannot_run(words, status, message):
    finished = run(*EXEC, *words)
    assert finished.returncode == status and message in finished.stderr and "Traceback" not in finished.stderr


def test_a_missing_onnx_runtime_is_named():
    output = python("""
        import sys
        sys.modules["onnxruntime"], sys.stderr = None, sys.stdout
        import fastnorm.cli, fastnorm.onnx
        try:
            fastnorm.onnx.install()
        except ModuleNotFoundError as error:
            print(error)
        fastnorm.cli.main(["exec", sys.executable, "-c", "print('it ran')"])
    """)
    first, second, third = output.splitlines()
    assert (
        "ONNX Runtime is not installed" in first and "pip install onnxruntime" in second and third == "it ran"
    )
