"""Measure how much of a run is spent outside the kernels, and model the speed-up on many threads."""

import argparse
import datetime
import statistics
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import numpy as np

import fastnorm as fn
from fastnorm.graph.call_arguments import CallArguments
from fastnorm.graph.plan.native import Plan, Timing
from fastnorm.onnx.inspection import step_times

from .. import networks, records, results, tables
from .cache import feeds_of, path_of
from .catalog import MODELS

THREADS = (8, 16, 64)
RUNS = 5
# A run, and its steps' times on a number of threads; 0 stands for a real run.
Subject = tuple[Callable[[], object], Callable[[int], list[Timing]]]


def _model(name: str) -> Subject:
    model, feed = fn.onnx.load(path_of(name)), feeds_of(name)[0]
    return partial(model.run, None, feed), partial(step_times, model, feed)


def _unet() -> Subject:
    compiled = fn.compile(networks.module("U-Net"))
    x = np.random.default_rng(0).standard_normal(networks.SHAPES["U-Net"], np.float32)
    with fn.no_grad():
        plan = compiled._program(CallArguments((x,), {})).plan
    return partial(fn.no_grad()(compiled), x), partial(plan.profile, [x])


def _share_outside_kernels(run: Callable[[], object], profile: Callable[[int], list[Timing]]) -> float:
    """The whole call and its steps are timed in the same run, so that noise cancels."""
    seconds, plain_run, shares = np.zeros(1 << 16), Plan.run, []
    run()

    def timed_run(plan: Plan, arrays: object, budget: object = None, _: None = None, *rest: object) -> object:
        return plain_run(plan, arrays, budget, seconds, *rest)

    with mock.patch.object(Plan, "run", timed_run):
        for _ in range(3 * RUNS):
            seconds.fill(0)
            start = time.perf_counter()
            run()
            whole = time.perf_counter() - start
            shares.append(1 - seconds.sum() / whole)
    steps = profile(0)
    in_numpy = sum(step.seconds for step in steps if step.in_numpy) / sum(step.seconds for step in steps)
    return statistics.median(shares) + in_numpy


def _row(title: str, run: Callable[[], object], profile: Callable[[int], list[Timing]]) -> list[str]:
    share = _share_outside_kernels(run, profile)
    rounds = [[[step.seconds for step in profile(count)] for count in (1, *THREADS)] for _ in range(RUNS)]
    alone, *shared = np.min(rounds, 0).sum(1)
    return [title, f"{share:.1%}", *(f"{alone / seconds:.1f}x" for seconds in shared)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.plans", description=__doc__)
    parser.add_argument("--model", nargs="+", choices=[*MODELS, "unet"], metavar="NAME", help="default: all")
    parser.add_argument("--write", action="store_true", help="render the table in docs/results")
    options = parser.parse_args()
    if options.write and options.model:
        parser.error("--write stores the whole table, so it cannot go with --model")
    rows = [["model", "in NumPy or Python", *(f"{count} threads" for count in THREADS)]]
    for name in options.model or [*MODELS, "unet"]:
        try:
            subject = _unet() if name == "unet" else _model(name)
        except ValueError:  # refused, as the other tables say
            continue
        rows.append(_row("U-Net (seeded)" if name == "unet" else MODELS[name].title, *subject))
    print(*tables.aligned(rows), sep="\n")
    if options.write:
        origin = f"Measured on {datetime.date.today()} on {records.hardware()}. Command: ``{parser.prog}``."
        results.write("plans.rst", tables.rst(tables.rst_table(rows), origin))


if __name__ == "__main__":
    main()
