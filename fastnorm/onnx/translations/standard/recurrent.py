"""LSTM, GRU and RNN. The usual layers have a kernel; in any other, each direction is a step with a body."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.onnx.translations.standard.gathers import up_to
from fastnorm.onnx.translations.standard.loops import TracedBody
from fastnorm.onnx.translations.table import Context, Function, require, standard, translates, widened
from fastnorm.operand.syntax import apply
from fastnorm.operators.options import RecurrentOptions
from fastnorm.operators.recurrent import CELLS

_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# For each activation, how many of alpha and beta it takes.
_ACTIVATIONS = dict.fromkeys("Relu Tanh Sigmoid Softsign Softplus".split(), 0)
_ACTIVATIONS |= {
    "LeakyRelu": 1,
    "ThresholdedRelu": 1,
    "Elu": 1,
    "HardSigmoid": 2,
    "Affine": 2,
    "ScaledTanh": 2,
}
_SPELLINGS = {name.lower(): name for name in _ACTIVATIONS}

# From the projected input and the states to the new states, of which the first is also the output.
Cell = Callable[..., list[Any]]


def _activate(context: Context, name: str, numbers: Any, x: Any, clip: float | None = None) -> Any:
    x = x if clip is None else x.clip(-clip, clip)
    return standard(name, context, x, **numbers)


def _activations(context: Context, names: Sequence[str], alphas: Any, betas: Any) -> list[Function]:
    """Alphas and betas go in turn to the activations that take them."""
    found: list[Function] = []
    supplies = [("alpha", list(alphas)), ("beta", list(betas))]
    for name in (_SPELLINGS[one.lower()] for one in names):
        numbers = {key: supply.pop(0) for key, supply in supplies[: _ACTIVATIONS[name]] if supply}
        found.append(partial(_activate, context, name, numbers))
    return found


def _lstm(
    recurrence: Any, bias: Any, activations: Any, clip: Any, peepholes: Any = None, input_forget: int = 0
) -> tuple[Any, Cell]:
    gating, of_input, of_cell = activations

    def opened(gate: Any, number: int, state: Any) -> Any:
        return gating(gate if peepholes is None else gate + np.split(peepholes, 3)[number] * state, clip)

    def turn(projected: Any, hidden: Any, cell: Any) -> list[Any]:
        into, out, forget, new = np.split(hidden @ recurrence + projected, 4, -1)
        into = opened(into, 0, cell)
        cell = (1 - into if input_forget else opened(forget, 2, cell)) * cell + into * of_input(new, clip)
        return [opened(out, 1, cell) * of_cell(cell), cell]

    return bias.sum(0), turn


def _gru(
    recurrence: Any, bias: Any, activations: Any, clip: Any, linear_before_reset: int = 0
) -> tuple[Any, Cell]:
    (gating, of_input), gates = activations, 2 * recurrence.shape[0]

    def turn(projected: Any, hidden: Any) -> list[Any]:
        if linear_before_reset:
            update, reset, new = np.split(projected, 3, -1)
            old_update, old_reset, old = np.split(hidden @ recurrence + bias[1], 3, -1)
            update, new = update + old_update, new + gating(reset + old_reset, clip) * old
        else:
            update, reset = np.split(hidden @ recurrence[:, :gates] + projected[:, :gates], 2, -1)
            new = (gating(reset, clip) * hidden) @ recurrence[:, gates:] + projected[:, gates:]
        new = of_input(new, clip)
        return [new + gating(update, clip) * (hidden - new)]

    return bias[0] if linear_before_reset else bias.sum(0), turn


def _rnn(recurrence: Any, bias: Any, activations: Any, clip: Any) -> tuple[Any, Cell]:
    return bias.sum(0), lambda projected, hidden: [activations[0](hidden @ recurrence + projected, clip)]


def _one_direction(
    context: Context, cell: Cell, projected: Any, initial: list[Any], lengths: Any, backwards: bool
) -> list[Any]:
    sequences, count = [projected], len(initial)
    if lengths is not None:
        sequences.append((lengths > context.arange(projected.shape[0])[:, None])[..., None])
    sequences = [one[::-1] for one in sequences] if backwards else sequences

    def turn(_: Any, *values: Any) -> list[Any]:
        states = cell(values[count], *values[:count])
        pairs = [*zip(states, values), (states[0], 0)]
        return [new if lengths is None else np.where(values[-1], new, old) for new, old in pairs]

    *final, outputs = TracedBody(context, turn, initial, sequences).scan()
    return [outputs[::-1] if backwards else outputs, *final]


def _by_kernel(
    x: Any, weight: Any, recurrence: Any, bias: Any, lengths: Any, initial: list[Any], reverses: bool
) -> Any:
    ways, rows, _ = recurrence.shape
    require(
        weight.shape[:-1] == (ways, rows), f"W of shape {weight.shape} does not fit R's {recurrence.shape}"
    )
    require(lengths is None or lengths.size in (1, x.shape[1]), "it needs a length for each sequence")
    shift, bias = bias.reshape(ways, 2, rows).swapaxes(0, 1)
    projected = x @ weight.reshape(ways * rows, -1).T + shift.ravel()
    projected = projected.reshape(*x.shape[:2], ways, rows).swapaxes(1, 2)
    lengths = None if lengths is None else np.broadcast_to(lengths, x.shape[1:2])
    return apply(CELLS, projected, recurrence, bias, lengths, *initial, options=RecurrentOptions(reverses))


def _layer(
    make_cell: Function, gates: int, states: int, usual: list[str], of_kernel: dict[str, int] | None = None
) -> Function:
    """`make_cell` gives the bias of the input's projection, and the cell.

    `of_kernel` are the options, other than 0, of the form that has a kernel.
    """

    def translate(
        context: Context,
        x: Any,
        weight: Any,
        recurrence: Any,
        bias: Any = None,
        lengths: Any = None,
        *others: Any,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: Sequence[str] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        layout: int = 0,
        **options: int,
    ) -> Any:
        def time_first(one: Any) -> Any:
            return one.swapaxes(0, 1) if layout else one

        def zeros(*shape: int) -> Any:
            return context.full(shape, np.zeros((), x.dtype))

        x, size, ways = time_first(x), recurrence.shape[-1], _DIRECTIONS[direction]
        expected, each = (len(ways), gates * (hidden_size or size), hidden_size or size), len(usual)
        require(recurrence.shape == expected, f"R must have shape {expected}, not {recurrence.shape}")
        require(x.ndim == 3, f"X must have 3 axes, not shape {x.shape}")
        lengths = None if lengths is None else up_to(context, lengths, x.shape[0])
        functions = _activations(context, activations or usual * 2, activation_alpha, activation_beta)
        require(len(functions) >= each * len(ways), f"it needs {each} activations for each direction")
        shape, found = (len(ways), x.shape[1], size), []
        initial = [
            zeros(*shape) if one is None else np.broadcast_to(time_first(one), shape)
            for one in (*others, None, None)[:states]
        ]
        bias = zeros(len(ways), 2 * gates * size) if bias is None else bias
        dtype, peepholes = x.dtype, [widened(one) for one in others[states:] if one is not None]
        x, weight, recurrence, bias, *initial = map(widened, (x, weight, recurrence, bias, *initial))
        names = [_SPELLINGS[one.lower()] for one in activations or usual * 2][: each * len(ways)]
        if (
            (names, clip, len(peepholes)) == (usual * len(ways), None, 0)
            and {name: one for name, one in options.items() if one} == of_kernel
            and all(one.dtype == FLOAT32 and one.size for one in (x, weight, recurrence, bias, *initial))
            and all(one.value.data is not None for one in (recurrence, bias))
        ):
            results = _by_kernel(x, weight, recurrence, bias, lengths, initial, ways[0])
        else:
            for way, backwards in enumerate(ways):
                own, b = functions[way * each : (way + 1) * each], bias[way].reshape(2, -1)
                shift, cell = make_cell(
                    recurrence[way].T, b, own, clip, *(one[way] for one in peepholes), **options
                )
                projected, first = x @ weight[way].T + shift, [one[way] for one in initial]
                found.append(_one_direction(context, cell, projected, first, lengths, backwards))
            results = [np.stack(parts, -3) for parts in zip(*found)]
        outputs, *final = (one.astype(dtype, copy=False) for one in results)
        # The standard leaves open the final state of an empty sequence. ONNX Runtime gives zeros.
        if not x.shape[0]:
            final = [context.full(shape, np.zeros((), dtype))] * states
        elif lengths is not None:
            final = [np.where(lengths.reshape(-1, 1) > 0, one, 0) for one in final]
        return outputs.transpose(2, 0, 1, 3) if layout else outputs, *map(time_first, final)

    return translate


_recurrent = partial(
    translates,
    activations=lambda names: all(str(one).lower() in _SPELLINGS for one in names),
    direction=tuple(_DIRECTIONS),
    layout=(0, 1),
)
_recurrent("LSTM", attributes=["input_forget"])(_layer(_lstm, 4, 2, ["Sigmoid", "Tanh", "Tanh"], {}))
_recurrent("GRU", attributes=["linear_before_reset"])(
    _layer(_gru, 3, 1, ["Sigmoid", "Tanh"], {"linear_before_reset": 1})
)
_recurrent("RNN")(_layer(_rnn, 1, 1, ["Tanh"]))
