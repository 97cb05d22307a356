"""Takes one model through the engines. No figure counts unless the results agree with ONNX Runtime's."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..columns import FAST, FASTNORM, ONNXRUNTIME
from ..measure import FAILED, REFUSED, WRONG, Cells, complain, interleaved
from ..model import Column
from ..processes import EngineDied, EngineError, Workers
from ..records import Record, conditions
from .cache import feed_files, path_of
from .catalog import MODELS
from .figures import AS_IT_COMES, DYNAMIC, FAST_TOLERANCE, FIGURES, INT8, INT8_TOLERANCE, REPEATED
from .worker import Outputs

WARM = ("speed", "precision", "int8")  # the figures that share one set of processes and rounds
# Each of these may err by so much, or by a third as much as its peer, whose error is shown but never judged.
ROUGH = {FAST: (FAST_TOLERANCE, AS_IT_COMES), INT8: (INT8_TOLERANCE, DYNAMIC)}


def relative_error(found: Outputs, expected: Outputs) -> float:
    """The worst output's relative L2 error; infinite for other shapes, and NaN if any holds a NaN."""
    if [output.shape for output in found] != [output.shape for output in expected]:
        return np.inf

    def size(array: np.ndarray) -> float:
        return np.sqrt(np.square(array, dtype=np.float64).sum())  # not BLAS, whose threads would then spin

    return float(np.max([size(a - b.astype(np.float64)) / (size(b) or 1) for a, b in zip(found, expected)]))


class Trial:
    """An engine that has once refused the model, failed or been wrong is not asked again."""

    def __init__(self, name: str, threads: int) -> None:
        self._model, self._threads = MODELS[name], threads
        self._path, self._feeds = path_of(name), feed_files(name)
        self._expected: dict[Path, Outputs] = {}
        self._errors: dict[Column, float] = {}  # on the main feed
        self._versions: dict[str, str] = {}
        self._problems: dict[Column, tuple[str, str]] = {}  # the cell, and why

    def rows(self, figures: Sequence[str], rounds: int) -> dict[str, Record]:
        """The model's row in each of these figures that applies to it."""
        rows = {}
        figures = [figure for figure in figures if not (figure == "int8" and self._model.quantized)]
        if warm := [figure for figure in figures if figure in WARM]:
            times = self._warm_rounds(
                [column for figure in warm for column in FIGURES[figure].columns], rounds
            )
            rows = {figure: self._row(figure, times, rounds) for figure in warm}
        for figure, row in rows.items():
            if FIGURES[figure].errors:
                row["errors"] = self._error_cells(FIGURES[figure].columns)
        if others := [
            figure for figure in figures if figure not in WARM and (figure != "new_shapes" or self._feeds[1:])
        ]:
            samples: dict[str, dict[str, list[float]]] = {figure: defaultdict(list) for figure in others}
            for _ in range(rounds):
                for (figure, column), value in self._fresh_round(all_shapes=others != ["start"]).items():
                    if figure in samples:
                        samples[figure][column.title].append(value)
            for figure, found in samples.items():
                medians: Cells = {title: statistics.median(values) for title, values in found.items()}
                rows[figure] = self._row(figure, medians, rounds)
        return rows

    def _row(self, figure: str, cells: Cells, rounds: int) -> Record:
        titles = [column.title for column in FIGURES[figure].columns]
        cells = {title: cells[title] for title in titles if title in cells}
        problems = {
            column.title: problem
            for column in FIGURES[figure].columns
            if (problem := self._problems.get(FASTNORM if column == REPEATED else column))
        }
        return {
            "cells": cells | {title: cell for title, (cell, _) in problems.items()},
            "why": {title: why for title, (_, why) in problems.items() if title != REPEATED.title},
            "rounds": rounds,
            "conditions": conditions(self._threads, self._versions),
        }

    def _error_cells(self, columns: Sequence[Column]) -> Cells:
        """A wrong result shows its error too. What is not finite is given in words, which JSON can hold."""
        cells: Cells = {}
        for column in columns:
            if (error := self._errors.get(column)) is None:
                cells[column.title] = self._problems[column][0]
            else:
                cells[column.title] = (
                    error if np.isfinite(error) else "NaN" if np.isnan(error) else "infinite"
                )
        return cells

    def _warm_rounds(self, columns: Sequence[Column], rounds: int) -> Cells:
        # The oracle starts first, and the rough columns last, since their tolerances rest on their peers'.
        ordered = sorted(dict.fromkeys(columns), key=lambda column: (column != ONNXRUNTIME, column in ROUGH))
        with self._workers() as workers:
            started = self._started(workers, ordered)
            return interleaved(workers, self._model.title, list(started), rounds)

    def _fresh_round(self, all_shapes: bool) -> dict[tuple[str, Column], float]:
        """Only a new process starts cold and has seen no shape. One serves every figure not in WARM."""
        with self._workers() as workers:
            started = self._started(workers, (ONNXRUNTIME, FASTNORM))
            found = defaultdict(float, {("start", column): 1e3 * took for column, took in started.items()})
            unseen = self._feeds[1:] if all_shapes else []
            for feed in unseen:
                for column in started:
                    if times := self._checked(workers, column, feed, "new_shape", feed):
                        found["new_shapes", column] += 1e3 * times[0] / len(unseen)
                        if column == FASTNORM:
                            found["new_shapes", REPEATED] += 1e3 * times[1] / len(unseen)
            for column in started.keys() - self._problems.keys():
                found["memory", column] = workers.call(column, "peak_mib")
            return found

    def _workers(self) -> Workers:
        return Workers(self._threads, module=f"{__package__}.worker")

    def _started(self, workers: Workers, columns: Sequence[Column]) -> dict[Column, float]:
        """The seconds to the first result, of each column that gets it right. The first is the oracle."""
        started, feed = {}, self._feeds[0]
        for column in columns:
            if column not in self._problems:
                self._versions |= workers.call(
                    column, "version"
                )  # a missing engine is an error, not a refusal
            call = "start", self._path, feed, self._threads, column.variant
            if times := self._checked(workers, column, feed, *call):
                started[column] = times[0]
        return started

    def _tolerance(self, column: Column) -> float:
        if column not in ROUGH:
            return self._model.tolerance
        least, peer = ROUGH[column]
        theirs = self._errors.get(peer, 0.0)
        return max(least, theirs / 3 if np.isfinite(theirs) else 0.0, self._model.tolerance)

    def _checked(self, workers: Workers, column: Column, feed: Path, *call: object) -> list[float] | None:
        """The times that come with a worker's results for a feed, if those are right."""
        if column in self._problems:
            return None
        try:
            outputs, *times = workers.call(column, *call)
        except EngineError as error:
            if column == ONNXRUNTIME:
                raise  # nothing can be checked
            why = " ".join(str(error).replace(str(self._path), self._path.name).split())
            problem = FAILED if isinstance(error, EngineDied) else REFUSED, why
        else:
            expected = self._expected.setdefault(feed, outputs)
            distance, tolerance = relative_error(outputs, expected), self._tolerance(column)
            if feed == self._feeds[0]:
                self._errors[column] = distance
            if distance <= tolerance or column in (AS_IT_COMES, DYNAMIC):
                return times
            problem = WRONG, f"error {distance:.1e}, above {tolerance:.1e}"
        self._problems[column] = problem
        complain(self._model.title, column, ": ".join(problem))
        return None
