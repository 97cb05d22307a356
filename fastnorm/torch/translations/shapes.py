"""Operators that make or rearrange values. Which of them share memory is the partition's concern."""

import itertools
import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from fastnorm.arrays.arguments import is_float
from fastnorm.arrays.lengths import LONGEST, is_free
from fastnorm.arrays.region import slice_range
from fastnorm.graph.translating import require
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Traced
from fastnorm.operators.options import GatherOptions
from fastnorm.operators.shapes import GATHER
from fastnorm.torch._compat import hint
from fastnorm.torch.translations.table import AtenCall, indexed, translates

translates("alias clone detach lift_fresh_copy")(lambda _, x: x)
translates("view _unsafe_view")(lambda _, x, shape: x.reshape(shape))
translates("permute")(lambda _, x, axes: x.transpose(axes))
translates("t")(lambda _, x: x.T)
translates("transpose.int")(lambda _, x, a, b: x.swapaxes(a, b))
translates("unsqueeze")(lambda _, x, dim: np.expand_dims(x, dim))
translates("select.int")(lambda _, x, dim, index: indexed(x, dim, index))
translates("unbind.int")(lambda _, x, dim: [indexed(x, dim, at) for at in range(x.shape[dim])])
translates("flip")(lambda _, x, dims: np.flip(x, tuple(dims)))
translates("repeat")(lambda _, x, counts: np.tile(x, list(counts)))
translates("stack")(lambda call, parts, dim: np.stack(list(map(call.operand, parts)), dim))
translates("copy")(lambda _, x, source, non_blocking: np.broadcast_to(source, x.shape))

translates("scalar_tensor")(lambda call, value: call.full((), value))
translates("full")(lambda call, shape, value: call.full(shape, value))
translates("new_full")(lambda call, _, shape, value: call.full(shape, value))
translates("full_like fill.Scalar fill.Tensor")(lambda call, x, value: call.full(x.shape, value))
for _name, _value in {"zeros": 0, "ones": 1, "empty": 0}.items():
    _made = "empty.memory_format" if _name == "empty" else _name
    translates(_made)(lambda call, shape, value=_value: call.full(shape, value))
    translates(f"new_{_name}")(lambda call, _, shape, value=_value: call.full(shape, value))
    translates(f"{_name}_like")(lambda call, x, value=_value: call.full(x.shape, value))


def _is_whole(number: float) -> bool:
    return type(number) is float and number.is_integer() and abs(number) < 2**53


