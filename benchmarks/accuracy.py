"""Measure errors against float64: fastnorm beside its peers, on hard norm inputs and on convolution."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from . import measure, records, results, tables
from .cases import conv
from .columns import FASTNORM, ONNXRUNTIME, OPENVINO, TORCH
from .model import Arrays, Case, Column, Metric, Suite
from .processes import Workers, available_cpus

PEERS = (TORCH, ONNXRUNTIME, OPENVINO)
ALGORITHMS = tuple(Column(f"fastnorm {name}", "fastnorm", name.lower()) for name in ("Winograd", "direct"))

Values = Callable[[np.random.Generator], np.ndarray]


def hard(
    name: str, values: Values | Sequence[float], op: str = "layer_norm", dtype: DTypeLike = np.float32
) -> Case:
    """A norm of one row, group or channel, with unit weight and no bias."""

    def make(rng: np.random.Generator) -> Arrays:
        row = np.asarray(values(rng) if callable(values) else values, dtype)
        by_row = op in ("layer_norm", "rms_norm")
        weight = np.ones(row.size if by_row else 1, dtype)
        arrays = {"x": row.reshape((1, -1) if by_row else (1, 1, 1, -1)), "weight": weight}
        return arrays if op == "rms_norm" else arrays | {"bias": np.zeros_like(weight)}

    return Case(f"{op}: {name}", op, make, {"num_groups": 1} if op == "group_norm" else {})


def offset_noise(rng: np.random.Generator) -> np.ndarray:
    return 1e6 + rng.standard_normal(4096)


def many_uniform(rng: np.random.Generator) -> np.ndarray:
    return rng.random(32_000_000, np.float32)


NORMS = Suite(
    "accuracy_norms",
    "Errors of norms",
    [
        hard("unit noise, 777 long", lambda rng: rng.standard_normal(777)),
        hard("40000, 40001, 40002, 40003", [40000, 40001, 40002, 40003]),
        *(
            hard("1e6 plus unit noise, 4096 long", offset_noise, op)
            for op in ("layer_norm", "group_norm", "batch_norm_train")
        ),
        *(hard("1e20, -1e20, 1e20, -1e20", [1e20, -1e20] * 2, op) for op in ("layer_norm", "rms_norm")),
        hard("1e30, -1e30, 1e30, -1e30", [1e30, -1e30] * 2),
        hard("1e200, -1e200, 1e200, -1e200 in float64", [1e200, -1e200] * 2, dtype=np.float64),
        hard("256 copies of 1234", [1234] * 256),
        hard("257 copies of 0.1", [0.1] * 257),
        hard("one element", [1234]),
        *(hard("32 million uniform values", many_uniform, op) for op in ("layer_norm", "group_norm")),
        hard("4096 copies of 300 in float16", [300] * 4096, "rms_norm", np.float16),
        hard("4096 zeros in float16", [0] * 4096, "rms_norm", np.float16),
    ],
    (FASTNORM, *PEERS),
    ratios=(),
    note="Each figure is the largest ``|error| / (1 + |exact|)`` against float64, with unit weight, eps 1e-5 "
    "and float32 input unless said. NaN means that the result holds one.",
)

CONVOLUTIONS = Suite(
    "accuracy_conv",
    "Errors of convolution",
    [
        conv(3, 5, (5, 7), batch=2),
        conv(16, 5, (89, 97), batch=2),
        conv(64, 64, (56, 56)),
        conv(256, 256, (14, 14)),
        conv(512, 512, (7, 7)),
        conv(384, 128, (84, 128)),
    ],
    (*ALGORITHMS, *PEERS),
    ratios=(),
    note="Each figure is ``max|error| / max|exact|`` against float64, on normally distributed float32 data.",
)


def show(error: float) -> str:
    return "NaN" if math.isnan(error) else f"{error:.1e}" if error else "0"


def report(workers: Workers, suite: Suite, metric: Metric, write: bool) -> None:
    rows = {case.name: measure.errors(workers, case, suite.columns, metric) for case in suite.cases}
    grid = tables.grid([column.title for column in suite.columns], rows, show)
    print(suite.title, *tables.aligned(grid), suite.note.replace("``", ""), "", sep="\n", flush=True)
    ours = [column.title for column in suite.columns if column not in PEERS]
    if any(cells.get(title) == measure.FAILED for cells in rows.values() for title in ours):
        sys.exit("fastnorm failed; these figures are never stored.")
    if write:
        versions = measure.versions(workers, suite.columns, rows.values())
        origin = tables.provenance(records.conditions(workers.threads, versions))
        origin += " ORT is ONNX Runtime. Command: ``python -m benchmarks.accuracy``."
        results.write(f"{suite.name}.rst", tables.rst(tables.rst_table(grid), suite.note, origin))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--write", action="store_true", help="render the tables in docs/results")
    write = parser.parse_args().write
    with Workers(available_cpus()) as workers:
        report(workers, NORMS, "pointwise", write)
        report(workers, CONVOLUTIONS, "peak", write)


if __name__ == "__main__":
    main()
