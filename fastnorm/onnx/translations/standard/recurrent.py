"""The usual LSTM and GRU layers have a kernel. In any other layer, each direction is a step with a body."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.graph.trace import Trace
from fastnorm.graph.translating import require
from fastnorm.onnx.translations.standard.gathers import up_to
from fastnorm.onnx.translations.standard.loops import TracedBody
from fastnorm.onnx.translations.table import Context, Function, known_array, standard, translates, widened
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Traced
from fastnorm.operators.options import RecurrentOptions
from fastnorm.operators.recurrent import CELLS

_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# Each activation maps to how many of alpha and beta it takes.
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

# A cell maps the projected input and the states to the new states, of which the first is also the output.
Cell = Callable[..., list[Traced]]


def _activate(
    context: Context, name: str, numbers: dict[str, float], x: Traced, clip: float | None = None
) -> Traced:
    x = x if clip is None else x.clip(-clip, clip)
    return standard(name, context, x, **numbers)


def _activations(
    context: Context, names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Function]:
    """Each activation that takes an alpha or a beta consumes the next one."""
    found: list[Function] = []
    supplies = [("alpha", list(alphas)), ("beta", list(betas))]
    for name in (_SPELLINGS[spelling.lower()] for spelling in names):
        numbers = {key: supply.pop(0) for key, supply in supplies[: _ACTIVATIONS[name]] if supply}
        found.append(partial(_activate, context, name, numbers))
    return found


def _lstm(
    recurrence: Traced,
    bias: Traced,
    activations: Sequence[Function],
    clip: float | None,
    peepholes: Traced | None = None,
    input_forget: int = 0,
) -> tuple[Traced, Cell]:
    gate_activation, input_activation, cell_activation = activations

    def gate_value(gate: Traced, number: int, state: Traced) -> Traced:
        return gate_activation(
            gate if peepholes is None else gate + np.split(peepholes, 3)[number] * state, clip
        )

    def iteration(projected: Traced, hidden: Traced, cell: Traced) -> list[Traced]:
        input_gate, output_gate, forget_gate, candidate = np.split(hidden @ recurrence + projected, 4, -1)
        input_gate = gate_value(input_gate, 0, cell)
        forget_gate = 1 - input_gate if input_forget else gate_value(forget_gate, 2, cell)
        cell = forget_gate * cell + input_gate * input_activation(candidate, clip)
        return [gate_value(output_gate, 1, cell) * cell_activation(cell), cell]

    return bias.sum(0), iteration


def _gru(
    recurrence: Traced,
    bias: Traced,
    activations: Sequence[Function],
    clip: float | None,
    linear_before_reset: int = 0,
) -> tuple[Traced, Cell]:
    (gate_activation, input_activation), gates = activations, 2 * recurrence.shape[0]

    def iteration(projected: Traced, hidden: Traced) -> list[Traced]:
        if linear_before_reset:
            update, reset, new = np.split(projected, 3, -1)
            old_update, old_reset, old = np.split(hidden @ recurrence + bias[1], 3, -1)
            update, new = update + old_update, new + gate_activation(reset + old_reset, clip) * old
        else:
            update, reset = np.split(hidden @ recurrence[:, :gates] + projected[:, :gates], 2, -1)
            new = (gate_activation(reset, clip) * hidden) @ recurrence[:, gates:] + projected[:, gates:]
        new = input_activation(new, clip)
        return [new + gate_activation(update, clip) * (hidden - new)]

    return bias[0] if linear_before_reset else bias.sum(0), iteration


def _rnn(
    recurrence: Traced, bias: Traced, activations: Sequence[Function], clip: float | None
) -> tuple[Traced, Cell]:
    return bias.sum(0), lambda projected, hidden: [activations[0](hidden @ recurrence + projected, clip)]


def _one_direction(
    context: Context,
    cell: Cell,
    projected: Traced,
    initial: list[Traced],
    lengths: Traced | None,
    backwards: bool,
) -> list[Traced]:
    sequences, count = [projected], len(initial)
    if lengths is not None:
        sequences.append((lengths > context.arange(projected.shape[0])[:, None])[..., None])
    sequences = [sequence[::-1] for sequence in sequences] if backwards else sequences

    def iteration(_: Trace, *values: Traced) -> list[Traced]:
        states = cell(values[count], *values[:count])
        pairs: list[tuple[Traced, Traced | int]] = [*zip(states, values), (states[0], 0)]
        return [new if lengths is None else np.where(values[-1], new, old) for new, old in pairs]

    *final, outputs = TracedBody(context, iteration, initial, sequences).scan()
    return [outputs[::-1] if backwards else outputs, *final]


def _by_kernel(
    x: Traced,
    weight: Traced,
    recurrence: Traced,
    bias: Traced,
    lengths: Traced | None,
    initial: list[Traced],
    reverses: bool,
) -> Sequence[Traced]:
    directions, rows, _ = recurrence.shape
    require(
        weight.shape[:-1] == (directions, rows),
        f"W of shape {weight.shape} does not fit R's {recurrence.shape}",
    )
    require(lengths is None or lengths.size in (1, x.shape[1]), "it needs a length for each sequence")
    shift, bias = bias.reshape(directions, 2, rows).swapaxes(0, 1)
    projected = x @ weight.reshape(directions * rows, -1).T + shift.ravel()
    projected = projected.reshape(*x.shape[:2], directions, rows).swapaxes(1, 2)
    lengths = None if lengths is None else np.broadcast_to(lengths, x.shape[1:2])
    return apply(CELLS, projected, recurrence, bias, lengths, *initial, options=RecurrentOptions(reverses))


def _layer(
    make_cell: Function,
    gates: int,
    states: int,
    default_activations: list[str],
    kernel_options: dict[str, int] | None = None,
) -> Function:
    """`make_cell` returns the bias of the input's projection, and the cell.

    `kernel_options` are the nonzero attributes of the variant that has a kernel.
    """

    def translate(
        context: Context,
        x: Traced,
        weight: Traced,
        recurrence: Traced,
        bias: Traced | None = None,
        lengths: Traced | None = None,
        *optional: Traced | None,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: Sequence[str] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        layout: int = 0,
        **options: int,
    ) -> tuple[Traced, ...]:
        def time_first(tensor: Traced) -> Traced:
            return tensor.swapaxes(0, 1) if layout else tensor

        x, size, directions = time_first(x), recurrence.shape[-1], _DIRECTIONS[direction]
        expected = len(directions), gates * (hidden_size or size), hidden_size or size
        per_direction, spellings = len(default_activations), activations or default_activations * 2
        require(recurrence.shape == expected, f"R must have shape {expected}, not {recurrence.shape}")
        require(x.ndim == 3, f"X must have 3 axes, not shape {x.shape}")
        lengths = None if lengths is None else up_to(context, lengths, x.shape[0])
        functions = _activations(context, spellings, activation_alpha, activation_beta)
        require(
            len(functions) >= per_direction * len(directions),
            f"it needs {per_direction} activations for each direction",
        )
        shape, found = (len(directions), x.shape[1], size), []
        initial = [
            context.zeros(shape, x.dtype) if state is None else np.broadcast_to(time_first(state), shape)
            for state in (*optional, None, None)[:states]
        ]
        bias = context.zeros((len(directions), 2 * gates * size), x.dtype) if bias is None else bias
        dtype, peepholes = x.dtype, [widened(tensor) for tensor in optional[states:] if tensor is not None]
        x, weight, recurrence, bias, *initial = map(widened, (x, weight, recurrence, bias, *initial))
        names = [_SPELLINGS[spelling.lower()] for spelling in spellings][: per_direction * len(directions)]
        if (
            (names, clip, len(peepholes)) == (default_activations * len(directions), None, 0)
            and {name: value for name, value in options.items() if value} == kernel_options
            and all(
                tensor.dtype == FLOAT32 and tensor.size for tensor in (x, weight, recurrence, bias, *initial)
            )
            and all(known_array(tensor) is not None for tensor in (recurrence, bias))
        ):
            results = _by_kernel(x, weight, recurrence, bias, lengths, initial, directions[0])
        else:
            for index, backwards in enumerate(directions):
                own = functions[index * per_direction : (index + 1) * per_direction]
                biases = bias[index].reshape(2, -1)
                shift, cell = make_cell(
                    recurrence[index].T,
                    biases,
                    own,
                    clip,
                    *(weights[index] for weights in peepholes),
                    **options,
                )
                projected, first = x @ weight[index].T + shift, [state[index] for state in initial]
                found.append(_one_direction(context, cell, projected, first, lengths, backwards))
            results = [np.stack(parts, -3) for parts in zip(*found)]
        outputs, *final = (result.astype(dtype, copy=False) for result in results)
        # The standard leaves open the final state of an empty sequence. ONNX Runtime gives zeros.
        if not x.shape[0]:
            final = [context.zeros(shape, dtype)] * states
        elif lengths is not None:
            final = [np.where(lengths.reshape(-1, 1) > 0, state, 0) for state in final]
        return outputs.transpose(2, 0, 1, 3) if layout else outputs, *map(time_first, final)

    return translate


_recurrent = partial(
    translates,
    activations=lambda names: all(str(name).lower() in _SPELLINGS for name in names),
    direction=tuple(_DIRECTIONS),
    layout=(0, 1),
)
_recurrent("LSTM", attributes=["input_forget"])(_layer(_lstm, 4, 2, ["Sigmoid", "Tanh", "Tanh"], {}))
_recurrent("GRU", attributes=["linear_before_reset"])(
    _layer(_gru, 3, 1, ["Sigmoid", "Tanh"], {"linear_before_reset": 1})
)
_recurrent("RNN")(_layer(_rnn, 1, 1, ["Tanh"]))
