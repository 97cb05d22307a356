"""A decoder's caches, and attention over them. Their axes are the sequence, head, token and feature."""

import math

from fastnorm.arrays.arguments import COMPUTE_TYPES
from fastnorm.arrays.lengths import is_free, same
from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Epilogue, Queue
from fastnorm.executor.signatures.products import Cache, DecodingCall, ExtendCall, Hiding
from fastnorm.launch.elementwise.copies import copied, copy, has_dense_rows
from fastnorm.launch.matmul.attention import attention

# From so many queries for each head of the cache on, arithmetic takes longer than memory.
FEWEST_BLOCKED_QUERIES = 17


def _in_rows(queue: Queue, x: Array | None) -> Array | None:
    """A free past may be empty. The kernels here take that, but the one that copies does not."""
    if x is None or has_dense_rows(x):
        return x
    return None if same(x.size, 0) else copied(queue, x, x.dtype, tuple(range(x.ndim)))


def _room_for(queue: Queue, out: Array) -> Array:
    return out if has_dense_rows(out) else queue.empty(out.shape, out.dtype)


def _for_kernel(queue: Queue, cache: Cache) -> Cache:
    return Cache(_in_rows(queue, cache.past), _in_rows(queue, cache.added), _room_for(queue, cache.present))


def extend(queue: Queue, cache: Cache, starts: Array | None) -> None:
    call = ExtendCall(_for_kernel(queue, cache), starts)
    queue.launch(kernels.products[COMPUTE_TYPES[cache.present.dtype]].extend, call)
    if call.cache.present is not cache.present:
        copy(queue, cache.present, call.cache.present)


def _decode(queue: Queue, given: DecodingCall, adjust: Epilogue | None) -> None:
    queries = _in_rows(queue, given.queries)
    assert queries is not None
    call = given._replace(
        queries=queries,
        keys=_for_kernel(queue, given.keys),
        values=_for_kernel(queue, given.values),
        out=_room_for(queue, given.out),
    )
    queue.launch(kernels.products[call.out.dtype].decoding, call, *adjust or ())
    results = ((made.out, made.keys.present, made.values.present) for made in (given, call))
    for out, result in zip(*results):
        if result is not out:
            copy(queue, out, result)


def _extended(queue: Queue, cache: Cache, call: DecodingCall) -> Array:
    """Extend a cache, and return the rows that are attended to. New rows are not rounded for that."""
    extend(queue, cache, call.starts)
    rows = cache.present[:, :, : call.length]
    if rows.dtype != call.out.dtype:
        rows = queue.empty(rows.shape, call.out.dtype)
        extend(queue, cache._replace(present=rows), call.starts)
    return rows


def _attend_in_blocks(queue: Queue, call: DecodingCall, adjust: Epilogue | None, hiding: Hiding) -> None:
    keys, values = (_extended(queue, cache, call) for cache in (call.keys, call.values))
    if call.filled is not None:
        cleared = Cache(values, None, queue.empty(values.shape, values.dtype))
        extend(queue, cleared, call.filled)
        values = cleared.present
    keys, values = keys.swapaxes(2, 3)[:, :, None], values[:, :, None]
    attention(queue, call.queries, keys, values, call.out, adjust, call.clears_nans, hiding)


def cached_attention(queue: Queue, call: DecodingCall, adjust: Epilogue | None, hiding: Hiding) -> None:
    """One plan serves a prompt and the tokens after it, since each run takes the algorithm that suits it."""
    count = math.prod(call.queries.shape[2:4])
    ways = (lambda: _decode(queue, call, adjust)), (lambda: _attend_in_blocks(queue, call, adjust, hiding))
    if is_free(count):
        queue.choose(queue.is_below(count, FEWEST_BLOCKED_QUERIES), *ways)
    else:
        ways[count >= FEWEST_BLOCKED_QUERIES]()
