"""A Loop or Scan becomes one step with a body, if its shapes are known and the same in all iterations.

Any other loop is deferred. It ends a stage, and its body then runs as a model of its own, once per iteration.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter

import numpy as np

from fastnorm.graph.ir import Graph
from fastnorm.graph.trace import Trace, apply_with_bodies
from fastnorm.graph.translating import as_traced, as_tracer, require
from fastnorm.onnx.ir import DeclaredShape, OnnxGraph
from fastnorm.onnx.translations.standard.bags import bags_of
from fastnorm.onnx.translations.standard.control import (
    NOT_A_STEP,
    are_copied_by_kernel,
    have_same_shape,
    subgraph_outputs,
)
from fastnorm.onnx.translations.table import Context, Deferred, translates, widened
from fastnorm.operators.base import Operator, Traced
from fastnorm.operators.control import SCAN, WHILE
from fastnorm.operators.options import LoopOptions

# A RunBody runs one iteration of a deferred loop, given its parameters and the bytes already held.
RunBody = Callable[[Sequence[np.ndarray], int], list[np.ndarray]]
# An array takes about this much memory besides its elements.
_ARRAY_BYTES = 256
_nbytes = attrgetter("nbytes")


def _scans(graph: Graph) -> bool:
    return any(node.operator is SCAN or any(map(_scans, node.bodies)) for node in graph.ordered())


class TracedBody:
    """This is a loop's body. ``iteration(trace, *states, *elements)`` returns new states, then rows to stack.

    The elements are those of `sequences`, along their first axes.
    """

    def __init__(
        self,
        context: Context,
        iteration: Callable[..., list[Traced]],
        states: Sequence[Traced],
        sequences: Sequence[Traced] = (),
    ) -> None:
        self._context, self._states, self._sequences = context, states, sequences
        given = [
            *states,
            *(context.zeros(sequence.shape[1:], sequence.dtype) for sequence in sequences),
        ]

        def widened_body(trace: Trace, *values: Traced) -> list[Traced]:
            self._results = iteration(trace, *(a.astype(b.dtype, copy=False) for a, b in zip(values, given)))
            for old, new in zip(states, self._results):
                require(old.dtype == new.dtype and have_same_shape(old, new), "a state changes its shape")
            return list(map(widened, self._results))

        self._graph, self._read = context.trace.body(widened_body, *map(widened, given))
        require(are_copied_by_kernel([*given, *self._results]), "a value has too many axes")
        require(not (sequences and _scans(self._graph)), "the runner advances through one loop only")

    def _step(self, operator: Operator[LoopOptions], sequences: Sequence[Traced]) -> list[Traced]:
        inputs = *map(widened, (*self._states, *sequences)), *self._read
        made = apply_with_bodies(
            operator, inputs, LoopOptions(len(self._states), len(sequences)), (self._graph,)
        )
        return [as_traced(wide).astype(result.dtype, copy=False) for wide, result in zip(made, self._results)]

    def while_first_state(self) -> list[Traced]:
        return self._step(WHILE, ())

    def scan(self, *replacements: Traced) -> list[Traced]:
        """Scan the body's own sequences, or `replacements` whose elements have the same shapes and types."""
        if (sequences := replacements or self._sequences)[0].shape[0]:
            return self._step(SCAN, sequences)
        stacked = self._results[len(self._states) :]
        return [
            *self._states,
            *(self._context.zeros((0, *row.shape), row.dtype) for row in stacked),
        ]


def _iterate(
    body: OnnxGraph,
    run_body: RunBody,
    states: list[np.ndarray],
    parameters: Callable[[list[np.ndarray]], Iterable[Sequence[np.ndarray]]],
) -> list[np.ndarray]:
    """Run a deferred loop. `parameters` gets the list of states, and yields the inputs of each iteration."""
    count, held = len(states), 0
    rows: list[list[np.ndarray]] = []
    for given in parameters(states):
        results = run_body(given, held + sum(map(_nbytes, states)))
        states[:] = results[:count]
        if row := results[count:]:
            rows.append(row)
            held += 2 * sum(map(_nbytes, row)) + _ARRAY_BYTES * len(row)  # stacking copies them
    if rows:
        return [*states, *map(_stacked, zip(*rows))]
    return [*states, *itertools.starmap(_empty_stack, body.output_types[count:])]


def _stacked(parts: Sequence[np.ndarray]) -> np.ndarray:
    require(
        len({part.shape for part in parts}) == 1,
        "stacking values that do not have the same shape at each iteration is not supported",
    )
    return np.array(parts)


def _empty_stack(dtype: np.dtype | None, shape: DeclaredShape | None) -> np.ndarray:
    require(dtype is not None, "it runs no iteration, and its body does not declare the type of each output")
    return np.empty([0, *(0 if isinstance(length, str) else length for length in shape or ())], dtype)


def _counter_and_condition(body: OnnxGraph, number: Traced, condition: Traced) -> list[Traced]:
    """Give the iteration's number and its condition as many axes as the body declares."""
    return [scalar.reshape([1] * rank) for scalar, (_, rank) in zip((number, condition), body.parameters)]


