"""The ``fastnorm`` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from fastnorm import __version__
from fastnorm.cli import demo as demos
from fastnorm.runtime import runtime_info
from fastnorm.runtime.precision import PRECISIONS

_MODEL_COMMANDS = {
    "run": "run an ONNX model on arrays from a file",
    "explain": "print the plan for an ONNX model",
    "profile": "time each step of an ONNX model",
}


def _info(_: argparse.Namespace) -> None:
    for key, value in runtime_info().items():
        print(f"{key}: {', '.join(value) if isinstance(value, tuple) else value}")


def _on_model(arguments: argparse.Namespace) -> None:
    # Loaded only now, because the onnx package is optional.
    getattr(importlib.import_module("fastnorm.cli.models"), arguments.command)(arguments)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fastnorm", description="Fast CPU kernels for neural networks.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    commands.add_parser("info", help="print the instruction set and threads in use").set_defaults(run=_info)
    demo = commands.add_parser("demo", help="check and time three kernels beside plain NumPy")
    demo.set_defaults(run=lambda _: demos.run())
    for name, purpose in _MODEL_COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(run=_on_model)
        command.add_argument("model", metavar="MODEL", type=Path, help="an .onnx file")
        inputs = "an .npy file, or an .npz file of inputs by name"
        if name == "run":
            command.add_argument("input", metavar="INPUT", type=Path, help=inputs)
            command.add_argument(
                "-o", "--output", type=Path, required=True, help="an .npy file, or .npz for several"
            )
        else:
            command.add_argument(
                "input", metavar="INPUT", type=Path, nargs="?", help=f"{inputs} (default: ones)"
            )
        command.add_argument(
            "--memory-limit",
            metavar="MIB",
            type=int,
            default=4096,
            help="refuse a larger plan (default: 4096)",
        )
        command.add_argument(
            "--precision",
            choices=PRECISIONS,
            default="default",
            help="high: plain sums only; fast: 16-bit products; int8: 8-bit products in large layers",
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except (ValueError, TypeError, IndexError, OSError, MemoryError, ModuleNotFoundError) as error:
        print(f"fastnorm: {error}", file=sys.stderr)
        return 1
    return 0
