"""The limit of a direct convolution: its arithmetic at the peak FMA rate, for which a large sgemm stands."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ..model import Job, Runner

VERSION = {"NumPy": np.__version__}

SIZE = 1536


def peak(job: Job) -> Iterator[Runner]:
    a, b, product = np.ones((3, SIZE, SIZE), np.float32)
    yield Runner(partial(np.matmul, a, b, out=product), read=None, scale=job.flops / (2 * SIZE**3))


OPS = {"conv2d": peak}
