"""Loop and Scan: one step with a body, if all turns have the same shapes and the results' are known.

Any other is deferred. It ends a stage, and its body is then run turn by turn, as a model of its own.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from fastnorm.graph.ir import Graph
from fastnorm.graph.trace import apply_with_bodies
from fastnorm.onnx.translations.standard.bags import bags_of
from fastnorm.onnx.translations.standard.control import NOT_A_STEP, are_copied_by_kernel, have_one_shape
from fastnorm.onnx.translations.table import Context, Deferred, require, translates, widened
from fastnorm.operators.base import Operator
from fastnorm.operators.control import SCAN, WHILE
from fastnorm.operators.options import LoopOptions

# Runs a deferred body on its parameters, while so many more bytes are held.
Turn = Callable[[Sequence[np.ndarray], int], list[np.ndarray]]
# Of an array, besides its elements.
_ARRAY_BYTES = 256
_BYTES = attrgetter("nbytes")


def _scans(graph: Graph) -> bool:
    return any(node.operator is SCAN or any(map(_scans, node.bodies)) for node in graph.ordered())


class TracedBody:
    """``turn(trace, *states, *elements)`` gives the new states, and then what is stacked.

    The elements are those of `sequences`, along their first axes.
    """

    def __init__(
        self,
        context: Context,
        turn: Callable[..., list[Any]],
        states: Sequence[Any],
        sequences: Sequence[Any] = (),
    ) -> None:
        self._context, self._states, self._sequences = context, states, sequences
        given = [*states, *(context.full(one.shape[1:], np.zeros((), one.dtype)) for one in sequences)]

        def widely(trace: Any, *values: Any) -> list[Any]:
            self._results = turn(trace, *(a.astype(b.dtype, copy=False) for a, b in zip(values, given)))
            for old, new in zip(states, self._results):
                require(old.dtype == new.dtype and have_one_shape(old, new), "a state changes its shape")
            return list(map(widened, self._results))

        self._graph, self._read = context.trace.body(widely, *map(widened, given))
        require(are_copied_by_kernel([*given, *self._results]), "a value has too many axes")
        require(not (sequences and _scans(self._graph)), "the runner advances through one loop only")

    def _step(self, operator: Operator[LoopOptions], sequences: Sequence[Any]) -> list[Any]:
        inputs = *map(widened, (*self._states, *sequences)), *self._read
        made = apply_with_bodies(
            operator, inputs, LoopOptions(len(self._states), len(sequences)), (self._graph,)
        )
        return [one.astype(result.dtype, copy=False) for one, result in zip(made, self._results)]

    def while_first_state(self) -> list[Any]:
        return self._step(WHILE, ())

    def scan(self, *others: Any) -> list[Any]:
        """Over its sequences, or over others with such elements."""
        if (sequences := others or self._sequences)[0].shape[0]:
            return self._step(SCAN, sequences)
        stacked = self._results[len(self._states) :]
        return [
            *self._states,
            *(self._context.full((0, *one.shape), np.zeros((), one.dtype)) for one in stacked),
        ]


def _in_turns(
    body: Any, turn: Turn, states: list[Any], parameters: Callable[[list[Any]], Iterable[Any]]
) -> list[np.ndarray]:
    """`parameters` gives those of each turn, from the list that holds the states."""
    count, held = len(states), 0
    rows: list[list[np.ndarray]] = []
    for given in parameters(states):
        results = turn(given, held + sum(map(_BYTES, states)))
        states[:] = results[:count]
        if row := results[count:]:
            rows.append(row)
            held += 2 * sum(map(_BYTES, row)) + _ARRAY_BYTES * len(row)  # stacking copies them
    if rows:
        return [*states, *map(_stacked, zip(*rows))]
    return [*states, *itertools.starmap(_never_made, body.output_types[count:])]


def _stacked(parts: Sequence[np.ndarray]) -> np.ndarray:
    require(
        len({one.shape for one in parts}) == 1,
        "stacking values that do not have the same shape at each turn is not supported",
    )
    return np.array(parts)


def _never_made(dtype: Any, shape: Any) -> np.ndarray:
    require(dtype is not None, "it takes no turn, and its body does not declare the type of each output")
    return np.empty([0, *(0 if isinstance(one, str) else one for one in shape or ())], dtype)


def _head(body: Any, number: Any, going: Any) -> list[Any]:
    """The number of a turn and its condition, with as many axes as the body declares."""
    return [one.reshape([1] * rank) for one, (_, rank) in zip((number, going), body.parameters)]


def _loop_in_turns(body: Any, turn: Turn, most: Any, going: Any, *initial: Any) -> list[np.ndarray]:
    def parameters(states: list[Any]) -> Iterable[Any]:
        counter, true = _head(body, np.array(0), np.array(True))
        for number in range(most.item()):
            if not states[0].item():
                return
            counter.fill(number)  # no result shares its memory
            yield counter, true, *states[1:]

    return _in_turns(body, turn, [going, *initial], parameters)[1:]


def _traced_loop(
    context: Context, body: Any, states: Sequence[Any], most: Any, going: Any
) -> Callable[[], Any]:
    def turn(trace: Any, number: Any, *values: Any) -> list[Any]:
        return context.translate(body, trace, *_head(body, number, trace.constant(np.array(True))), *values)

    def until_done(trace: Any, _: object, number: Any, *values: Any) -> list[Any]:
        goes_on, *results = turn(trace, number, *values)
        return [goes_on.reshape(()).astype(bool, copy=False) & (number + 1 < most), number + 1, *results]

    def counted(trace: Any, *values: Any) -> list[Any]:
        goes_on, *results = turn(trace, values[-1], *values[:-1])
        require(goes_on.item(), "it ends early")
        return results

    if len(body.outputs) == 1 + len(states):
        traced = TracedBody(context, until_done, [going & (most > 0), context.number(0), *states])
        return lambda: traced.while_first_state()[2:]
    traced = TracedBody(context, counted, states, [context.arange(1)])
    return lambda: traced.scan(context.arange(np.where(going, np.maximum(most, 0), 0).item()))


def _own_inputs(body: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    """The values that the body reads from the graphs around it come last."""
    own = inputs[: len(inputs) - len(body.inputs)]
    require(
        len(own) == len(body.parameters), f"it has {len(own)} inputs, and its body {len(body.parameters)}"
    )
    return own


@translates("Loop", keeps_type=False)
def _loop(context: Context, *inputs: Any, body: Any) -> Any:
    limit, going, *states = _own_inputs(body, inputs)
    require(len(body.outputs) > max(len(states), context.outputs), "its body has too few outputs")
    require(limit is None or limit.dtype.kind in "iu", "the number of turns must be an integer")
    most = context.trace.constant(np.array(2**63 - 1)) if limit is None else limit.reshape(())
    going = (
        context.trace.constant(np.array(True))
        if going is None
        else going.reshape(()).astype(bool, copy=False)
    )
    if (bags := bags_of(context, body, most, going, states, inputs[2 + len(states) :])) is not None:
        return bags
    try:
        require(limit is not None or len(body.outputs) == 1 + len(states), "its results have no known length")
        finish = _traced_loop(context, body, states, most, going)
    except NOT_A_STEP:
        return Deferred(body, [most, going, *states], partial(_loop_in_turns, body))
    return tuple(finish())


def _for_each(values: Sequence[Any], axes: Any, directions: Any) -> Iterable[tuple[Any, int, int]]:
    """Each with its axis and its step along that."""
    axes, directions = (given or [0] * len(values) for given in (axes, directions))
    require(len(axes) == len(directions) == len(values), f"it needs {len(values)} axes and directions")
    return zip(values, axes, (-1 if one else 1 for one in directions))


@translates("Scan", keeps_type=False)
def _scan(
    context: Context,
    *inputs: Any,
    body: Any,
    num_scan_inputs: int,
    scan_input_axes: Any = None,
    scan_input_directions: Any = None,
    scan_output_axes: Any = None,
    scan_output_directions: Any = None,
) -> Any:
    own = _own_inputs(body, inputs)
    count = len(own) - num_scan_inputs
    require(0 <= count < len(own), f"num_scan_inputs must be from 1 to {len(own)}, not {num_scan_inputs}")
    require(len(body.outputs) >= max(count, context.outputs), "its body has too few outputs")
    scanned = _for_each(own[count:], scan_input_axes, scan_input_directions)
    sequences = [np.moveaxis(one, axis, 0)[::step] for one, axis, step in scanned]
    require(all(one.shape[0] == sequences[0].shape[0] for one in sequences), "its sequences differ in length")

    def arranged(results: list[Any]) -> Any:
        stacked = _for_each(results[count:], scan_output_axes, scan_output_directions)
        return *results[:count], *(np.moveaxis(one[::step], 0, axis) for one, axis, step in stacked)

    def in_turns(turn: Turn, *arrays: Any) -> Any:
        def parameters(states: list[Any]) -> Iterable[Any]:
            for number in range(len(arrays[count])):
                yield *states, *(one[number, ...].copy() for one in arrays[count:])

        return arranged(_in_turns(body, turn, list(arrays[:count]), parameters))

    try:
        traced = TracedBody(context, partial(context.translate, body), own[:count], sequences)
    except NOT_A_STEP:
        return Deferred(body, [*own[:count], *sequences], in_turns)
    return arranged(traced.scan())
