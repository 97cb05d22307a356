"""PyTorch's exporters write an embedding bag as a Loop with an iteration for each bag. It becomes one step.

For 256 bags of 20 rows of 64 floats, that step is 40 to 140 times as fast as the Loop.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from fastnorm.graph.trace import Tracer
from fastnorm.graph.translating import as_tracer
from fastnorm.onnx.ir import OnnxGraph
from fastnorm.onnx.translations.standard.expressions import (
    STATE_VECTOR,
    Capture,
    Either,
    Expression,
    LoopParameter,
    Term,
    literal,
    match,
    outputs_of,
    zero_row,
)
from fastnorm.onnx.translations.table import Context, where
from fastnorm.operand.syntax import apply
from fastnorm.operators.bags import BAGS, can_bag
from fastnorm.operators.elementwise import of_ufunc
from fastnorm.operators.options import BagOptions
from fastnorm.operators.shapes import GATHER


def _for_loop(reduction: str) -> Term:
    """The TorchScript exporter's body is ``reduction(table[indices[starts[i]:ends[i]]] * weights[...])``."""
    start, end = (
        Expression("Unsqueeze", Expression("Gather", Capture(name), LoopParameter.ITERATION), [0])
        for name in ("starts", "ends")
    )
    rows = Expression("Gather", Capture("table"), Expression("Slice", Capture("indices"), start, end, [0]))
    weights = Expression("Unsqueeze", Expression("Slice", Capture("weights"), start, end, [0]), [1])
    bag = Expression(reduction, Either(rows, Expression("Mul", rows, weights)), [0], keepdims=0)
    return [Either(True, LoopParameter.CONDITION), bag]


def _while_loop(averages: bool) -> Term:
    """The dynamo exporter's body reduces ``rows[offsets[i]:offsets[i + 1]]``, where i is its one state."""
    second, third = (Expression("Add", STATE_VECTOR, step) for step in (1, 2))
    start = Expression("Slice", Capture("offsets"), STATE_VECTOR, second)
    end = Expression("Slice", Capture("offsets"), second, third)
    rows = Expression("Slice", Capture("rows"), start, end)
    bag = total = Expression("ReduceSum", rows, [0])
    if averages:
        # The last bag's sum is divided by the number of all the indices from its start on.
        length = Capture("length")
        rest = Expression(
            "Sub", Either(Expression("Shape", Capture("indices"), start=0, end=1), length, [length]), start
        )
        has_any = Expression("Greater", rest, Either(Expression("CastLike", 0, rest), 0))
        last_mean = Expression(
            "If", has_any, Expression("Div", total, Expression("Cast", rest, to=TensorProto.FLOAT)), total
        )
        last = Either(Expression("Sub", Capture("count"), 1), Capture("last"))
        is_last = Expression("Equal", LoopParameter.STATE, last)
        bag = Expression("If", is_last, last_mean, Expression("ReduceMean", rows, [0]))
    following = Expression("Add", LoopParameter.STATE, 1)
    row = Expression("If", Expression("Equal", start, end), zero_row(Capture("width")), bag)
    return [Expression("Less", following, Capture("count")), following, row]


# By the number of states, and then by whether the loop averages.
_PATTERNS = {
    0: {False: _for_loop("ReduceSum"), True: _for_loop("ReduceMean")},
    1: {averages: _while_loop(averages) for averages in (False, True)},
}


class _BagLoop(NamedTuple):
    trip_count: Tracer
    condition: Tracer
    averages: bool
    captured: Mapping[str, Tracer]


