"""Hands this process's place to another program."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence


def become_command(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Run the command as if the caller had started it. Only Windows returns, with its exit status."""
    sys.stdout.flush()
    sys.stderr.flush()
    if sys.platform == "win32":
        # Windows cannot replace a process. The child gets Ctrl-C too, and decides what it means.
        for interrupt in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(interrupt, lambda *_: None)
        # Unlike a shell, CreateProcess would look beside this Python before it looks on the PATH.
        program = shutil.which(command[0]) or command[0]
        status = subprocess.call([program, *command[1:]], env=environment)
        return status - (status >> 31 << 32)  # sys.exit takes it as a signed number
    # Python ignores these two, and the command would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execvpe(command[0], list(command), environment)
