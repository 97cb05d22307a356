"""Time every public call beside PyTorch, or OpenCV for photographs. Each result is checked first."""

import argparse
import itertools
import statistics
import sys

from .. import results, tables
from ..columns import FASTNORM
from ..measure import interleaved
from ..model import Column
from ..models.measure import relative_error
from ..options import parsed
from ..processes import Workers
from ..records import Record, conditions
from .catalog import CALLS, DTYPES, SIZES

PEER = Column("peer", "peer")
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}
# OpenCV's area filter is not the triangle that Pillow and fastnorm use.
PHOTO_TOLERANCE = 2e-2
Case = tuple[str, str, str]  # the call, the size and the dtype


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calls", description=__doc__)
    parser.add_argument(
        "--match",
        default="",
        metavar="TEXT",
        help="only cases whose 'call size dtype' holds every word of this",
    )
    options = parsed(parser, "replace calls.rst in docs/results")
    if options.write and options.match:
        parser.error("--write stores the whole table, so it cannot go with --match")
    return options


def measured(workers: Workers, case: Case, rounds: int) -> float | None:
    """The peer's time over ours, or None if the peer lacks the case."""
    if (expected := workers.call(PEER, "start", *case)) is None:
        return None
    error = relative_error([workers.call(FASTNORM, "start", *case)], [expected])
    if not error <= (PHOTO_TOLERANCE if "resize_image" in case[0] else TOLERANCES[case[2]]):
        sys.exit(f"{' '.join(case)}: the result differs from the peer's by {error:.1e}.")
    cells = interleaved(workers, " ".join(case), (PEER, FASTNORM), rounds)
    theirs, ours = (1e3 * float(cells[column.title]) for column in (PEER, FASTNORM))
    print(f"{' '.join(case):56}{theirs:10.1f} us {ours:10.1f} us {theirs / ours:7.2f}x", flush=True)
    return theirs / ours


def summary(ratios: dict[Case, float]) -> tables.Rows:
    def mean(size: str, dtype: str) -> str:
        found = [ratio for case, ratio in ratios.items() if case[1:] == (size, dtype)]
        return f"{statistics.geometric_mean(found):.2f}x" if found else "n/a"

    return [
        ["size", *DTYPES, "uint8"],
        *([size, *(mean(size, dtype) for dtype in (*DTYPES, "uint8"))] for size in SIZES),
    ]


def verdict(ratios: dict[Case, float]) -> str:
    lost = sum(ratio < 1 for ratio in ratios.values())
    return (
        f"Over {len(ratios)} cases the geometric mean is {statistics.geometric_mean(ratios.values()):.2f}x. "
        f"{lost} are lost, and the worst is {min(ratios.values()):.2f}x."
    )


def losses(ratios: dict[Case, float]) -> str:
    lost = [(case, ratio) for case, ratio in ratios.items() if ratio < 1]
    return "\n".join(
        f"- {name}: {'; '.join(f'{size} {dtype} {ratio:.2f}x' for (_, size, dtype), ratio in cases)}."
        for name, cases in itertools.groupby(lost, lambda item: item[0][0])
    )


def page(ratios: dict[Case, float], record: Record, rounds: int) -> str:
    method = (
        f"Each figure is the peer's time over fastnorm's, from the best median of {rounds} rounds, on "
        "contiguous inputs. Cases that PyTorch lacks in a half type are left out. "
        f"{tables.provenance(record)} Command: ``python -m benchmarks.calls``."
    )
    return tables.rst(tables.rst_table(summary(ratios)), verdict(ratios), losses(ratios), method)


def main() -> None:
    options = parse()
    every = ((name, size, dtype) for name, call in CALLS.items() for size in SIZES for dtype in call.dtypes)
    cases = [case for case in every if all(word in " ".join(case) for word in options.match.split())]
    with Workers(options.threads, module=f"{__package__}.worker") as workers:
        ratios = {case: ratio for case in cases if (ratio := measured(workers, case, options.rounds))}
        versions = workers.call(FASTNORM, "version") | workers.call(PEER, "version")
    if not ratios:
        sys.exit("No case fits these options.")
    print(*tables.aligned(summary(ratios)), verdict(ratios), sep="\n")
    if options.write:
        results.write("calls.rst", page(ratios, conditions(options.threads, versions), options.rounds))


if __name__ == "__main__":
    main()
