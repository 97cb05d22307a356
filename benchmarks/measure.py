"""Takes a case through the workers: one oracle, a check for each column, then interleaved rounds."""

import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from .columns import FAST
from .model import Case, Column, Job, Metric
from .oracle import as_tuple, oracles
from .processes import EngineError, Workers

WRONG, FAILED, REFUSED = "wrong", "failed", "refused"
# By column title: a figure, or one of those. A column that does not apply to the case is absent.
Cells = dict[str, float | str]


class _Mapped:
    """An array in a file. It unpickles as a read-only map, which spares a copy through each pipe."""

    def __init__(self, array: np.ndarray, path: Path) -> None:
        np.ascontiguousarray(array).tofile(path)
        self._arguments = str(path), array.dtype, "r", 0, array.shape

    def __reduce__(self) -> tuple[object, ...]:
        return np.memmap, self._arguments


def complain(name: str, column: Column, problem: object) -> None:
    print(f"! {column.title}, {name}: {problem}", file=sys.stderr)


def _tolerance(case: Case, column: Column) -> float:
    return max(case.tolerance, column.tolerance)


def errors(workers: Workers, case: Case, columns: Sequence[Column], metric: Metric = "peak") -> Cells:
    """Load the case into each column's worker, and give the errors against the oracle."""
    cells: Cells = {}
    # One BLAS thread, or this process's pool would still spin when the first round starts.
    with threadpool_limits(1), tempfile.TemporaryDirectory() as folder:
        inputs = case.inputs(np.random.default_rng(0))
        exact = as_tuple((case.oracle or getattr(oracles, case.op))(**inputs, **case.options))
        arrays = {
            name: _Mapped(array, Path(folder, f"in{i}")) for i, (name, array) in enumerate(inputs.items())
        }
        expected = tuple(_Mapped(array, Path(folder, f"out{i}")) for i, array in enumerate(exact))
        for column in columns:
            job = Job(case.op, arrays, case.options, expected, case.flops, column, workers.threads)
            try:
                if (error := workers.call(column, "load", job, metric, _tolerance(case, column))) is not None:
                    cells[column.title] = error
            except EngineError as problem:
                complain(case.name, column, problem)
                refused = (
                    column == FAST and str(problem).startswith("ValueError") and "precision" in str(problem)
                )
                cells[column.title] = REFUSED if refused else FAILED
    return cells


def times(workers: Workers, case: Case, columns: Sequence[Column], rounds: int) -> Cells:
    """The best median, in milliseconds, of each column whose result is right."""
    cells = errors(workers, case, columns)
    right = []
    for column in columns:
        error = cells.get(column.title, FAILED)
        if isinstance(error, str):
            continue
        if error <= (tolerance := _tolerance(case, column)):
            right.append(column)
        else:
            complain(case.name, column, f"error {error:.1e}, above {tolerance:.0e}")
            cells[column.title] = WRONG
    return cells | interleaved(workers, case.name, right, rounds)


def interleaved(workers: Workers, name: str, columns: Sequence[Column], rounds: int) -> Cells:
    """The best median, in milliseconds, of what each column's worker has loaded."""
    cells: Cells = {}
    medians: dict[Column, list[float]] = {column: [] for column in columns}
    for _ in range(rounds):
        for column in list(medians):
            try:
                medians[column].append(1e3 * workers.call(column, "time"))
            except EngineError as problem:
                complain(name, column, problem)
                cells[column.title] = FAILED
                del medians[column]
    return cells | {column.title: min(found) for column, found in medians.items()}


def versions(workers: Workers, columns: Iterable[Column], rows: Iterable[Cells]) -> dict[str, str]:
    """The versions of the engines that gave a figure."""
    measured = {title for cells in rows for title, cell in cells.items() if not isinstance(cell, str)}
    found: dict[str, str] = {}
    for column in columns:
        if column.title in measured:
            found = workers.call(column, "version") | found  # an engine's first column is its default set-up
    return dict(sorted(found.items(), key=lambda item: item[0].lower()))
