"""Embedding bags: weighted sums or means of a table's rows."""

from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Queue
from fastnorm.executor.signatures.indexing import EmbeddingBagCall
from fastnorm.launch.elementwise.copies import copied, in_type, queue_for
from fastnorm.launch.elementwise.terms import INT64


def embedding_bags(
    queue: Queue,
    table: Array,
    indices: Array,
    starts: Array,
    ends: Array,
    weights: Array | None,
    averages: bool,
    wraps: bool,
    out: Array,
) -> None:
    if table.strides[1] != table.itemsize:
        table = copied(queue_for(queue, table), table, table.dtype)
    indices, starts, ends = (in_type(queue, array, INT64) for array in (indices, starts, ends))
    call = EmbeddingBagCall(
        out=out,
        table=table,
        indices=indices,
        starts=starts,
        ends=ends,
        weights=weights,
        averages=averages,
        wraps=wraps,
    )
    queue.launch(kernels.indexing[table.dtype].embedding_bags, call)
