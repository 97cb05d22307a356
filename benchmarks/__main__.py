"""Time fastnorm beside its peers, checking every result against float64."""

import argparse
import sys
from dataclasses import replace

from . import records, results, tables
from .columns import TORCH
from .model import Suite
from .options import add_names, parsed
from .processes import Workers
from .suites import AVX2_ENV, SUITES, held_to_avx2


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add_names(parser, "--suite", [suite.name for suite in SUITES])
    add_names(parser, "--engine", sorted({column.engine for suite in SUITES for column in suite.columns}))
    parser.add_argument("--match", default="", metavar="TEXT", help="only cases whose name holds this text")
    parser.add_argument("--avx2", action="store_true", help="compare with PyTorch, both held to AVX2")
    options = parsed(parser, "store and render the figures in docs/results")
    if options.write and (options.engine or options.match):
        parser.error("--write stores whole suites, so it cannot go with --engine or --match")
    return options


def select(options: argparse.Namespace) -> dict[str, Suite]:
    """What the options leave of each suite, by the name that --suite takes."""
    selected = {}
    for whole in SUITES:
        if (options.suite and whole.name not in options.suite) or (
            options.avx2 and TORCH not in whole.columns
        ):
            continue
        suite = held_to_avx2(whole) if options.avx2 else whole
        cases = [case for case in suite.cases if options.match in case.name]
        columns = [
            column for column in suite.columns if not options.engine or column.engine in options.engine
        ]
        if cases and columns:
            selected[whole.name] = replace(suite, cases=cases, columns=columns)
    return selected


def ours_failed(suite: Suite, record: records.Record) -> bool:
    ours = [column.title for column in suite.columns if column.engine == "fastnorm"]
    return any(isinstance(cells.get(title), str) for cells in record["ms"].values() for title in ours)


def main() -> None:
    options = parse()
    if not (suites := select(options)):
        sys.exit("No case fits these options.")
    measured, failed = [], []
    with Workers(options.threads, AVX2_ENV if options.avx2 else None) as workers:
        for name, suite in suites.items():
            command = f"python -m benchmarks --suite {name}" + (" --avx2" if options.avx2 else "")
            record = records.run(workers, suite, options.rounds, command)
            print(tables.suite_text(record), end="\n\n", flush=True)
            measured.append(record)
            if ours_failed(suite, record):
                failed.append(name)
            elif options.write:
                results.store({suite.name: record})
    if len(measured) > 1 and len(summary := tables.summary_rows(measured)) > 1:
        print("\n".join(tables.aligned(summary)))
    if failed:
        sys.exit(f"fastnorm failed or was wrong in {', '.join(failed)}; those figures are never stored.")


if __name__ == "__main__":
    main()
