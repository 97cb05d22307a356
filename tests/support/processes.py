"""Running Python in a fresh process, for what happens at import and for what could hang or crash."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from systems import IS_WINDOWS

TUNING_PREFIXES = ("FASTNORM_", "OMP_", "GOMP_", "KMP_", "OPENBLAS_")
IS_SANITIZED = "asan" in os.getenv("LD_PRELOAD", "")
measures_memory = pytest.mark.skipif(
    sys.platform != "linux" or IS_SANITIZED,
    reason="reads /proc, and needs the real malloc",
)
# The start of a source for `python`.
MEGABYTES = """
        import re, resource, numpy as np, fastnorm as fn
        def megabytes(kind):
            return int(re.search(kind + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
"""


def run(*command, timeout=60, **variables):
    """Run a command with no tuning variables but those given. A hang fails the test."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(TUNING_PREFIXES)}
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])
    )
    with subprocess.Popen(
        command,
        env=environment | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        creationflags=subprocess.CREATE_NO_WINDOW if IS_WINDOWS else 0,
    ) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            # Any children that it started go too.
            if IS_WINDOWS:
                subprocess.run(["taskkill", "/f", "/t", "/pid", str(process.pid)])
                process.kill()
            else:
                os.killpg(process.pid, signal.SIGKILL)
            pytest.fail(f"still running after {timeout} seconds: {process.communicate()}")
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def output_of(*command, **options):
    """What a command prints; it must succeed."""
    finished = run(*command, **options)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()


def python(source, **options):
    return output_of(sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(source), **options)


def import_error(**variables):
    """The last line of the error that importing fastnorm raises with these variables."""
    finished = run(sys.executable, "-c", "import fastnorm", **variables)
    assert finished.returncode == 1, finished.stderr
    return finished.stderr.splitlines()[-1]
