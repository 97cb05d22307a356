"""Joins two products and the softmax between them, once the arithmetic on the scores has become a chain."""

from typing import Any

import numpy as np

from fastnorm._native.runtime._launch import MOST_AXES
from fastnorm.arrays.arguments import FLOAT32, FLOAT64, Shape
from fastnorm.arrays.memory import dense_strides
from fastnorm.arrays.region import NeedsCopy, Region, broadcast_to
from fastnorm.executor.queue import Array, Queue
from fastnorm.graph.ir import Node, Value
from fastnorm.graph.passes.fusion import CHAIN, Chain
from fastnorm.graph.passes.patterns import Capture, op, reshaped
from fastnorm.graph.passes.rewrite import Match, Rule
from fastnorm.launch.elementwise.copies import copy
from fastnorm.launch.elementwise.machine import MOST_OPERANDS, MOST_TERMS
from fastnorm.launch.matmul.products import HIDDEN_SCORE, MOST_GAIN, Hiding, attention
from fastnorm.operators.base import Layout, Operator, like
from fastnorm.operators.shapes import BROADCAST


def _number(chain: Chain, place: int) -> float:
    """NaN unless the value at that place is a constant."""
    term = chain.terms[place - len(chain.dtypes)] if place >= len(chain.dtypes) else None
    return float(term.number) if term and term.name == "constant" else np.nan


def _gain(chain: Chain, place: int) -> float:
    """How many times larger than the score the value at that place can be. NaN if that is not known."""
    if place < len(chain.dtypes):
        return 1.0 if place == 0 else np.nan
    term, gain = chain.terms[place - len(chain.dtypes)], np.nan
    if term.name == "tanh":
        gain = _gain(chain, term.arguments[0])
    elif term.name == "multiply":
        scaled, factor = sorted(term.arguments, key=lambda one: not np.isnan(_number(chain, one)))
        gain = _gain(chain, scaled) * abs(_number(chain, factor))
    elif term.name == "divide":
        gain = _gain(chain, term.arguments[0]) / (abs(_number(chain, term.arguments[1])) or np.nan)
    return gain if gain <= MOST_GAIN else np.nan


def _hiding(chain: Chain) -> Hiding:
    """The mask that the chain applies last, if it alone shows which scores are not needed."""
    last, masks = chain.terms[-1], range(1, len(chain.dtypes))
    if last.name == "where" and (mask := last.arguments[0]) in masks and chain.dtypes[mask].kind == "b":
        for by_true, place in zip((True, False), last.arguments[1:]):
            if (score := _number(chain, place)) < HIDDEN_SCORE:
                return Hiding(mask, by_true, score)
    for mask, scores in (last.arguments, last.arguments[::-1]) if last.name == "add" else ():
        if mask in masks and chain.dtypes[mask] == chain.compute and (gain := _gain(chain, scores)) >= 0:
            return Hiding(mask, gain=gain)
    return Hiding()


def _job(
    queue: Queue,
    queries: Array,
    keys: Array,
    values: Array,
    *operands: Array,
    on_scores: Chain | None,
    scores: Any,
    clears_nans: bool,
    out: Array,
) -> None:
    operands = np.zeros((), out.dtype), *operands
    adjust = on_scores.as_epilogue(operands, like(out, shape=scores)) if on_scores else None
    attention(
        queue, queries, keys, values, out, adjust, clears_nans, _hiding(on_scores) if on_scores else Hiding()
    )


# Its further inputs are the other operands of the chain `on_scores`, which sees the scores in that shape.
ATTENTION = Operator(
    "attention",
    None,
    lambda queries, keys, values, *_, scores, **__: like(values, shape=(*scores[:-1], values.shape[-1])),
    job=_job,
    layout=Layout.ROWS,
    strided=True,
)


def _with_dense_rows(x: Region) -> Region:
    if x.strides[-1] not in (0, x.itemsize):
        raise NeedsCopy
    return x


# A view, unless the elements of a row lie apart.
_IN_ROWS = Operator(
    "copy",
    _with_dense_rows,
    like,
    job=lambda queue, x, out: copy(queue, out, x),
    is_view=True,
    layout=Layout.C_ORDER,
)

