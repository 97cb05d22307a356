"""What the tests need of the operating system, and marks for those that need POSIX."""

import ctypes
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

IS_WINDOWS = sys.platform == "win32"


def _can_make_links():
    """Windows lets only some users make one, and Wine only pretends to."""
    with tempfile.TemporaryDirectory() as folder, suppress(OSError):
        (link := Path(folder, "link")).symlink_to(folder)
        return link.is_symlink()
    return False


needs_posix = pytest.mark.skipif(IS_WINDOWS, reason="uses POSIX's signals, limits, modes or pipes")
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork on this platform")
needs_links = pytest.mark.skipif(IS_WINDOWS and not _can_make_links(), reason="no symbolic links")
needs_openblas = pytest.mark.skipif(
    sys.platform == "darwin", reason="Accelerate has no limit on its threads, and may not survive a fork"
)


def press_ctrl_c():
    """Interrupt each process of this terminal. `processes.run` gives a command one of its own."""
    if IS_WINDOWS:
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # a parent may have turned Ctrl-C off
        os.kill(0, signal.CTRL_C_EVENT)
    else:
        os.killpg(0, signal.SIGINT)


def forbid_access(address, size):
    address, size = ctypes.c_void_p(address), ctypes.c_size_t(size)
    if IS_WINDOWS:
        no_access = 1
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, ctypes.byref(ctypes.c_ulong()))
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0
