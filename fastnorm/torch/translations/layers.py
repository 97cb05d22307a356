"""Matrix products, attention and norms."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fastnorm import functional
from fastnorm.arrays.arguments import is_float
from fastnorm.graph.translating import as_traced, as_tracer, require, softmax
from fastnorm.operand.syntax import apply
from fastnorm.operators.bags import BAGS, can_bag
from fastnorm.operators.base import Traced
from fastnorm.operators.options import BagOptions
from fastnorm.operators.shapes import BROADCAST
from fastnorm.torch.translations.table import AtenCall, before_reshape, source_of, translates


def check_product(call: AtenCall) -> None:
    require(is_float(call.dtype), "it is a product of integers")


def _affine(call: AtenCall, product: Traced, added: Traced | None, alpha: float, beta: float) -> Traced:
    require(alpha != 0, "with an alpha of 0, PyTorch may not read the factors")
    product = product if alpha == 1 else product * call.operand(alpha)
    if added is None or beta == 0:
        return product
    return product + (added if beta == 1 else added * call.operand(beta))


@translates("addmm")
def _addmm(
    call: AtenCall, added: Traced | None, a: Traced, b: Traced, *, beta: float, alpha: float
) -> Traced:
    check_product(call)
    # PyTorch flattens a batch for its product. Undone, the steps on both sides can be fused with it.
    whole = before_reshape(a)
    rows = whole if whole.shape[-1:] == a.shape[1:] and (added is None or added.ndim < 2) else a
    return _affine(call, rows @ b, added, alpha, beta).reshape(a.shape[0], b.shape[1])


translates("mm")(lambda call, a, b: _addmm(call, None, a, b, beta=0, alpha=1))


@translates("bmm mv dot")
def _product(call: AtenCall, a: Traced, b: Traced) -> Traced:
    check_product(call)
    pairs = (before_reshape(a), a), (before_reshape(b), b)
    batch = next((whole.shape[:-2] for whole, flat in pairs if _is_batched(whole, flat)), None)
    if batch is None:
        return a @ b
    product = a.reshape(*batch, *a.shape[1:]) @ b.reshape(*batch, *b.shape[1:])
    return product.reshape(*a.shape[:2], b.shape[2])


def _is_batched(whole: Traced, flat: Traced) -> bool:
    return flat.ndim == 3 < whole.ndim and whole.shape[-2:] == flat.shape[1:]


translates("baddbmm")(
    lambda call, added, a, b, *, beta, alpha: _affine(call, _product(call, a, b), added, alpha, beta)
)


def _unrepeated(x: Traced) -> Traced:
    """Return keys or values with each head once, if each was repeated for a group of queries."""
    whole = before_reshape(x)
    source = source_of(whole, BROADCAST)
    if source is None or source.ndim != 5 or source.shape != (x.shape[0], source.shape[1], 1, *x.shape[2:]):
        return x
    # A broadcast along any other axis would put the heads in another order.
    is_by_group = (*whole.shape[:2], 1, *whole.shape[3:]) == source.shape
    return source[:, :, 0] if is_by_group else x


def _by_group(x: Traced, groups: int, has_one_query: bool) -> Traced:
    """Split the axis of heads in two. With one query, the heads of a group take the place of the rows."""
    batch, heads, rows, columns = (1,) * (4 - x.ndim) + x.shape
    parts = (1, 1) if heads == 1 else (groups, heads // groups)
    return x.reshape(batch, *parts, *(() if has_one_query else (rows,)), columns)


@translates("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    call: AtenCall,
    q: Traced,
    k: Traced,
    v: Traced,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Traced | None,
    scale: float | None,
) -> list[Traced]:
    check_product(call)
    if _unrepeated(k).shape[1] == _unrepeated(v).shape[1]:
        k, v = _unrepeated(k), _unrepeated(v)
    shape, shared = q.shape, k.shape[1]
    if scale != 1:
        q = call.operand(q) * (shape[3] ** -0.5 if scale is None else scale)
    mask = None if attn_mask is None else call.operand(attn_mask)
    if shape[1] != shared:
        # A group's queries are rows of one product if there is one of each, and otherwise a batch.
        has_one_query = shape[2] == 1 and not is_causal
        q = _by_group(q, shared, has_one_query)
        mask = None if mask is None else _by_group(mask, shared, has_one_query)
        k, v = (k, v) if has_one_query else (k[:, :, None], v[:, :, None])
    scores = call.operand(q) @ call.operand(k).mT
    scores = scores if mask is None else scores + mask
    if is_causal:
        seen = call.trace.arange(shape[2])[:, None] >= call.trace.arange(k.shape[-2])
        scores = np.where(seen, scores, -np.inf)
        mask = None if mask is None else np.where(seen, mask, -np.inf)
    mixed = softmax(scores) @ call.operand(v)
    if mask is not None:
        # A query whose keys are all masked gives zeros.
        mixed = np.where(mask.max(-1, keepdims=True) == -np.inf, 0, mixed)
    return [mixed.reshape(*shape[:3], v.shape[-1])]


@translates("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    call: AtenCall,
    table: Traced,
    indices: Traced,
    offsets: Traced,
    scales_gradient: bool,
    mode: int,
    is_sparse: bool,
    weights: Traced | None,
    has_last_offset: bool,
    padding: int,
) -> list[Traced]:
    require(mode < 2 and padding < 0, "it takes the largest of each bag, or has a padding index")
    require(can_bag(table, indices, weights), "its table is empty or of a half type")
    if not has_last_offset:
        offsets = np.concatenate([offsets, call.trace.lengths([indices.size])])
    bounds = offsets[:-1], offsets[1:]
    return [
        apply(BAGS, table, indices, *bounds, weights, options=BagOptions(averages=mode == 1, wraps=False))
    ]


@translates("native_layer_norm")
def _layer_norm(
    _: AtenCall, x: Traced, shape: Sequence[int], weight: Traced | None, bias: Traced | None, eps: float
) -> list[Traced]:
    axis = -1 if len(shape) == 1 else tuple(range(x.ndim - len(shape), x.ndim))
    return [functional.layer_norm(x, weight, bias, axis=axis, eps=eps)]


@translates("_transformer_encoder_layer_fwd")
def _encoder_layer(
    call: AtenCall,
    x: Traced,
    width: int,
    heads: int,
    in_weight: Traced,
    in_bias: Traced,
    out_weight: Traced,
    out_bias: Traced,
    uses_gelu: bool,
    norms_first: bool,
    eps: float,
    first_gain: Traced,
    first_shift: Traced,
    second_gain: Traced,
    second_shift: Traced,
    up_weight: Traced,
    up_bias: Traced,
    down_weight: Traced,
    down_bias: Traced,
    mask: Traced | None,
    mask_kind: int | None,
) -> Traced:
    """``nn.TransformerEncoderLayer`` calls this in place of its parts, where no gradient is needed."""
    check_product(call)

    def attend(x: Traced) -> Traced:
        by_head = (x @ in_weight.T + in_bias).reshape(*x.shape[:2], 3, heads, width // heads)
        by_head = by_head.transpose(2, 0, 3, 1, 4)
        scores = (by_head[0] * (width // heads) ** -0.5) @ by_head[1].mT
        if mask is not None:
            # Kind 1 has a row for each sequence. Any number but 0 hides its key.
            scores = np.where((mask[:, None, None] if mask_kind == 1 else mask) != 0, -np.inf, scores)
        return (softmax(scores) @ by_head[2]).swapaxes(1, 2).reshape(x.shape) @ out_weight.T + out_bias

    def feed_forward(x: Traced) -> Traced:
        hidden = as_tracer(x @ up_weight.T + up_bias)
        return as_traced(hidden.gelu() if uses_gelu else hidden.relu()) @ down_weight.T + down_bias

    for block, gain, shift in (attend, first_gain, first_shift), (feed_forward, second_gain, second_shift):
        normalized = partial(functional.layer_norm, weight=gain, bias=shift, eps=eps)
        x = x + block(normalized(x)) if norms_first else normalized(x + block(x))
    return x


@translates("native_group_norm")
def _group_norm(
    _: AtenCall,
    x: Traced,
    weight: Traced | None,
    bias: Traced | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> list[Traced]:
    return [functional.group_norm(x, groups, weight, bias, eps=eps)]


@translates("_native_batch_norm_legit_no_training")
def _batch_norm(
    _: AtenCall,
    x: Traced,
    weight: Traced | None,
    bias: Traced | None,
    mean: Traced,
    var: Traced,
    __: float,
    eps: float,
) -> list[Traced]:
    return [functional.batch_norm(x, mean, var, weight, bias, eps=eps)]


@translates("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(
    _: AtenCall, x: Traced, weight: Traced | None, bias: Traced | None, training: bool, __: float, eps: float
) -> list[Traced]:
    """PyTorch's instance norm is this, of one sample that has the channels of all."""
    whole = before_reshape(x)
    if not (x.shape[0] == 1 and x.ndim > 2 and whole.ndim == x.ndim and whole.shape[2:] == x.shape[2:]):
        return [functional.batch_norm_train(x, weight, bias, eps=eps)[0]]
    y, shape = functional.instance_norm(whole, eps=eps), whole.shape[:2] + (1,) * (x.ndim - 2)
    y = y if weight is None else y * weight.reshape(shape)
    return [(y if bias is None else y + bias.reshape(shape)).reshape(x.shape)]
