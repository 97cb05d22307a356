"""LSTM, as one step whose body is a cell."""

from typing import Any

import numpy as np

from fastnorm.onnx.translations.table import Context, require, translates, widened
from fastnorm.operand.syntax import apply
from fastnorm.operators.control import SCAN

_ACTIVATIONS = ["Sigmoid", "Tanh", "Tanh"]


def _cell(gates: Any, cell: Any, peepholes: Any, clip: float | None) -> tuple[Any, Any]:
    def opened(gate: Any, number: int, state: Any) -> Any:
        return limited(gate if peepholes is None else gate + np.split(peepholes, 3)[number] * state).sigmoid()

    def limited(gate: Any) -> Any:
        return gate if clip is None else gate.clip(-clip, clip)

    into, out, forget, new = np.split(gates, 4, -1)
    cell = opened(forget, 2, cell) * cell + opened(into, 0, cell) * np.tanh(limited(new))
    return opened(out, 1, cell) * np.tanh(cell), cell


def _one_direction(
    context: Context, x: Any, backwards: bool, lengths: Any, clip: float | None, *parameters: Any
) -> tuple[Any, Any, Any]:
    weight, recurrence, bias, hidden, cell, peepholes = parameters
    sequences, recurrence = [x @ weight.T + bias.reshape(2, -1).sum(0)], recurrence.T
    if lengths is not None:
        sequences.append((lengths > context.arange(x.shape[0])[:, None])[..., None])
    sequences = [one[::-1] for one in sequences] if backwards else sequences

    def turn(_: Any, hidden: Any, cell: Any, projected: Any, going: Any = None) -> list[Any]:
        new_hidden, new_cell = _cell(hidden @ recurrence + projected, cell, peepholes, clip)
        if going is None:
            return [new_hidden, new_cell, new_hidden]
        return [np.where(going, *one) for one in ((new_hidden, hidden), (new_cell, cell), (new_hidden, 0))]

    body, read = context.trace.body(turn, hidden, cell, *(one[0] for one in sequences))
    options = {"bodies": (body,), "states": 2, "sequences": len(sequences)}
    hidden, cell, outputs = apply(SCAN, hidden, cell, *sequences, *read, **options)
    return outputs[::-1] if backwards else outputs, hidden, cell


# The default activations take no alpha or beta.
@translates(
    "LSTM",
    activations=lambda names: [str(one).title() for one in names] in ([], _ACTIVATIONS, _ACTIVATIONS * 2),
    direction=("forward", "reverse", "bidirectional"),
    input_forget=(0,),
    layout=(0, 1),
)
def _lstm(
    context: Context,
    x: Any,
    weight: Any,
    recurrence: Any,
    bias: Any = None,
    lengths: Any = None,
    hidden: Any = None,
    cell: Any = None,
    peepholes: Any = None,
    *,
    activation_alpha: Any = None,
    activation_beta: Any = None,
    activations: Any = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> Any:
    def time_first(one: Any) -> Any:
        return one.swapaxes(0, 1) if layout else one

    def zeros(*shape: int) -> Any:
        return context.full(shape, np.zeros((), x.dtype))

    x, size = time_first(x), recurrence.shape[-1]
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    expected = len(ways), 4 * (hidden_size or size), hidden_size or size
    require(recurrence.shape == expected, f"R must have shape {expected}, not {recurrence.shape}")
    require(x.ndim == 3 and x.shape[0], "the sequence is empty, or has not 3 axes")
    shape = len(ways), x.shape[1], size
    states = [
        zeros(*shape) if one is None else np.broadcast_to(time_first(one), shape) for one in (hidden, cell)
    ]
    parameters = weight, recurrence, zeros(len(ways), 8 * size) if bias is None else bias, *states, peepholes
    found = [
        _one_direction(
            context,
            widened(x),
            backwards,
            lengths,
            clip,
            *(None if one is None else widened(one[way]) for one in parameters),
        )
        for way, backwards in enumerate(ways)
    ]
    outputs, hidden, cell = (np.stack(parts, -3).astype(x.dtype, copy=False) for parts in zip(*found))
    return outputs.transpose(2, 0, 1, 3) if layout else outputs, time_first(hidden), time_first(cell)
