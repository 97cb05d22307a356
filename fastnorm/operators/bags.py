"""Embedding bags, which only plans have."""

from typing import Any

from fastnorm.arrays.arguments import FLOAT32, FLOAT64
from fastnorm.arrays.lengths import same
from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Queue
from fastnorm.launch.elementwise.copies import copied
from fastnorm.launch.elementwise.terms import INT64
from fastnorm.launch.matmul.packing import in_type, queue_for
from fastnorm.operators.base import Layout, Operator, like


def can_bag(table: Any, indices: Any, weights: Any) -> bool:
    return (
        (table.ndim, indices.ndim, indices.dtype.kind) == (2, 1, "i")
        and table.dtype in (FLOAT32, FLOAT64)
        and table.size != 0
        and (weights is None or (weights.dtype, weights.ndim) == (table.dtype, 1))
        and (weights is None or same(weights.size, indices.size))
    )


def _job(queue: Queue, table: Array, *inputs: Array, averages: bool, wraps: bool, out: Array) -> None:
    if table.strides[1] != table.itemsize:
        table = copied(queue_for(queue, table), table, table.dtype)
    numbers = (in_type(queue, one, INT64) for one in inputs[:3])
    queue.launch(kernels.indexing[table.dtype].bags, (out, table, *numbers, inputs[3]), (averages, wraps))


# The inputs are a table, indices, starts, ends, and weights or None. A row of the result is the sum or the
# mean of ``table[indices[start:end]] * weights[start:end, None]``, and zero if that is empty.
BAGS = Operator(
    "embedding_bags",
    None,
    lambda table, _, starts, *__, **___: like(table, shape=(starts.shape[0], table.shape[1])),
    job=_job,
    layout=Layout.ROWS,
)
