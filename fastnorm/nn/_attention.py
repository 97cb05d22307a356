"""Multi-head attention as a layer."""

import math
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from fastnorm import _imports
from fastnorm.arrays.arguments import Shape, flag, fraction, integer, is_float
from fastnorm.functional import attention, linear, softmax
from fastnorm.nn._activations import dropout
from fastnorm.nn._linear import Linear
from fastnorm.nn._module import Module, for_input, layer_input, learning_input
from fastnorm.nn._parameters import filled, parameter_type, uniform
from fastnorm.operand.dispatch import leader
from fastnorm.operand.hints import Array, Input
from fastnorm.operators.base import Traced
from fastnorm.tensor.tensor import Tensor

_NAME = "MultiheadAttention"


def _xavier_uniform(outputs: int, inputs: int, dtype: np.dtype) -> Tensor:
    return uniform((outputs, inputs), (outputs + inputs) / 6, dtype)


def _additive(name: str, given: object, shapes: list[Shape], dtype: np.dtype) -> Traced:
    """A mask as what is added to the scores. Here a true bool hides a key."""
    mask = layer_input(_NAME, name, given)
    if mask.shape not in shapes:
        raise ValueError(f"{_NAME}: {name} must have shape {' or '.join(map(str, shapes))}, not {mask.shape}")
    if mask.dtype == bool:
        return np.where(mask, np.array(-np.inf, dtype), np.zeros((), dtype))
    if not is_float(mask.dtype):
        raise TypeError(f"{_NAME}: {name} must hold bools or floats, not {mask.dtype}")
    return mask.astype(dtype, copy=False)


def _with_row(sequence: Traced, row: Traced) -> Traced:
    """A sequence with the axes (batch, token, head, feature), and one more token."""
    batch, _, *token = sequence.shape
    row = row.reshape(token) if row.ndim else row
    return np.concatenate([sequence, np.broadcast_to(row.astype(sequence.dtype), (batch, 1, *token))], 1)


