"""Two products and the softmax between them, as the one step that a plan makes of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import Shape
from fastnorm.arrays.region import NeedsCopy, Region
from fastnorm.executor.queue import Array, Epilogue, Queue
from fastnorm.executor.signatures.products import HIDDEN_SCORE, Hiding
from fastnorm.launch.elementwise.copies import copy
from fastnorm.launch.matmul.attention import MOST_GAIN, attention
from fastnorm.operators.base import Layout, Operator, like, only_in_plans
from fastnorm.operators.chains import Chain


class AttentionOptions(NamedTuple):
    on_scores: Chain | None
    scores: Shape  # the shape in which the chain sees them
    clears_nans: bool


def _number(chain: Chain, place: int) -> float:
    """Returns the constant at that place in the chain, or NaN if it is not a constant."""
    term = chain.terms[place - len(chain.dtypes)] if place >= len(chain.dtypes) else None
    return float(term.number) if term and term.name == "constant" else np.nan


def _gain(chain: Chain, place: int) -> float:
    """Returns how many times the score the value at that place can be, or NaN if that is not known."""
    if place < len(chain.dtypes):
        return 1.0 if place == 0 else np.nan
    term, gain = chain.terms[place - len(chain.dtypes)], np.nan
    if term.name == "tanh":
        gain = _gain(chain, term.arguments[0])
    elif term.name == "multiply":
        scaled, factor = sorted(term.arguments, key=lambda argument: not np.isnan(_number(chain, argument)))
        gain = _gain(chain, scaled) * abs(_number(chain, factor))
    elif term.name == "divide":
        gain = _gain(chain, term.arguments[0]) / (abs(_number(chain, term.arguments[1])) or np.nan)
    return gain if gain <= MOST_GAIN else np.nan


def _hiding(chain: Chain) -> Hiding:
    """Describes the mask that the chain applies last, if it alone shows which scores are not needed."""
    last, masks = chain.terms[-1], range(1, len(chain.dtypes))
    if last.name == "where" and (mask := last.arguments[0]) in masks and chain.dtypes[mask].kind == "b":
        for by_true, place in zip((True, False), last.arguments[1:]):
            if (score := _number(chain, place)) < HIDDEN_SCORE:
                return Hiding(mask, by_true, score)
    for mask, scores in (last.arguments, last.arguments[::-1]) if last.name == "add" else ():
        if mask in masks and chain.dtypes[mask] == chain.compute and (gain := _gain(chain, scores)) >= 0:
            return Hiding(mask, gain=gain)
    return Hiding()


def adjustment(
    options: AttentionOptions, operands: Sequence[Array], out: Array
) -> tuple[Epilogue | None, Hiding]:
    """Returns the program on the scores, and what it hides."""
    if not (chain := options.on_scores):
        return None, Hiding()
    operands = np.zeros((), out.dtype), *operands
    return chain.as_epilogue(operands, like(out, shape=options.scores)), _hiding(chain)


def _job(
    options: AttentionOptions,
    queue: Queue,
    queries: Array,
    keys: Array,
    values: Array,
    *operands: Array,
    out: Array,
) -> None:
    adjust, hiding = adjustment(options, operands, out)
    attention(queue, queries, keys, values, out, adjust, options.clears_nans, hiding)


# Its further inputs are the other operands of the chain `on_scores`.
ATTENTION = Operator[AttentionOptions](
    "attention",
    only_in_plans,
    lambda options, queries, keys, values, *_: like(values, shape=(*options.scores[:-1], values.shape[-1])),
    job=_job,
    inputs=("queries", "keys", "values", "*operands"),
    layout=Layout.ROWS,
    strided=True,
)


def _with_dense_rows(_: None, x: Region) -> Region:
    if x.strides[-1] not in (0, x.itemsize):
        raise NeedsCopy
    return x


# The result is a view, unless the elements of a row lie apart.
IN_ROWS = Operator[None](
    "copy",
    _with_dense_rows,
    lambda _, x: like(x),
    job=lambda _, queue, x, out: copy(queue, out, x),
    is_view=True,
    layout=Layout.C_ORDER,
)