def bags_of(
    context: Context,
    body: OnnxGraph,
    trip_count: Tracer,
    condition: Tracer,
    states: Sequence[Tracer | list[Tracer]],
    outer: Sequence[Tracer | list[Tracer]],
) -> tuple[Tracer, ...] | None:
    """Return the Loop's results, or None if it is no such loop. `outer` is what its body reads."""
    first_states = [state for state in states if isinstance(state, Tracer)]
    if len(first_states) != len(states) or len(states) not in _PATTERNS:
        return None
    terms: dict[str, Term] = dict(zip(dict(body.parameters), LoopParameter))
    for name, value in zip(body.inputs, outer):
        if isinstance(value, Tracer):
            terms[name] = value if (constant := literal(value.value.data)) is None else constant
    outputs = outputs_of(body, terms)
    for averages, pattern in _PATTERNS[len(states)].items():
        if (captured := match(pattern, outputs)) is not None:
            tensors = {
                name: as_tracer(context.number(leaf)) if isinstance(leaf, int) else leaf
                for name, leaf in captured.items()
            }
            loop = _BagLoop(trip_count, condition, averages, tensors)
            return (
                _while_loop_results(context, loop, *first_states)
                if states
                else _for_loop_results(context, loop)
            )
    return None


def _are_bounds(*vectors: Tracer) -> bool:
    return all((vector.ndim, vector.dtype.kind) == (1, "i") for vector in vectors)


def _for_loop_results(context: Context, loop: _BagLoop) -> tuple[Tracer] | None:
    table, indices, starts, ends = (loop.captured[name] for name in ("table", "indices", "starts", "ends"))
    weights = loop.captured.get("weights")
    if not (can_bag(table, indices, weights) and _are_bounds(starts, ends)):
        return None
    bags = context.arange(where(loop.condition & (loop.trip_count > 0), loop.trip_count, 0).item())
    return (
        apply(BAGS, table, indices, starts[bags], ends[bags], weights, options=BagOptions(loop.averages)),
    )


def _lookup_of(context: Context, rows: Tracer) -> tuple[Tracer, Tracer, Tracer | None]:
    """Return a table, indices and weights that give these rows, so that they need not be written out."""
    if product := rows.value.made_by(of_ufunc(np.multiply)):
        taken, weights = product.inputs
        gather = taken.made_by(GATHER)
        if gather and gather.options.wraps and weights.shape == (taken.shape[0], 1):
            table, *indices = (Tracer(context.trace, value) for value in gather.inputs)
            if len(indices) == 1 and taken.shape == rows.shape:
                return table, indices[0], Tracer(context.trace, weights)[:, 0]
    return rows, as_tracer(context.arange(rows.shape[0])), None


def _last_divisor(context: Context, captured: Mapping[str, Tracer], bags: int) -> Tracer | None:
    """Return what the last bag's sum is divided by, or None if the loop singles out another bag."""
    last, indices = captured.get("last"), captured.get("indices")
    if last is not None and (last.value.elements is None or last.size != 1 or last.item() != bags - 1):
        return None
    if indices is not None and not indices.ndim:
        return None
    length = captured["length"] if indices is None else context.number(indices.shape[0])
    if length.size != 1 or length.ndim > 1:
        return None
    rest = length - captured["offsets"][bags - 1 : bags]
    return where(rest > 0, rest, 1)


def _while_loop_results(context: Context, loop: _BagLoop, first: Tracer) -> tuple[Tracer, Tracer] | None:
    count, offsets, rows, width = (loop.captured[name] for name in ("count", "offsets", "rows", "width"))
    scalars = loop.trip_count, loop.condition, first, count, width
    are_known = all(scalar.value.elements is not None and scalar.ndim == 0 for scalar in scalars)
    if not (are_known and _are_bounds(offsets) and loop.condition.item() and first.item() == 0):
        return None
    bags = count.item()
    if rows.shape[1:] != (width.item(),) or not 0 < bags < offsets.shape[0] or loop.trip_count.item() < bags:
        return None
    table, indices, weights = _lookup_of(context, rows)
    if not can_bag(table, indices, weights):
        return None
    starts, ends = offsets[:bags], offsets[1 : bags + 1]
    result = apply(BAGS, table, indices, starts, ends, weights, options=BagOptions(loop.averages))
    if loop.averages:
        if (divisor := _last_divisor(context, loop.captured, bags)) is None:
            return None
        last = apply(
            BAGS, table, indices, starts[-1:], ends[-1:], weights, options=BagOptions(averages=False)
        )
        is_last = context.arange(bags)[:, None] == context.number(bags - 1)
        result = where(is_last, last / divisor.astype(last.dtype), result)
    return count.astype(first.dtype), result[:, None]