class MultiheadAttention(Module):
    """Projects queries, keys and values, attends with several heads, and projects the result.

    Parameters
    ----------
    embed_dim : int
        The number of features in a query and in the result.
    num_heads : int
        The number of heads, which must divide `embed_dim`.
    dropout : float
        The probability that an attention weight becomes zero in training mode.
    bias : bool
        Whether the projections have biases.
    add_bias_kv, add_zero_attn : bool
        Whether the keys and the values get one more token that is learned, and one of zeros.
    kdim, vdim : int, optional
        The number of features in a key and in a value. They default to `embed_dim`.
    batch_first : bool
        Whether sequences have the shape (batch, tokens, features), and not (tokens, batch, features).
    device, dtype : optional
        Where the weights lie and their type; see :ref:`layers`.

    Examples
    --------
    >>> fn.nn.MultiheadAttention(8, 2).in_proj_weight.shape
    (24, 8)
    """

    _draws = True

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.embed_dim = width = integer(_NAME, "embed_dim", embed_dim, 1)
        self.num_heads = integer(_NAME, "num_heads", num_heads, 1)
        if width % self.num_heads:
            raise ValueError(f"{_NAME}: embed_dim {width} must be a multiple of num_heads {num_heads}")
        self.head_dim = width // self.num_heads
        self.kdim = width if kdim is None else integer(_NAME, "kdim", kdim, 1)
        self.vdim = width if vdim is None else integer(_NAME, "vdim", vdim, 1)
        self.dropout = fraction(_NAME, "dropout", dropout)
        self.add_zero_attn = flag(_NAME, "add_zero_attn", add_zero_attn)
        self.batch_first = flag(_NAME, "batch_first", batch_first)
        dtype, is_joint = parameter_type(_NAME, device, dtype), self.kdim == self.vdim == width
        self.in_proj_weight = _xavier_uniform(3 * width, width, dtype) if is_joint else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if is_joint else _xavier_uniform(width, inputs, dtype)
            for inputs in (width, self.kdim, self.vdim)
        )
        self.in_proj_bias = filled(3 * width, 0, dtype, flag(_NAME, "bias", bias))
        draw = _imports.load("numpy.random").normal
        self.bias_k, self.bias_v = (
            Tensor(draw(0, width**-0.5, (1, 1, width)).astype(dtype), requires_grad=True)
            if flag(_NAME, "add_bias_kv", add_bias_kv)
            else None
            for _ in "kv"
        )
        self.out_proj = Linear(width, width, bias, dtype=dtype)
        self.out_proj.bias = filled(width, 0, dtype, bias)

    def _checked(self, query: object, key: object, value: object) -> list[Traced]:
        """The three inputs, with the axes (batch, token, feature) if they have a batch."""
        query = learning_input(self, query, ("in_proj_weight", "q_proj_weight"))
        inputs = [layer_input(_NAME, *pair) for pair in (("query", query), ("key", key), ("value", value))]
        shapes, widths = [x.shape for x in inputs], [self.embed_dim, self.kdim, self.vdim]
        if {x.ndim for x in inputs} not in ({2}, {3}) or [shape[-1] for shape in shapes] != widths:
            raise ValueError(
                f"{_NAME}: query, key and value must all have 2 or 3 axes and {widths} features, not {shapes}"
            )
        if inputs[0].ndim == 3 and not self.batch_first:
            inputs = [x.swapaxes(0, 1) for x in inputs]
        if inputs[1].shape[:-1] != inputs[2].shape[:-1] or inputs[0].shape[:-2] != inputs[1].shape[:-2]:
            raise ValueError(f"{_NAME}: the batches or the lengths of key and value differ, in {shapes}")
        return inputs

    def _projected(self, inputs: list[Traced], are_same: bool) -> list[Traced]:
        """The projected inputs, with the axes (batch, token, head, feature)."""
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        token = self.num_heads, self.head_dim
        joint, bias, *weights = for_input(leader(inputs), self.in_proj_weight, self.in_proj_bias, *separate)
        if are_same and joint is not None:
            every = linear(inputs[0], joint, bias).reshape(*inputs[0].shape[:2], 3, *token)
            return [every[:, :, part] for part in range(3)]
        projected = []
        for part, (x, weight) in enumerate(zip(inputs, weights)):
            rows = slice(part * self.embed_dim, (part + 1) * self.embed_dim)
            x = linear(x, weight if joint is None else joint[rows], None if bias is None else bias[rows])
            projected.append(x.reshape(*x.shape[:2], *token))
        return projected

    def _heads(self, inputs: list[Traced], are_same: bool) -> list[Traced]:
        """The projected inputs with their appended tokens, and the axes (batch, head, token, feature)."""
        rows, heads = (None, *for_input(leader(inputs), self.bias_k, self.bias_v)), []
        for part, (x, row) in enumerate(zip(self._projected(inputs, are_same), rows)):
            x = x if row is None else _with_row(x, row)
            x = _with_row(x, np.zeros(())) if part and self.add_zero_attn else x
            heads.append(x.swapaxes(1, 2))
        return heads

    def _mask(self, padding: object, given: object, inputs: list[Traced], keys: Traced) -> Traced | None:
        """What is added to the scores. Keys that the layer itself has appended are never hidden."""
        (*batch, queries, _), length, heads = inputs[0].shape, inputs[1].shape[-2], self.num_heads
        mask = None
        if given is not None:
            shapes = [(queries, length), (math.prod(batch) * heads, queries, length)]
            mask = _additive("attn_mask", given, list(shapes), keys.dtype)
            mask = mask if mask.ndim == 2 else mask.reshape(len(keys), heads, queries, length)
        if padding is not None:
            hidden = _additive("key_padding_mask", padding, [(*batch, length)], keys.dtype)
            hidden = hidden.reshape(len(keys), 1, 1, length)
            mask = hidden if mask is None else mask + hidden
        if mask is None or keys.shape[2] == length:
            return mask
        return np.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, keys.shape[2] - length)])

    def forward(
        self,
        query: Input[Array],
        key: Input[Array],
        value: Input[Array],
        key_padding_mask: Input[Array] | None = None,
        need_weights: bool = True,
        attn_mask: Input[Array] | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Array, Array | None]:
        """Attend from `query` to `key` and `value`. Call the layer itself to run this.

        Parameters
        ----------
        query, key, value : array_like
            The sequences, in the shape that `batch_first` chooses or of shape (tokens, features).
        key_padding_mask : array_like, optional
            A mask of shape (batch, keys). A true bool hides a key, and a float is added to its scores.
        need_weights : bool
            Whether to return the attention weights. Without them and without dropout, the layer is faster.
        attn_mask : array_like, optional
            Such a mask of shape (queries, keys) or (batch * heads, queries, keys).
        average_attn_weights : bool
            Whether the returned weights are averaged over the heads.
        is_causal : bool
            Whether each query sees only the keys up to its own position. It needs no `attn_mask`.

        Returns
        -------
        tuple
            The result, in the shape of `query`, and the attention weights or None.

        Examples
        --------
        >>> x = np.ones((1, 5, 8), np.float32)
        >>> y, weights = fn.nn.MultiheadAttention(8, 2, batch_first=True)(x, x, x)
        >>> y.shape, weights.shape
        ((1, 5, 8), (1, 5, 5))
        """
        inputs, rate = self._checked(query, key, value), self.dropout if self.training else 0
        is_batched, is_fused = inputs[0].ndim == 3, not (need_weights or rate)
        queries, keys, values = self._heads(
            [x if is_batched else x[None] for x in inputs], query is key is value
        )
        # As in PyTorch, the hint stands in for the mask where it can, so that hidden keys are skipped.
        skips = is_causal and is_fused and key_padding_mask is None
        if is_causal and attn_mask is None and not skips:
            attn_mask = ~np.tri(queries.shape[2], inputs[1].shape[-2], dtype=bool)
        mask, weights = self._mask(key_padding_mask, None if skips else attn_mask, inputs, keys), None
        if is_fused:
            mixed = attention(queries, keys, values, mask, causal=skips)
        else:
            scores = (queries * np.array(self.head_dim**-0.5, queries.dtype)) @ keys.mT
            weights = dropout(softmax(scores if mask is None else scores + mask), rate)
            mixed = weights @ values
        tokens = mixed.swapaxes(1, 2)
        result = self.out_proj(tokens.reshape(*tokens.shape[:2], self.embed_dim))
        result = result[0] if not is_batched else result if self.batch_first else result.swapaxes(0, 1)
        if weights is None or not need_weights:
            return result, None
        weights = weights.mean(1) if average_attn_weights else weights
        return result, cast(Array, weights if is_batched else weights[0])
