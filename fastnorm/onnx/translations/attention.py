"""Attention as an encoder uses it, without a cache of earlier keys."""

from typing import Any

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES
from fastnorm.onnx.translations.table import Context, require, translates


def _by_head(x: Any, heads: int) -> Any:
    x = x.astype(COMPUTE_TYPES[x.dtype], copy=False)
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


@translates("Attention", outputs=1, qk_matmul_output_mode=(0,), softcap=(0,), softmax_precision=(1,))
def _attention(
    context: Context,
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    *cache: Any,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> Any:
    require(all(one is None for one in cache), "a cache of keys and values is not supported")
    q, k, v = _by_head(query, q_num_heads), _by_head(key, kv_num_heads), _by_head(value, kv_num_heads)
    shape = (*q.shape[:3], v.shape[3]) if query.ndim == 4 else (*query.shape[:2], q.shape[1] * v.shape[3])
    if 0 in shape:
        return np.empty(shape, query.dtype)
    if q.shape[1] != k.shape[1]:
        k, v = (np.repeat(one, q.shape[1] // one.shape[1], 1) for one in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    seen: Any = None
    if is_causal:
        places = [context.arange(length) for length in scores.shape[2:]]
        scores = np.where(seen := places[0][:, None] >= places[1], scores, -np.inf)
    if mask is not None:
        require(mask.shape[-1] == k.shape[2], "a mask that is shorter than the keys is not supported")
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
        allowed = mask if mask.dtype == bool else mask != -np.inf
        seen = allowed if seen is None else seen & allowed
    mixed = scores.softmax() @ v
    if mask is not None:
        # A query whose keys are all masked gives zeros.
        mixed = np.where(seen.any(-1, keepdims=True), mixed, 0)
    return mixed if query.ndim == 4 else mixed.swapaxes(1, 2).reshape(shape)
