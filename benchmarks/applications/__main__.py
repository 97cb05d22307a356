"""Time real libraries, unedited, as they are and under ``fastnorm exec``, checking every result."""

import argparse
import statistics
import sys

from .. import results, tables
from ..measure import FAILED, WRONG, Cells, complain
from ..model import Column, Ratio
from ..models.measure import relative_error
from ..options import add_names, parsed
from ..processes import EngineError, Workers
from ..records import conditions, ratios_of
from .catalog import APPLICATIONS, Results

THEIRS = Column("ONNX Runtime", "onnxruntime")
OURS = Column("fastnorm exec", "fastnorm", launcher=(sys.executable, "-m", "fastnorm", "exec"))
FIRST = {column: Column(f"{column.title}, from loading", "") for column in (THEIRS, OURS)}
RATIOS = Ratio("a job", OURS, (THEIRS,)), Ratio("from loading", FIRST[OURS], (FIRST[THEIRS],))
TOLERANCE = 5e-4
NOTE = (
    "A job is timed from the text, sound or image that goes in to what comes out, and each has new inputs. "
    '"From loading" is the time to load the model and do a first job; imports are left out. Texts must be '
    "the same, and numbers within a relative error of 5e-4."
)


def agree(found: Results, expected: Results) -> bool:
    if isinstance(expected[0], str):
        return found == expected
    return relative_error(found, expected) <= TOLERANCE


def measured(workers: Workers, name: str, rounds: int) -> Cells:
    times: dict[Column, list[float]] = {THEIRS: [], OURS: []}
    for call in [("start", name), *(("job", number + 1) for number in range(rounds))]:
        expected, milliseconds = workers.call(THEIRS, *call)
        times[THEIRS].append(milliseconds)
        try:
            found, milliseconds = workers.call(OURS, *call)
        except EngineError as error:
            complain(name, OURS, error)
            return {OURS.title: FAILED}
        if not agree(found, expected):
            complain(name, OURS, f"{found!r:.300} is not {expected!r:.300}")
            return {OURS.title: WRONG}
        times[OURS].append(milliseconds)
    jobs: Cells = {column.title: statistics.mean(found[1:]) for column, found in times.items()}
    return jobs | {FIRST[column].title: found[0] for column, found in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.applications", description=__doc__)
    add_names(parser, "--application", APPLICATIONS)
    options, times = parsed(parser, "replace applications.rst in docs/results"), {}
    with Workers(options.threads, module=f"{__package__}.worker") as workers:
        workers.call(Column("fetching", "onnxruntime"), "fetch")
        for name in dict.fromkeys(options.application or APPLICATIONS):
            print(f"{(title := APPLICATIONS[name].title)} ...", file=sys.stderr)
            times[title] = measured(workers, name, options.rounds)
        versions = workers.call(THEIRS, "version")
    record = conditions(options.threads, versions) | {
        "title": "Applications",
        "note": NOTE,
        "command": "python -m benchmarks.applications",
        "rounds": options.rounds,
        "columns": [column.title for column in (THEIRS, OURS, *FIRST.values())],
        "ms": times,
        "ratios": ratios_of(RATIOS, times),
    }
    print(tables.suite_text(record))
    if options.write:
        results.write_page("applications", record, tables.suite_rst(record))
    if failed := [title for title, cells in times.items() if isinstance(cells[OURS.title], str)]:
        sys.exit(f"fastnorm failed or was wrong: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
