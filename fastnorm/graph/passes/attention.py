"""Fuses two products and the softmax between them, once the arithmetic on the scores has become a chain."""

from fastnorm._native.runtime._launch import MOST_AXES
from fastnorm.arrays.arguments import Shape
from fastnorm.arrays.region import NeedsCopy, broadcast_to
from fastnorm.graph.ir import Value
from fastnorm.graph.passes.patterns import Capture, op, reshaped
from fastnorm.graph.passes.rewrite import Declined, Match, require, require_one_compute_type, rule
from fastnorm.launch.elementwise.machine import MOST_OPERANDS, MOST_TERMS
from fastnorm.operators.base import Traced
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
    """Return whether the chain is ``where(isnan(x), 0, x)``, which PyTorch writes for fully masked rows."""
    terms = [(term.name, term.arguments) for term in chain.terms]
    is_zero = terms[1:2] == [("constant", ())] and chain.terms[1].number == 0
    return is_zero and terms == [("isnan", (0,)), ("constant", ()), ("where", (1, 2, 0))]


def _reshaped_alike(match: Match, operand: Value, old: Shape, new: Shape) -> Value:
    """Reshape the operand, so that it broadcasts to the `new` shape as it did to the `old` one."""
    try:
        strides = broadcast_to(operand.laid_out(), old).reshape(new).strides
    except NeedsCopy:
        raise Declined("an operand of the scores cannot follow their reshape") from None
    shape = [1 if stride == 0 else length for length, stride in zip(new, strides)]
    return match.value_of(match.traced(operand).reshape(shape))


def _adjustment(match: Match) -> tuple[Chain | None, list[Value], Value]:
    """Return all arithmetic on the scores as one chain, with its further operands and its result."""
    scoring = match.node("scoring")
    if "adjusted" not in match:
        return scoring.epilogue, scoring.epilogue_operands, match["scoring"]
    node, result = match.node("adjusted", Chain), match["adjusted"]
    first, operands = match["operand"], list(node.inputs)
    place = operands.index(first)
    chain, operands[place] = node.options.leading_with(place), operands[0]
    require(first.shape == result.shape, "a mask broadcasts the scores")
    require(chain.compute == result.dtype, "the arithmetic on the scores is in another dtype")
    # Where heads share keys or windows share masks, a reshape separates a scale or bias from the mask.
    if earlier := scoring.epilogue:
        for operand in scoring.epilogue_operands:
            operands.append(_reshaped_alike(match, operand, match["scoring"].shape, result.shape))
        fits = len(operands) <= MOST_OPERANDS and len(earlier.terms) + len(chain.terms) <= MOST_TERMS
        require(fits, "the arithmetic on the scores is too long for one program")
        chain = chain.after(earlier)
    return chain, operands[1:], result


def _in_rows(match: Match, mask: Value) -> Value:
    """A bias that is looked up for all heads at once has those innermost. All layers share one copy of it."""
    mask = node.source if (node := mask.made_by(BROADCAST)) else mask
    if mask.shape[-1:] in ((), (1,)):
        return mask
    earlier = next((user.results for user in mask.users if user.operator is IN_ROWS), None)
    return (earlier or match.graph.append(IN_ROWS, [mask], None, [mask.like]))[0]


@rule(_MIXED, reported_as="attention")
def fuse_attention(match: Match) -> Traced:
    """The fused kernel never stores all the scores.

    Before: softmax(f(q @ k, *masks)) @ v
    After: attention(q, k, v, *masks), which applies f to the scores
    """
    scoring, mixing, logits = match.node("scoring"), match.node("mixing"), match["logits"]
    shape, factors = match["scoring"].shape, [scoring.input("a"), scoring.input("b"), match["values"]]
    chain, operands, adjusted = _adjustment(match)
    if "cleared" in match:
        require(_clears_nans(match.node("cleared", Chain).options), "there is arithmetic after the softmax")
    require(
        all(factor.like.ndim >= 2 and factor.like.size != 0 for factor in factors),
        "a factor is a vector or empty",
    )
    require_one_compute_type(*(value.dtype for value in (*factors, adjusted, logits)))
    require(
        all(value.shape[-1:] == shape[-1:] for value in (adjusted, logits))
        and match.node("softmax", AxisOptions).options.axis == logits.like.ndim - 1,
        "the softmax is not over the keys",
    )
    require(
        (match["weights"].shape, match.root.shape[:-1]) == (shape, shape[:-1]),
        "the second product reshapes or broadcasts the scores",
    )
    require(max(len(shape), adjusted.like.ndim) <= MOST_AXES, "the scores have too many axes")
    options = AttentionOptions(chain, adjusted.shape, clears_nans="cleared" in match)
    operands = [_in_rows(match, operand) for operand in operands]
    (made,) = match.graph.append(ATTENTION, [*factors, *operands], options, [match.root.like])
    if after := mixing.epilogue:
        (made,) = match.graph.append(CHAIN, [made, *mixing.epilogue_operands], after, [made.like])
    return match.traced(made)


RULES = [fuse_attention]
