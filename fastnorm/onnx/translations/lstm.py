"""LSTM, unrolled over the sequence."""

from typing import Any

import numpy as np

from fastnorm.onnx.translations.table import Context, require, translates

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
    x: Any, times: range, lengths: Any, clip: float | None, *parameters: Any
) -> tuple[Any, Any, Any]:
    weight, recurrence, bias, hidden, cell, peepholes = parameters
    projected, outputs = x @ weight.T + bias.reshape(2, -1).sum(0), {}
    for time in times:
        new_hidden, new_cell = _cell(hidden @ recurrence.T + projected[time], cell, peepholes, clip)
        if lengths is None:
            outputs[time], hidden, cell = new_hidden, new_hidden, new_cell
        else:
            going = (lengths > time)[:, None]
            outputs[time] = np.where(going, new_hidden, 0)
            hidden, cell = np.where(going, new_hidden, hidden), np.where(going, new_cell, cell)
    return np.stack([outputs[time] for time in sorted(times)]), hidden, cell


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
        return context.constant(np.broadcast_to(np.zeros((), x.dtype), shape))

    x, size = time_first(x), recurrence.shape[-1]
    forward = range(len(x))
    ways = {"forward": [forward], "reverse": [forward[::-1]], "bidirectional": [forward, forward[::-1]]}[
        direction
    ]
    expected = len(ways), 4 * (hidden_size or size), hidden_size or size
    require(recurrence.shape == expected, f"R must have shape {expected}, not {recurrence.shape}")
    require(len(x), "the sequence is empty")
    # Unrolling a long sequence takes a while, so the limit is checked first.
    context.reserve(len(x) * x.shape[1] * 4 * size * x.dtype.itemsize)
    context.unroll(len(x) * len(ways))
    states = [
        zeros(len(ways), x.shape[1], size) if one is None else time_first(one) for one in (hidden, cell)
    ]
    parameters = weight, recurrence, zeros(len(ways), 8 * size) if bias is None else bias, *states, peepholes
    found = [
        _one_direction(x, times, lengths, clip, *(None if one is None else one[way] for one in parameters))
        for way, times in enumerate(ways)
    ]
    outputs, hidden, cell = (np.stack(parts, -3) for parts in zip(*found))
    return outputs.transpose(2, 0, 1, 3) if layout else outputs, time_first(hidden), time_first(cell)
