"""The limit of a kernel bound by memory: a threaded copy that reads and writes as many bytes in all."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from ..model import Job, Runner
from . import private_copy
from .pytorch import OPS as PYTORCH_OPS

VERSION: dict[str, str] = {}

LARGE = 1 << 22  # bytes; under this, waking Python threads costs more than the copy


def copy(job: Job) -> Iterator[Runner]:
    images = [job.arrays[name] for name in ("x", "grad") if name in job.arrays]
    moved = sum(image.nbytes for image in images) + job.expected[0].size * images[0].itemsize
    source = private_copy(np.ones(moved // 8, np.float32))
    target = private_copy(source)
    # PyTorch's threads start quickly; the C library's memcpy may stream past the cache.
    torch.set_num_threads(job.threads)
    yield Runner(partial(torch.from_numpy(target).copy_, torch.from_numpy(source)), read=None)
    if source.nbytes >= LARGE:
        pool = ThreadPoolExecutor(job.threads)
        parts = np.array_split(target, job.threads), np.array_split(source, job.threads)
        yield Runner(lambda: list(pool.map(np.copyto, *parts)), read=None)


OPS = {op: copy for op in (*PYTORCH_OPS, "channel_norm") if op != "conv2d"}
