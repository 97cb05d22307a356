"""The options that the benchmarks' commands share."""

import argparse
from collections.abc import Collection

from .processes import available_cpus


def add_names(
    parser: argparse.ArgumentParser, flag: str, choices: Collection[str], default: str = "all"
) -> None:
    text = f"any of {', '.join(choices)} (default: {default})"
    parser.add_argument(flag, nargs="+", action="extend", choices=choices, metavar="NAME", help=text)


def parsed(parser: argparse.ArgumentParser, writing: str = "") -> argparse.Namespace:
    """With --rounds and --threads, and with --write if `writing` says what that does."""
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="for each figure (default: 5)")
    parser.add_argument("--threads", type=int, default=available_cpus(), metavar="N", help="for every engine")
    if writing:
        parser.add_argument("--write", action="store_true", help=writing)
    options = parser.parse_args()
    if options.rounds < 1 or options.threads < 1:
        parser.error("--rounds and --threads must be at least 1")
    return options