def _run_deferred_loop(
    body: OnnxGraph, run_body: RunBody, trip_count: np.ndarray, condition: np.ndarray, *initial: np.ndarray
) -> list[np.ndarray]:
    def parameters(states: list[np.ndarray]) -> Iterable[Sequence[np.ndarray]]:
        counter, true = _counter_and_condition(body, np.array(0), np.array(True))
        for number in range(trip_count.item()):
            if not states[0].item():
                return
            counter.fill(number)  # no result shares its memory
            yield counter, true, *states[1:]

    return _iterate(body, run_body, [condition, *initial], parameters)[1:]


def _traced_loop(
    context: Context, body: OnnxGraph, states: Sequence[Traced], trip_count: Traced, condition: Traced
) -> Callable[[], list[Traced]]:
    def iteration(trace: Trace, number: Traced, *values: Traced) -> list[Traced]:
        return subgraph_outputs(
            context,
            body,
            trace,
            *_counter_and_condition(body, number, as_traced(trace.constant(np.array(True)))),
            *values,
        )

    def until_done(trace: Trace, _: object, number: Traced, *values: Traced) -> list[Traced]:
        keep_going, *results = iteration(trace, number, *values)
        return [
            keep_going.reshape(()).astype(bool, copy=False) & (number + 1 < trip_count),
            number + 1,
            *results,
        ]

    def counted(trace: Trace, *values: Traced) -> list[Traced]:
        keep_going, *results = iteration(trace, values[-1], *values[:-1])
        require(keep_going.item(), "it ends early")
        return results

    if len(body.outputs) == 1 + len(states):
        traced = TracedBody(context, until_done, [condition & (trip_count > 0), context.number(0), *states])
        return lambda: traced.while_first_state()[2:]
    traced = TracedBody(context, counted, states, [context.arange(1)])
    return lambda: traced.scan(context.arange(np.where(condition, np.maximum(trip_count, 0), 0).item()))


def _own_inputs(body: OnnxGraph, inputs: Sequence[Traced]) -> Sequence[Traced]:
    """The values that the body reads from the graphs around it come last."""
    own = inputs[: len(inputs) - len(body.inputs)]
    require(
        len(own) == len(body.parameters), f"it has {len(own)} inputs, and its body {len(body.parameters)}"
    )
    return own


@translates("Loop", keeps_type=False)
def _loop(context: Context, *inputs: Traced, body: OnnxGraph) -> tuple[Traced, ...] | Deferred:
    limit, condition, *states = _own_inputs(body, inputs)
    require(len(body.outputs) > max(len(states), context.outputs), "its body has too few outputs")
    require(limit is None or limit.dtype.kind in "iu", "the number of iterations must be an integer")
    trip_count = context.constant(np.array(2**63 - 1)) if limit is None else limit.reshape(())
    condition = (
        context.constant(np.array(True))
        if condition is None
        else condition.reshape(()).astype(bool, copy=False)
    )
    loop_inputs = list(map(as_tracer, (trip_count, condition, *states)))
    captured = list(map(as_tracer, inputs[len(loop_inputs) :]))
    bags = bags_of(context, body, loop_inputs[0], loop_inputs[1], loop_inputs[2:], captured)
    if bags is not None:
        return tuple(map(as_traced, bags))
    try:
        require(limit is not None or len(body.outputs) == 1 + len(states), "its results have no known length")
        finish = _traced_loop(context, body, states, trip_count, condition)
    except NOT_A_STEP:
        return Deferred(body, loop_inputs, partial(_run_deferred_loop, body))
    return tuple(finish())


def _with_axes(
    values: Sequence[Traced], axes: list[int] | None, directions: list[int] | None
) -> Iterable[tuple[Traced, int, int]]:
    """Pair each value with its scan axis and its step along that axis."""
    axes, directions = (given or [0] * len(values) for given in (axes, directions))
    require(len(axes) == len(directions) == len(values), f"it needs {len(values)} axes and directions")
    return zip(values, axes, (-1 if backwards else 1 for backwards in directions))


@translates("Scan", keeps_type=False)
def _scan(
    context: Context,
    *inputs: Traced,
    body: OnnxGraph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> tuple[Traced, ...] | Deferred:
    own = _own_inputs(body, inputs)
    count = len(own) - num_scan_inputs
    require(0 <= count < len(own), f"num_scan_inputs must be from 1 to {len(own)}, not {num_scan_inputs}")
    require(len(body.outputs) >= max(count, context.outputs), "its body has too few outputs")
    scanned = _with_axes(own[count:], scan_input_axes, scan_input_directions)
    sequences = [np.moveaxis(sequence, axis, 0)[::step] for sequence, axis, step in scanned]
    require(
        all(sequence.shape[0] == sequences[0].shape[0] for sequence in sequences),
        "its sequences differ in length",
    )

    def arranged(results: list[Traced]) -> tuple[Traced, ...]:
        stacked = _with_axes(results[count:], scan_output_axes, scan_output_directions)
        return *results[:count], *(np.moveaxis(stack[::step], 0, axis) for stack, axis, step in stacked)

    def run_deferred(run_body: RunBody, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        def parameters(states: list[np.ndarray]) -> Iterable[Sequence[np.ndarray]]:
            for number in range(len(arrays[count])):
                yield *states, *(sequence[number, ...].copy() for sequence in arrays[count:])

        return arranged(_iterate(body, run_body, list(arrays[:count]), parameters))

    try:
        traced = TracedBody(context, partial(subgraph_outputs, context, body), own[:count], sequences)
    except NOT_A_STEP:
        return Deferred(body, list(map(as_tracer, (*own[:count], *sequences))), run_deferred)
    return arranged(traced.scan())
