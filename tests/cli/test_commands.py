"""The `fastnorm` command."""

import importlib.metadata
import re
import sys
import sysconfig
from pathlib import Path

import pytest
from processes import output_of, run

import fastnorm as fn

SCRIPT = [str(Path(sysconfig.get_path("scripts"), "fastnorm"))]
MODULE = [sys.executable, "-m", "fastnorm"]


@pytest.mark.parametrize("command", [SCRIPT, MODULE], ids=["script", "module"])
def test_info_prints_the_runtime(command):
    output = output_of(
        *command, "info", FASTNORM_ISA="baseline", FASTNORM_NUM_THREADS="3", FASTNORM_GEMM="native"
    )
    info = dict(re.split(r": +", line, maxsplit=1) for line in output.splitlines())
    assert (info["isa"], info["threads"], info["gemm"]) == ("baseline", "3", "native")


def test_demo_prints_the_instruction_set_and_small_errors():
    output = output_of(*MODULE, "demo", timeout=300, FASTNORM_ISA="baseline")
    assert "baseline" in output and "fastnorm int8" in output and "fastnorm exec" in output.splitlines()[-1]
    for name in ("conv2d", "layer_norm", "resize"):
        (line,) = (line for line in output.splitlines() if line.startswith(name))
        assert float(re.search(r"\d(\.\d+)?e[-+]\d+", line)[0]) < 1e-3


def test_the_version_is_that_of_the_installed_package():
    assert output_of(*MODULE, "--version") == f"fastnorm {fn.__version__}"
    assert importlib.metadata.version("fastnorm") == fn.__version__


def test_help_lists_the_commands():
    assert {"info", "demo"} <= set(re.findall(r"\w+", output_of(*MODULE, "--help")))


@pytest.mark.parametrize("arguments", [["dance"], ["info", "--loud"]], ids=str)
def test_bad_usage_is_an_error_without_a_traceback(arguments):
    finished = run(*MODULE, *arguments)
    assert finished.returncode == 2
    assert "usage" in finished.stderr and "Traceback" not in finished.stderr


def test_no_command_prints_the_help():
    assert output_of(*MODULE) == output_of(*MODULE, "--help")
