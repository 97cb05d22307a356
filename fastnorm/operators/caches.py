"""A decoder's cache of keys or values, with the axes sequence, head, token and feature."""

from typing import NamedTuple

import numpy as np

from fastnorm.executor.queue import Array, Queue
from fastnorm.executor.signatures.products import Cache, DecodingCall
from fastnorm.launch.matmul.caches import cached_attention, extend
from fastnorm.operators.base import Layout, Operator, like, only_in_plans
from fastnorm.operators.fused_attention import AttentionOptions, adjustment


class ExtendOptions(NamedTuple):
    length: int


def _infer_extension(options: ExtendOptions, *inputs: np.ndarray | None) -> np.ndarray:
    part = next(part for part in inputs if part is not None)
    return like(part, shape=(*part.shape[:2], options.length, part.shape[3]))


def _extend(
    _: ExtendOptions, queue: Queue, past: Array | None, added: Array | None, starts: Array | None, out: Array
) -> None:
    extend(queue, Cache(past, added, out), starts)


# Joins the first `starts` rows of each sequence's past, the added rows, and zeros up to the length.
EXTEND = Operator[ExtendOptions](
    "extend_cache",
    only_in_plans,
    _infer_extension,
    job=_extend,
    inputs=("past", "added", "starts"),
    layout=Layout.C_ORDER,
    strided=True,
)


def _attend(
    options: AttentionOptions,
    queue: Queue,
    queries: Array,
    past_keys: Array | None,
    keys: Array,
    past_values: Array | None,
    values: Array,
    starts: Array | None,
    filled: Array | None,
    *operands: Array,
    out: tuple[Array, Array, Array],
) -> None:
    mixed, present_keys, present_values = out
    if queries.ndim == 4:
        queries, mixed = queries[:, :, None], mixed[:, :, None]
    caches = Cache(past_keys, keys, present_keys), Cache(past_values, values, present_values)
    call = DecodingCall(queries, *caches, starts, filled, mixed, options.scores[-1], options.clears_nans)
    cached_attention(queue, call, *adjustment(options, operands, mixed))


# Attention that also extends its two caches, which are its further results. Only a rule makes it.
CACHED_ATTENTION = Operator[AttentionOptions](
    "attention",
    only_in_plans,
    only_in_plans,
    job=_attend,
    inputs=("queries", "past_keys", "keys", "past_values", "values", "starts", "filled", "*operands"),
    layout=Layout.ROWS,
    strided=True,
)