_scores = op("matmul").named("scoring")
_operand, _masks = reshaped(_scores).named("operand"), (Capture("a mask"), Capture("another mask"))
_first, _second, _third = (op("elementwise", *_masks[:place], _operand) for place in range(3))
_adjusted = _scores | (_first | _second | _third).named("adjusted")
_weights = op("softmax", reshaped(_adjusted).named("logits")).named("softmax")
_cleared = op("elementwise", _weights).named("cleared")
_MIXED = op("matmul", reshaped(_weights | _cleared).named("weights"), Capture("values")).named("mixing")


def _clears_nans(node: Node) -> bool:
    """Whether the chain is ``where(isnan(x), 0, x)``, as PyTorch writes for rows that are all masked."""
    terms = [(term.name, term.arguments) for term in node.options["chain"].terms]
    is_zero = terms[1:2] == [("constant", ())] and node.options["chain"].terms[1].number == 0
    return is_zero and terms == [("isnan", (0,)), ("constant", ()), ("where", (1, 2, 0))]


def _reshaped_alike(match: Match, operand: Value, old: Shape, new: Shape) -> Value | None:
    """What broadcasts to the `new` shape as the operand does to the `old`, if a reshape gives it."""
    dense = Region(
        operand.shape, operand.dtype, dense_strides(operand.shape, operand.dtype.itemsize), operand
    )
    try:
        strides = broadcast_to(dense, old).reshape(new).strides
    except NeedsCopy:
        return None
    return match.traced(operand).reshape([1 if step == 0 else one for one, step in zip(new, strides)]).value


def _adjustment(match: Match) -> tuple[Chain | None, list[Value], Value] | None:
    """The one chain on the scores, its other operands, and its result."""
    scoring = match.node("scoring")
    if "adjusted" not in match:
        return scoring.options.get("epilogue"), scoring.inputs[2:], match["scoring"]
    node, result = match.node("adjusted"), match["adjusted"]
    first, operands = match["operand"], list(node.inputs)
    place = operands.index(first)
    chain, operands[place] = node.options["chain"].leading_with(place), operands[0]
    if first.shape != result.shape or chain.compute != result.dtype:
        return None
    # Where heads share keys or windows share masks, a reshape parts a scale or bias from the mask.
    if earlier := scoring.options.get("epilogue"):
        for operand in scoring.inputs[2:]:
            operands.append(_reshaped_alike(match, operand, match["scoring"].shape, result.shape))
        if (
            None in operands
            or len(operands) > MOST_OPERANDS
            or len(earlier.terms) + len(chain.terms) > MOST_TERMS
        ):
            return None
        chain = chain.after(earlier)
    return chain, operands[1:], result


def _in_rows(match: Match, mask: Value) -> Value:
    """A bias that is looked up for all heads at once has those innermost. All layers share one copy of it."""
    mask = node.inputs[0] if (node := mask.made_by(BROADCAST)) else mask
    if mask.shape[-1:] in ((), (1,)):
        return mask
    earlier = next((user.results for user in mask.users if user.operator is _IN_ROWS), None)
    return (earlier or match.trace.graph.append(_IN_ROWS, [mask], {}, [mask.like]))[0]


def _attention(match: Match) -> Any:
    scoring, mixing, logits = match.node("scoring"), match.node("mixing"), match["logits"]
    shape, factors = match["scoring"].shape, [*scoring.inputs[:2], match["values"]]
    found = _adjustment(match)
    if not found or ("cleared" in match and not _clears_nans(match.node("cleared"))):
        return None
    chain, operands, adjusted = found
    if (
        min(one.like.ndim for one in factors) < 2
        or any(one.like.size == 0 for one in factors)
        or {one.dtype for one in (*factors, adjusted, logits)} not in ({FLOAT32}, {FLOAT64})
        or any(one.shape[-1:] != shape[-1:] for one in (adjusted, logits))
        or match.node("softmax").options["axis"] != logits.like.ndim - 1
        or (match["weights"].shape, match.root.shape[:-1]) != (shape, shape[:-1])
        or max(len(shape), adjusted.like.ndim) > MOST_AXES
    ):
        return None
    options = {"on_scores": chain, "scores": adjusted.shape, "clears_nans": "cleared" in match}
    operands = [_in_rows(match, one) for one in operands]
    (made,) = match.trace.graph.append(ATTENTION, [*factors, *operands], options, [match.root.like])
    if after := mixing.options.get("epilogue"):
        (made,) = match.trace.graph.append(CHAIN, [made, *mixing.inputs[2:]], {"chain": after}, [made.like])
    return match.traced(made)


RULES = [Rule(_MIXED, _attention, "attention")]
