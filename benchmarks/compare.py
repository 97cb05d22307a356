"""Time real models in this checkout and in another, in one run, to show what a change has cost or gained."""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from .backend.catalog import MODELS as TORCH_MODELS
from .backend.catalog import USUAL
from .columns import FAST, FASTNORM
from .model import Column
from .models.cache import feed_files, path_of
from .models.catalog import MODELS
from .models.measure import relative_error
from .options import add_names, parsed
from .oracle import ROOT
from .processes import Workers

SUITES = {"default": FASTNORM, "fast": FAST, "torch": FASTNORM}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("before", type=Path, help="another checkout, with its kernels built in place")
    add_names(parser, "--suite", SUITES)
    add_names(parser, "--model", MODELS | TORCH_MODELS)
    return parsed(parser)


def _from_folder(column: Column, folder: str) -> Column:
    """The same engine, in a process that takes fastnorm from `folder` and the benchmarks from here."""
    path = ":".join([folder, str(ROOT), *sys.path[1:]])
    return replace(column, title="before", env=(("PYTHONSAFEPATH", "1"), ("PYTHONPATH", path)))


def _cost(workers: Workers, columns: Sequence[Column], rounds: int) -> tuple[float, float]:
    """The milliseconds before, and the time now over that. Each round gives a ratio, since machines drift."""
    pairs = [[workers.call(column, "time") for column in columns] for _ in range(rounds)]
    return 1e3 * statistics.median(old for old, _ in pairs), statistics.median(
        new / old for old, new in pairs
    )


def _costs(suite: str, folder: str, options: argparse.Namespace) -> Iterator[float]:
    catalog, package = (TORCH_MODELS, "backend") if suite == "torch" else (MODELS, "models")
    columns = _from_folder(SUITES[suite], folder), SUITES[suite]
    usual = USUAL if suite == "torch" else catalog
    for name in (name for name in options.model or usual if name in catalog):
        given = (name,)
        if suite != "torch":
            given = path_of(name), feed_files(name)[0], options.threads, SUITES[suite].variant
        with Workers(options.threads, module=f"{__package__}.{package}.worker") as workers:
            (old, old_start), (new, new_start) = (workers.call(column, "start", *given) for column in columns)
            before, cost = _cost(workers, columns, options.rounds)
        print(
            f"{suite:8}{catalog[name].title:52}{before:9.3f} ms {cost:6.3f}x   "
            f"start {new_start / old_start:.2f}x   results differ by {relative_error(new, old):.1e}",
            flush=True,
        )
        yield cost


def main() -> None:
    options = parse()
    if not (package := options.before.resolve() / "fastnorm").is_dir():
        sys.exit(f"{options.before} is not a checkout of fastnorm.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "fastnorm").symlink_to(package)
        for suite in options.suite or SUITES:
            if costs := list(_costs(suite, folder, options)):
                mean = statistics.geometric_mean(costs)
                print(
                    f"{suite}: now takes {mean:.3f} times as long on average, and {max(costs):.3f} at worst\n"
                )


if __name__ == "__main__":
    main()