@translates("arange.start arange.start_step")
def _arange(call: AtenCall, start: float, end: float, step: float = 1) -> Traced:
    start, end, step = (int(number) if _is_whole(number) else number for number in (start, end, step))
    if float in map(type, (start, end, step)):
        require(is_float(call.dtype), "it steps through integers by fractions")
        count = math.ceil((end - start) / step)
    else:
        count = -cast(int, (start - end) // step)
    wide = np.dtype(float if is_float(call.dtype) else np.int64)
    places = call.operand(call.trace.arange(count), wide)
    places = places if not is_free(step) and step == 1 else places * call.operand(step, wide)
    return places if not is_free(start) and start == 0 else places + call.operand(start, wide)


translates("arange")(lambda call, end: _arange(call, 0, end))


@translates("eye eye.m")
def _eye(call: AtenCall, rows: int, columns: int | None = None) -> Traced:
    return call.trace.arange(rows)[:, None] == call.trace.arange(rows if columns is None else columns)


@translates("squeeze squeeze.dim squeeze.dims")
def _squeeze(_: AtenCall, x: Traced, dims: int | Sequence[int] | None = None) -> Traced:
    chosen = range(x.ndim) if dims is None else np.atleast_1d(dims) % max(x.ndim, 1)
    return x.reshape([length for axis, length in enumerate(x.shape) if axis not in chosen or length != 1])


@translates("expand")
def _expand(_: AtenCall, x: Traced, shape: Sequence[int], *, implicit: bool) -> Traced:
    own = (-1,) * (len(shape) - x.ndim) + x.shape
    return np.broadcast_to(x, [old if new == -1 else new for old, new in zip(own, shape)])


@translates("as_strided")
def _as_strided(
    call: AtenCall, x: Traced, shape: Sequence[int], strides: Sequence[int], offset: int | None
) -> Traced:
    """PyTorch's pooling gives a mean the strides of channels-last in this way."""
    source = call.node.args[0].meta["val"]
    alike = (
        length == 1 or (not is_free(new) and new == hint(old))
        for length, old, new in zip(shape, source.stride(), strides)
    )
    require(offset is None and tuple(shape) == x.shape and all(alike), "it reads memory in another order")
    return x


def _span(start: int | None, end: int | None, step: int) -> slice:
    return slice(start, None if not is_free(end) and end is not None and end > LONGEST else end, step)


translates("slice.Tensor")(lambda _, x, dim, *bounds: indexed(x, dim, _span(*bounds)))


@translates("split_with_sizes")
def _split_with_sizes(_: AtenCall, x: Traced, sizes: Sequence[int], dim: int) -> list[Traced]:
    ends = [0, *itertools.accumulate(sizes)]
    return [indexed(x, dim, slice(start, end)) for start, end in itertools.pairwise(ends)]


@translates("split.Tensor unsafe_split.Tensor")
def _split(call: AtenCall, x: Traced, size: int, dim: int) -> list[Traced]:
    return [indexed(x, dim, slice(at * size, (at + 1) * size)) for at in range(len(call.node.meta["val"]))]


@translates("cat")
def _concatenate(call: AtenCall, parts: Sequence[Traced], dim: int) -> Traced:
    # An empty vector goes with tensors of any shape.
    kept = [part.astype(call.dtype, copy=False) for part in parts if part.ndim > 1 or part.shape[0] != 0]
    return np.concatenate(kept, dim) if len(kept) > 1 else (kept or parts)[0]


@translates("slice_scatter")
def _slice_scatter(
    call: AtenCall, x: Traced, source: Traced, dim: int, start: int | None, end: int | None, step: int
) -> Traced:
    start, count, step = slice_range(_span(start, end, step), x.shape[dim])
    require(step == 1, "its slice has a step")
    parts = indexed(x, dim, slice(start)), source, indexed(x, dim, slice(start + count, None))
    return _concatenate(call, [part for part in parts if part.shape[dim] != 0] or [x], dim)


@translates("select_scatter")
def _select_scatter(call: AtenCall, x: Traced, source: Traced, dim: int, index: int) -> Traced:
    start = index + x.shape[dim] if index < 0 else index
    return _slice_scatter(call, x, np.expand_dims(source, dim), dim, start, start + 1, 1)


def _unwrapped(call: AtenCall, indices: Traced, length: int) -> Traced:
    """Where PyTorch takes no negative index, one becomes an index that is too large."""
    return np.where(indices < 0, call.operand(length, indices.dtype), indices)


translates("embedding")(
    lambda _, table, indices, *__: apply(GATHER, table, indices, options=GatherOptions(wraps=False))
)
translates("index_select")(
    lambda call, x, dim, indices: indexed(x, dim, _unwrapped(call, indices.ravel(), x.shape[dim]))
)


@translates("index.Tensor _unsafe_index.Tensor")
def _index(_: AtenCall, x: Traced, indices: Sequence[Traced | None]) -> Traced:
    require(all(index is None or index.dtype.kind == "i" for index in indices), "it is indexed by a mask")
    return x[tuple(slice(None) if index is None else index for index in indices)]


@translates("gather")
def _gather(call: AtenCall, x: Traced, dim: int, indices: Traced, *, sparse_grad: bool) -> Traced:
    key = [
        np.expand_dims(call.trace.arange(length), tuple(range(1, x.ndim - axis)))
        for axis, length in enumerate(indices.shape)
    ]
    key[dim] = _unwrapped(call, indices, x.shape[dim])
    return x[tuple(key)]


def _triangle(call: AtenCall, x: Traced, diagonal: int, keeps: np.ufunc) -> Traced:
    rows, columns = map(call.trace.arange, x.shape[-2:])
    return np.where(keeps(columns, rows[:, None] + call.operand(diagonal, rows.dtype)), x, call.full((), 0))


translates("tril")(lambda call, x, diagonal: _triangle(call, x, diagonal, np.less_equal))
translates("triu")(lambda call, x, diagonal: _triangle(call, x, diagonal, np.greater_equal))


def _pad_widths(x: Traced, amounts: Sequence[int]) -> list[tuple[int, int]]:
    """PyTorch lists the amounts from the last axis back."""
    return [(0, 0)] * (x.ndim - len(amounts) // 2) + list(zip(amounts[::2], amounts[1::2]))[::-1]


@translates("constant_pad_nd")
def _pad(call: AtenCall, x: Traced, amounts: Sequence[int], value: float) -> Traced:
    widths = _pad_widths(x, amounts)
    if any(amount >= 0 if is_free(amount) else amount > 0 for amount in amounts):
        x = np.pad(x, [(max(a, 0), max(b, 0)) for a, b in widths], constant_values=call.full((), value))
    return x[tuple(slice(-min(0, a), b if b < 0 else None) for a, b in widths)]


for _name, _mode in {"reflection": "reflect", "replication": "edge"}.items():
    translates(" ".join(f"{_name}_pad{rank}d" for rank in (1, 2, 3)))(
        lambda _, x, amounts, mode=_mode: np.pad(x, _pad_widths(x, amounts), mode)
    )
