"""Joins two products and the softmax between them, once the arithmetic on the scores has become a chain."""

from typing import Any

from fastnorm._native.runtime._launch import MOST_AXES
from fastnorm.arrays.arguments import FLOAT32, FLOAT64, Shape
from fastnorm.arrays.memory import dense_strides
from fastnorm.arrays.region import NeedsCopy, Region, broadcast_to
from fastnorm.graph.ir import Value
from fastnorm.graph.passes.patterns import Capture, op, reshaped
from fastnorm.graph.passes.rewrite import Match, Rule
from fastnorm.launch.elementwise.machine import MOST_OPERANDS, MOST_TERMS
from fastnorm.operators.chains import CHAIN, Chain
from fastnorm.operators.fused_attention import ATTENTION, IN_ROWS, AttentionOptions
from fastnorm.operators.options import AxisOptions
from fastnorm.operators.products import MATMUL
from fastnorm.operators.reductions import SOFTMAX
from fastnorm.operators.shapes import BROADCAST

_scores = op(MATMUL).named("scoring")
_operand, _masks = reshaped(_scores).named("operand"), (Capture("a mask"), Capture("another mask"))
_first, _second, _third = (op(CHAIN, *_masks[:place], _operand) for place in range(3))
_adjusted = _scores | (_first | _second | _third).named("adjusted")
_weights = op(SOFTMAX, reshaped(_adjusted).named("logits")).named("softmax")
_cleared = op(CHAIN, _weights).named("cleared")
_MIXED = op(MATMUL, reshaped(_weights | _cleared).named("weights"), Capture("values")).named("mixing")


def _clears_nans(chain: Chain) -> bool:
    """Whether the chain is ``where(isnan(x), 0, x)``, as PyTorch writes for rows that are all masked."""
    terms = [(term.name, term.arguments) for term in chain.terms]
    is_zero = terms[1:2] == [("constant", ())] and chain.terms[1].number == 0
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
        return scoring.epilogue, scoring.epilogue_operands, match["scoring"]
    node, result = match.node("adjusted", Chain), match["adjusted"]
    first, operands = match["operand"], list(node.inputs)
    place = operands.index(first)
    chain, operands[place] = node.options.leading_with(place), operands[0]
    if first.shape != result.shape or chain.compute != result.dtype:
        return None
    # Where heads share keys or windows share masks, a reshape parts a scale or bias from the mask.
    if earlier := scoring.epilogue:
        for operand in scoring.epilogue_operands:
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
    mask = node.source if (node := mask.made_by(BROADCAST)) else mask
    if mask.shape[-1:] in ((), (1,)):
        return mask
    earlier = next((user.results for user in mask.users if user.operator is IN_ROWS), None)
    return (earlier or match.trace.graph.append(IN_ROWS, [mask], None, [mask.like]))[0]


def _attention(match: Match) -> Any:
    scoring, mixing, logits = match.node("scoring"), match.node("mixing"), match["logits"]
    shape, factors = match["scoring"].shape, [scoring.input("a"), scoring.input("b"), match["values"]]
    found = _adjustment(match)
    if not found or ("cleared" in match and not _clears_nans(match.node("cleared", Chain).options)):
        return None
    chain, operands, adjusted = found
    if (
        min(one.like.ndim for one in factors) < 2
        or any(one.like.size == 0 for one in factors)
        or {one.dtype for one in (*factors, adjusted, logits)} not in ({FLOAT32}, {FLOAT64})
        or any(one.shape[-1:] != shape[-1:] for one in (adjusted, logits))
        or match.node("softmax", AxisOptions).options.axis != logits.like.ndim - 1
        or (match["weights"].shape, match.root.shape[:-1]) != (shape, shape[:-1])
        or max(len(shape), adjusted.like.ndim) > MOST_AXES
    ):
        return None
    options = AttentionOptions(chain, adjusted.shape, clears_nans="cleared" in match)
    operands = [_in_rows(match, one) for one in operands]
    (made,) = match.trace.graph.append(ATTENTION, [*factors, *operands], options, [match.root.like])
    if after := mixing.epilogue:
        (made,) = match.trace.graph.append(CHAIN, [made, *mixing.epilogue_operands], after, [made.like])
    return match.traced(made)


RULES = [Rule(_MIXED, _attention, "attention")]
