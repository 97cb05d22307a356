"""Embedding bags, which only plans have."""

from typing import Protocol

from fastnorm.arrays.arguments import FLOAT32, FLOAT64
from fastnorm.arrays.lengths import same
from fastnorm.executor.queue import Array, Queue
from fastnorm.launch.indexing.bags import embedding_bags
from fastnorm.operators.base import Layout, Operator, Typed, like, only_in_plans
from fastnorm.operators.options import BagOptions


class _Sized(Typed, Protocol):
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...


def can_bag(table: _Sized, indices: _Sized, weights: _Sized | None) -> bool:
    return (
        (table.ndim, indices.ndim, indices.dtype.kind) == (2, 1, "i")
        and table.dtype in (FLOAT32, FLOAT64)
        and table.size != 0
        and (weights is None or (weights.dtype, weights.ndim) == (table.dtype, 1))
        and (weights is None or same(weights.size, indices.size))
    )


def _job(
    options: BagOptions,
    queue: Queue,
    table: Array,
    indices: Array,
    starts: Array,
    ends: Array,
    weights: Array | None,
    out: Array,
) -> None:
    embedding_bags(
        queue, table, indices, starts, ends, weights, averages=options.averages, wraps=options.wraps, out=out
    )


# A row of the result is the sum or the mean of ``table[indices[start:end]] * weights[start:end, None]``,
# and zero if that is empty. The weights may be None.
BAGS = Operator[BagOptions](
    "embedding_bags",
    only_in_plans,
    lambda _, table, indices, starts, ends, weights: like(table, shape=(starts.shape[0], table.shape[1])),
    job=_job,
    inputs=("table", "indices", "starts", "ends", "weights"),
    layout=Layout.ROWS,
)
