"""Runs ``pip install`` with these arguments, and shows how far the build has come, which pip hides."""

import re
import subprocess
import sys

WIDTH = 30


def show(built: int, total: int) -> None:
    filled = WIDTH * built // total
    line = f"[{'#' * filled:{WIDTH}}] {built} of {total} modules"
    if sys.stdout.isatty():
        print(f"\r{line}", end="\n" * (built == total), flush=True)
    elif built % 10 == 0 or built == total:
        print(line, flush=True)


def main() -> int:
    print("Compiling the kernels; this takes a few minutes.", flush=True)
    command = [sys.executable, "-m", "pip", "install", "--verbose", *sys.argv[1:]]
    log = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as pip:
        for line in pip.stdout:
            log.append(line)
            if progress := re.search(rb"fastnorm: built (\d+) of (\d+)", line):
                show(*map(int, progress.groups()))
    if pip.returncode:
        sys.stderr.buffer.writelines([b"\n", *log])
    return pip.returncode


if __name__ == "__main__":
    sys.exit(main())
