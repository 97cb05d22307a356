"""fastnorm, through its public functions with their default settings."""

import tomllib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import fastnorm as fn

from ..model import Job, Runner
from ..oracle import ROOT
from . import aligned_empty

_info = fn.runtime_info()
_version = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
VERSION = {"fastnorm": f"{_version} ({_info['isa']}, GEMM {_info['gemm']})", "NumPy": np.__version__}


def _runner(job: Job, call: Callable[[], Any]) -> Runner:
    if job.column.variant == "out":
        call = partial(call, out=aligned_empty(job.expected[0].shape, job.arrays["x"].dtype))
    elif job.column.variant == "in place":
        call = partial(call, out=job.arrays["x"])
    return Runner(call)


def function(job: Job) -> Iterator[Runner]:
    if job.column.variant != "out" or len(job.expected) == 1:  # only a single result has out=
        yield _runner(job, partial(getattr(fn, job.op), **job.arrays, **job.options))


def conv2d(job: Job) -> Iterator[Runner]:
    forced = {"algorithm": job.column.variant} if job.column.variant in ("winograd", "direct") else {}
    conv = fn.PreparedConv2d(job.arrays["weight"], job.arrays["bias"], **job.options, **forced)
    yield _runner(job, partial(conv, job.arrays["x"]))


def in_turn(job: Job) -> Iterator[Runner]:
    x, matrix, weight, bias = (job.arrays[name] for name in ("x", "matrix", "weight", "bias"))
    product = np.array(job.expected[0], x.dtype)  # not x @ matrix, which would wake the BLAS threads
    calls = {
        "": lambda: (y := x @ matrix, fn.layer_norm(y, weight, bias)),
        "matmul": lambda: (x @ matrix, None),
        "norm": lambda: (None, fn.layer_norm(product, weight, bias)),
    }
    yield Runner(calls[job.column.variant])


OPS = dict.fromkeys(dir(fn), function) | {"conv2d": conv2d, "in_turn": in_turn}
