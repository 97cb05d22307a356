"""fastnorm, through its public functions with their default settings."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
from threadpoolctl import threadpool_info

import fastnorm as fn

from .. import gpt, networks, programs
from ..columns import FAST, FAST_CHANNELS
from ..model import Job, Runner
from . import EPS, aligned_empty

_info = fn.runtime_info()
VERSION = {"fastnorm": f"{fn.__version__} ({_info['isa']}, GEMM {_info['gemm']})", "NumPy": np.__version__}
if _blas := {
    f"{library['version']} ({library['architecture']})"
    for library in threadpool_info()
    if library["internal_api"] == "openblas"
}:
    VERSION["OpenBLAS"] = " and ".join(sorted(_blas))  # NumPy and SciPy each bring one


def _runner(job: Job, call: Callable[[], object]) -> Runner:
    if job.column.variant == "out":
        call = partial(call, out=aligned_empty(job.expected[0].shape, job.arrays["x"].dtype))
    elif job.column.variant == "in place":
        call = partial(call, out=job.arrays["x"])
    return Runner(call)


def _written_out(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + EPS) * weight + bias


def _input(job: Job) -> Any:
    return fn.Tensor(job.arrays["x"]) if job.column.variant in ("tensor", "layers") else job.arrays["x"]


def function(job: Job) -> Iterator[Runner]:
    if job.column.variant in ("compiled", "uncompiled"):
        call = fn.compile(_written_out) if job.column.variant == "compiled" else _written_out
        yield Runner(partial(call, *job.arrays.values()))
    elif job.column.variant != "out" or len(job.expected) == 1:  # only a single result has out=
        call, named = getattr(fn, job.op), job.arrays | job.options | {"x": _input(job)}
        # By position as far as the names allow, as the peers are called.
        leading = list(takewhile(named.__contains__, inspect.getfullargspec(inspect.unwrap(call)).args))
        yield _runner(job, partial(call, *map(named.pop, leading), **named))


def conv2d(job: Job) -> Iterator[Runner]:
    forced = {"algorithm": job.column.variant} if job.column.variant in ("winograd", "direct") else {}
    if job.column == FAST:
        if job.arrays["x"].shape[1] < FAST_CHANNELS:
            return
        forced = {"precision": "fast"}
    conv = fn.PreparedConv2d(job.arrays["weight"], job.arrays["bias"], **job.options, **forced)
    yield _runner(job, partial(conv, _input(job)))


def resize_image(job: Job) -> Iterator[Runner]:
    yield Runner(partial(fn.resize_image, job.arrays["x"], **job.options))


def network(job: Job) -> Iterator[Runner]:
    name, variant = job.options["name"], job.column.variant
    if variant == "onnx":
        model = fn.onnx.load(networks.onnx_file(name))
        yield Runner(partial(model.run, None, networks.feed(name, job.arrays["x"])))
    elif name != "MiniLM":
        model = networks.module(name)
        yield Runner(
            partial(fn.compile(model) if variant == "compiled" else fn.no_grad()(model), _input(job))
        )


def training_step(job: Job) -> Iterator[Runner]:
    step, model = networks.example("train_digits")["step"], networks.module(job.options["name"])
    optimizer = fn.optim.SGD(model.parameters(), networks.RATE)
    yield Runner(partial(step, model, optimizer, *job.arrays.values()), np.atleast_1d)


def gpt_step(job: Job) -> Iterator[Runner]:
    step = gpt.training_step(fn, networks.gpt_module(), networks.RATE, *job.arrays.values())
    yield Runner(step, np.atleast_1d)


def program(job: Job) -> Iterator[Runner]:
    if job.column.variant == "layer_norm":
        yield Runner(partial(fn.layer_norm, job.arrays["x"]), read=None)
    else:
        call = partial(getattr(programs, job.options["name"]), **job.options["constants"])
        call = fn.compile(call) if job.column.variant == "compiled" else call
        yield Runner(partial(call, *job.arrays.values()), scale=1 / job.options["constants"].get("steps", 1))


def in_turn(job: Job) -> Iterator[Runner]:
    x, matrix, weight, bias = (job.arrays[name] for name in ("x", "matrix", "weight", "bias"))
    product = np.array(job.expected[0], x.dtype)  # not x @ matrix, which would wake the BLAS threads
    calls = {
        "": lambda: (y := x @ matrix, fn.layer_norm(y, weight, bias)),
        "matmul": lambda: (x @ matrix, None),
        "norm": lambda: (None, fn.layer_norm(product, weight, bias)),
    }
    yield Runner(calls[job.column.variant])


OPS = dict.fromkeys(dir(fn), function) | {
    maker.__name__: maker
    for maker in (conv2d, gpt_step, in_turn, network, program, resize_image, training_step)
}
