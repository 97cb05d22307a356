"""The ``fastnorm`` command."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from fastnorm import __version__
from fastnorm.runtime import runtime_info
from fastnorm.runtime.precision import PRECISIONS

# Each command's function is imported only when it runs, because the onnx package is optional.
_COMMANDS = {
    "exec": ("launcher.run", "run any command with its ONNX Runtime sessions switched to fastnorm"),
    "bench": ("bench.run", "time an ONNX model in each precision, beside ONNX Runtime"),
    "run": ("models.run", "run an ONNX model on arrays from a file"),
    "explain": ("models.explain", "print the plan for an ONNX model"),
    "profile": ("models.profile", "time each operator and step of an ONNX model"),
    "demo": ("demo.run", "check and time three kernels and a small built-in network"),
    "info": (".info", "print the instruction set and threads in use"),
}
_INPUTS = "an .npy file, or an .npz file of inputs by name"
_PRECISIONS = "high: plain sums only; fast: 16-bit products; int8: 8-bit products in large layers"
_INTERRUPTED = 130


def info(_: argparse.Namespace) -> None:
    for key, value in runtime_info().items():
        print(f"{key}: {', '.join(value) if isinstance(value, tuple) else value}")


def mebibytes(text: str) -> int:
    return int(text) << 20


def _add_model_arguments(command: argparse.ArgumentParser, name: str) -> None:
    command.add_argument("model", metavar="MODEL", type=Path, help="an .onnx file")
    if name == "run":
        command.add_argument("input", metavar="INPUT", type=Path, help=_INPUTS)
        command.add_argument(
            "-o", "--output", type=Path, required=True, help="an .npy file, or .npz for several"
        )
    else:
        command.add_argument(
            "input", metavar="INPUT", type=Path, nargs="?", help=f"{_INPUTS} (default: made up)"
        )
    command.add_argument(
        "--memory-limit",
        metavar="MIB",
        type=mebibytes,
        help="refuse a larger plan (default: the memory that the process may have)",
    )


def _parser() -> argparse.ArgumentParser:
    # An abbreviation could be found among the words of a command that is not ours.
    parser = argparse.ArgumentParser(
        prog="fastnorm", description="A fast CPU runtime for neural networks.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", dest="command")
    for name, (_, purpose) in _COMMANDS.items():
        command = subparsers.add_parser(name, help=purpose, description=purpose, allow_abbrev=name != "exec")
        if name == "exec":
            command.usage = "fastnorm exec [--precision P] COMMAND [ARG ...]"
            command.add_argument(
                "words", metavar="COMMAND", nargs=argparse.REMAINDER, help="such as: python app.py"
            )
        elif name in ("demo", "info"):
            continue
        else:
            _add_model_arguments(command, name)
        default = None if name == "bench" else "default"
        command.add_argument("--precision", choices=PRECISIONS, default=default, help=_PRECISIONS)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = (parser := _parser()).parse_args(argv)
    if arguments.command is None:
        parser.print_help()
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        # On Windows, the encoding of a pipe or a file lacks most letters that a model's names may have.
        sys.stdout.reconfigure(errors="backslashreplace")
    module, _, function = _COMMANDS[arguments.command][0].partition(".")
    try:
        return getattr(importlib.import_module(f".{module}", __name__), function)(arguments) or 0
    except (ValueError, TypeError, IndexError, OSError, MemoryError, ModuleNotFoundError) as error:
        print(f"fastnorm: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
