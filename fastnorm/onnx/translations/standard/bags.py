"""PyTorch's exporters write an embedding bag as a Loop with a turn for each bag. It becomes one step."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastnorm.graph.trace import Tracer
from fastnorm.onnx.translations.table import Context
from fastnorm.operand.syntax import apply
from fastnorm.operators.bags import BAGS, can_bag
from fastnorm.operators.elementwise import of_ufunc
from fastnorm.operators.options import BagOptions
from fastnorm.operators.shapes import GATHER

_MOST_STEPS, _LONGEST_TEXT = 40, 2000
_DEFAULTS = {"axis": 0, "allowzero": 0, "keepdims": 1, "noop_with_empty_axes": 0}


def _literal(array: Any) -> str | None:
    is_number = array is not None and array.size == 1 and array.dtype.kind in "bi"
    return str(array.tolist()) if is_number else None


def _spelled(graph: Any, outer: Mapping[str, str]) -> list[str]:
    """Each output as one expression, given those of the values that the graph reads."""
    texts = {"": "", **outer}
    for name, array in graph.weights.items():
        is_zeros = array.dtype.kind == "f" and array.shape[:-1] == (1,) and not array.any()
        texts[name] = f"zeros[{array.size}]" if is_zeros else _literal(array) or "?"
    for step in graph.nodes[:_MOST_STEPS]:
        parts = [texts.get(name, "?") for name in step.inputs[: 1 if step.operator == "If" else None]]
        for name, value in sorted(step.attributes.items(), key=lambda item: (item[0] != "axes", item[0])):
            if hasattr(value, "nodes"):
                parts += _spelled(value, texts)
            elif isinstance(value, np.ndarray):
                parts.append(_literal(value) or "?")
            elif _DEFAULTS.get(name, "") != value:
                parts.append(str(value) if name in ("axes", "value_int", "value_ints") else f"{name}={value}")
        text = f"{step.operator}({','.join(parts)})"
        if parts and (step.operator in ("Constant", "Identity") or re.fullmatch(_KEEPING, text)):
            text = parts[0]
        texts.update(zip(step.outputs, [text if len(text) <= _LONGEST_TEXT else "?"]))
    return [texts.get(name, "?") for name in graph.outputs]


def _pattern(text: str) -> re.Pattern[str]:
    """A word in braces stands for a value from outside, and ``<a|b>`` for a choice."""
    seen: set[str] = set()

    def value(found: re.Match[str]) -> str:
        name, is_new = found[1], found[1] not in seen
        seen.add(name)
        return rf"(?P<{name}>#\d+|\d+)" if is_new else f"(?P={name})"

    text = re.sub(r"[][()]", r"\\\g<0>", text).replace("<", "(?:").replace(">", ")")
    return re.compile(re.sub(r"\{(\w+)\}", value, text))


_KEEPING = r"CastLike\(\[?\d\]?,(Reshape\(state,\[-1\]\)|state)\)|Cast\((True|going),to=9\)"
_BOUNDS = "Unsqueeze(Gather({starts},turn),[0]),Unsqueeze(Gather({ends},turn),[0]),[0]"
_ROWS = f"Gather({{table}},Slice({{indices}},{_BOUNDS}))"
_WEIGHTED = f"Mul({_ROWS},Unsqueeze(Slice({{weights}},{_BOUNDS}),[1]))"
_COUNTED = [_pattern(f"<True|going> Reduce<Sum|Mean>({one},[0],keepdims=0)") for one in (_ROWS, _WEIGHTED)]
_AT = "Reshape(state,[-1])"
_RUN = f"Slice({{offsets}},{_AT},Add({_AT},1)),Slice({{offsets}},Add({_AT},1),Add({_AT},2))"
_SUM = f"ReduceSum(Slice({{rows}},{_RUN}),[0])"
# The last bag's sum is divided by the number of all the indices from its start on.
_REST = f"Sub(<Shape({{listed}},end=1,start=0)|<[|>{{length}}<]|>>,Slice({{offsets}},{_AT},Add({_AT},1)))"
_MEAN = (
    f"If(Equal(state,<Sub({{count}},1)|{{last}}>),{_SUM.replace('Sum', 'Mean')},"
    f"If(Greater({_REST},<CastLike(0,{_REST})|0>),{_SUM},Div({_SUM},Cast({_REST},to=1))))"
)
_WHILE = [
    _pattern(f"Less(Add(state,1),{{count}}) Add(state,1) If(Equal({_RUN}),{one},zeros[{{width}}])")
    for one in (_SUM, _MEAN)
]


def bags_of(
    context: Context, body: Any, most: Any, going: Any, states: Sequence[Any], read: Sequence[Any]
) -> Any:
    """The Loop's results, or None if it is no such loop. `read` are its body's values from outside."""
    if any(isinstance(one, list) for one in (*states, *read)) or len(states) > 1:
        return None
    outer = {f"#{number}": one for number, one in enumerate(read)}
    names = {name: _literal(one.value.data) or key for name, (key, one) in zip(body.inputs, outer.items())}
    names |= {name: text for (name, _), text in zip(body.parameters, ("turn", "going", "state"))}
    text = " ".join(_spelled(body, names))
    if not (found := next(filter(None, (one.fullmatch(text) for one in (*_COUNTED, *_WHILE))), None)):
        return None
    values = {
        name: outer[key] if key in outer else context.number(int(key))
        for name, key in found.groupdict().items()
        if key
    }
    if found.re in _WHILE:
        return _while_less(context, most, going, states[0], **values)
    return None if states else _counted(context, most, going, "ReduceMean" in text, **values)


def _are_bounds(*vectors: Any) -> bool:
    return all((one.ndim, one.dtype.kind) == (1, "i") for one in vectors)


def _counted(
    context: Context,
    most: Any,
    going: Any,
    averages: bool,
    table: Any,
    indices: Any,
    starts: Any,
    ends: Any,
    weights: Any = None,
) -> Any:
    if not (can_bag(table, indices, weights) and _are_bounds(starts, ends)):
        return None
    turns = context.arange(np.where(going, np.maximum(most, 0), 0).item())
    return apply(BAGS, table, indices, starts[turns], ends[turns], weights, options=BagOptions(averages))


def _sources(context: Context, rows: Any) -> tuple[Any, Any, Any]:
    """A table, indices and weights that give these rows, so that they need not be written out."""
    if product := rows.value.made_by(of_ufunc(np.multiply)):
        taken, weights = product.inputs
        node = taken.made_by(GATHER)
        if node and node.options.wraps and weights.shape == (taken.shape[0], 1):
            table, *indices = (Tracer(context.trace, one) for one in node.inputs)
            if len(indices) == 1 and taken.shape == rows.shape:
                return table, indices[0], Tracer(context.trace, weights)[:, 0]
    return rows, context.arange(rows.shape[0]), None


def _divisor(
    context: Context, bags: Any, offsets: Any, last: Any = None, listed: Any = None, length: Any = None
) -> Any:
    """Of the last bag's sum. None if the loop singles out another bag."""
    if last is not None and (last.value.elements is None or last.size != 1 or last.item() != bags - 1):
        return None
    if (length.size != 1 or length.ndim > 1) if listed is None else listed.ndim == 0:
        return None
    total = length if listed is None else context.number(listed.shape[0])
    return np.maximum(total - offsets[bags - 1 : bags], 1)


def _while_less(
    context: Context,
    most: Any,
    going: Any,
    first: Any,
    count: Any,
    offsets: Any,
    rows: Any,
    width: Any,
    **of_mean: Any,
) -> Any:
    known = [one.value.elements is not None and one.ndim == 0 for one in (most, going, first, count, width)]
    if not (all(known) and _are_bounds(offsets) and going.item() and first.item() == 0):
        return None
    bags = count.item()
    if rows.shape[1:] != (width.item(),) or not 0 < bags < offsets.shape[0] or most.item() < bags:
        return None
    table, indices, weights = _sources(context, rows)
    if not can_bag(table, indices, weights):
        return None
    bounds = offsets[:bags], offsets[1 : bags + 1]
    result = apply(BAGS, table, indices, *bounds, weights, options=BagOptions(bool(of_mean)))
    if of_mean:
        if (divisor := _divisor(context, bags, offsets, **of_mean)) is None:
            return None
        last = apply(
            BAGS, table, indices, *(one[-1:] for one in bounds), weights, options=BagOptions(averages=False)
        )
        is_last = context.arange(bags)[:, None] == context.number(bags - 1)
        result = np.where(is_last, last / divisor.astype(last.dtype), result)
    return count.astype(first.dtype), result[:, None]
