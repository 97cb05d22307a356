"""The ``fastnorm`` command."""

import argparse
from collections.abc import Sequence

from fastnorm import _demo
from fastnorm.runtime import runtime_info


def _info(_: argparse.Namespace) -> None:
    for key, value in runtime_info().items():
        print(f"{key}: {', '.join(value) if isinstance(value, tuple) else value}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fastnorm", description="Fast CPU kernels for neural networks.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="print the instruction set and threads in use").set_defaults(run=_info)
    demo = commands.add_parser("demo", help="check and time three kernels beside plain NumPy")
    demo.set_defaults(run=lambda _: _demo.run())
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    arguments.run(arguments)
    return 0
