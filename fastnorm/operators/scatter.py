"""Writing or combining elements where indices say, along the second of three axes."""

import numpy as np

from fastnorm.executor.queue import Array, Queue
from fastnorm.launch.indexing import indexing
from fastnorm.launch.indexing.gathers import refuse_negative
from fastnorm.operators.base import Layout, Operator, like
from fastnorm.operators.options import ScatterOptions

COMBINATIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _in_numpy(options: ScatterOptions, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    reduction, wraps = options
    if not wraps:
        refuse_negative(indices)
    result = x.copy()
    if updates.size:
        key = np.arange(len(x))[:, None, None], indices, np.arange(x.shape[2])
        if reduction == "none":
            result[key] = updates
        else:
            COMBINATIONS[reduction].at(result, key, updates)
    return result


def _job(
    options: ScatterOptions, queue: Queue, x: Array, indices: Array, updates: Array, out: Array
) -> object:
    return indexing.scatter(queue, x, indices, updates, options.reduction, options.wraps, out)


SCATTER = Operator[ScatterOptions](
    "scatter",
    _in_numpy,
    lambda _, x, places, updates: like(x),
    job=_job,
    inputs=("x", "places", "updates"),
    overwrites="x",
    layout=Layout.C_ORDER,
)
