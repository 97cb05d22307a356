"""Embedding bags, which only plans have."""

from typing import Any

from fastnorm.arrays.arguments import FLOAT32, FLOAT64
from fastnorm.arrays.lengths import same
from fastnorm.launch.indexing.bags import embedding_bags
from fastnorm.operators.base import Layout, Operator, like


def can_bag(table: Any, indices: Any, weights: Any) -> bool:
    return (
        (table.ndim, indices.ndim, indices.dtype.kind) == (2, 1, "i")
        and table.dtype in (FLOAT32, FLOAT64)
        and table.size != 0
        and (weights is None or (weights.dtype, weights.ndim) == (table.dtype, 1))
        and (weights is None or same(weights.size, indices.size))
    )


# The inputs are a table, indices, starts, ends, and weights or None. A row of the result is the sum or the
# mean of ``table[indices[start:end]] * weights[start:end, None]``, and zero if that is empty.
BAGS = Operator(
    "embedding_bags",
    None,
    lambda table, _, starts, *__, **___: like(table, shape=(starts.shape[0], table.shape[1])),
    job=embedding_bags,
    layout=Layout.ROWS,
)
