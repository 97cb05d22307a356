"""``fastnorm exec``: runs a command so that every Python that it starts calls `fastnorm.onnx.install`."""

import argparse
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from fastnorm._platform.commands import become_command

_STARTUP = Path(__file__).with_name("startup")
# These are a shell's exit statuses.
_CANNOT_RUN, _NOT_FOUND = 126, 127


def run(arguments: argparse.Namespace) -> int:
    command = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not command:
        raise ValueError("name a command to run, as in: fastnorm exec python app.py")
    # The command may belong to another environment, so it runs all the same.
    if missing := [name for name in ("onnxruntime", "onnx") if find_spec(name) is None]:
        print(
            f"fastnorm: {' and '.join(missing)} {'are' if missing[1:] else 'is'} not installed for "
            f"{sys.executable}, so no session is switched there: pip install {' '.join(missing)}",
            file=sys.stderr,
        )
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])),
        "FASTNORM_EXEC_PRECISION": arguments.precision,
    }
    try:
        return become_command(command, environment)
    except OSError as error:
        is_script = command[0].endswith(".py") and not shutil.which(command[0])
        hint = f"; try: fastnorm exec python {command[0]}" if is_script else ""
        print(f"fastnorm: cannot run {command[0]}: {error.strerror}{hint}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN
