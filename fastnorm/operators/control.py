"""Operators that run a body: one of two by a condition, one for each element of sequences, or one while
a condition holds.

Their `job` gets each body as a function that queues its Jobs, from arrays to the arrays of its results.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fastnorm.arrays.region import Region, as_region, placeholder
from fastnorm.executor.queue import Array
from fastnorm.executor.recorder import Recorder
from fastnorm.launch.elementwise.copies import copied, copy
from fastnorm.operators.base import Layout, Operator, like, only_in_plans
from fastnorm.operators.options import IfOptions, LoopOptions

Body = Callable[..., list[Array]]


def _choose(
    options: IfOptions,
    queue: Recorder,
    condition: Region,
    *inputs: Array,
    bodies: Sequence[Body],
    out: Sequence[Region],
) -> None:
    split = options.split

    def branch(body: Body, arrays: Sequence[Array]) -> None:
        for target, result in zip(out, body(*arrays)):
            copy(queue, target, result)

    queue.choose(
        condition, *(partial(branch, *pair) for pair in zip(bodies, (inputs[:split], inputs[split:])))
    )


# The inputs after the condition are the first body's, up to `split`, and then the second's.
IF = Operator[IfOptions](
    "if",
    only_in_plans,
    lambda *_, bodies: tuple(map(like, bodies[0])),
    job=_choose,
    inputs=("condition", "*captured"),
    layout=Layout.C_ORDER,
    has_bodies=True,
)


def _current_element(sequence: Array) -> Region:
    whole = as_region(sequence)
    element = whole[0]
    element.advance = whole.strides[0]
    return element


def _store_results(
    queue: Recorder, results: list[Array], states: Sequence[Region], outputs: Sequence[Region]
) -> None:
    """Copies an iteration's results into the states and outputs. A result may be one of the old states."""
    old = {id(state.buffer) for state in states}
    results = [
        copied(queue, result, result.dtype) if id(as_region(result).buffer) in old else result
        for result in results
    ]
    for target, result in zip((*states, *outputs), results):
        copy(queue, target, result)


def _scan(
    options: LoopOptions, queue: Recorder, *inputs: Array, bodies: Sequence[Body], out: Sequence[Region]
) -> None:
    states, sequences = options
    for state, initial in zip(out, inputs[:states]):
        copy(queue, state, initial)
    for stacked in out[states:]:
        queue.keep(stacked)
    with queue.loop(inputs[states].shape[0]):
        elements = map(_current_element, inputs[states : states + sequences])
        results = bodies[0](*out[:states], *elements, *inputs[states + sequences :])
        _store_results(queue, results, out[:states], [*map(_current_element, out[states:])])


def _infer_scan(
    options: LoopOptions, *inputs: np.ndarray, bodies: Sequence[Sequence[np.ndarray]]
) -> tuple[np.ndarray, ...]:
    states = options.states
    iterations, results = inputs[states].shape[0], bodies[0]
    stacked = (placeholder((iterations, *result.shape), result.dtype) for result in results[states:])
    return *map(like, results[:states]), *stacked


# The inputs are the initial states, sequences along their first axes, and whatever else the body reads.
# The body gives the new states, and then values that are stacked.
SCAN = Operator(
    "scan",
    only_in_plans,
    _infer_scan,
    job=_scan,
    inputs=("*operands",),
    layout=Layout.C_ORDER,
    has_bodies=True,
)


def _while(
    options: LoopOptions, queue: Recorder, *inputs: Array, bodies: Sequence[Body], out: Sequence[Region]
) -> None:
    for state, initial in zip(out, inputs):
        copy(queue, state, initial)
    with queue.repeat(out[0]):
        _store_results(queue, bodies[0](*out, *inputs[options.states :]), out, ())


# The inputs are the initial states, of which the first is the condition, and whatever else the body reads.
WHILE = Operator[LoopOptions](
    "while",
    only_in_plans,
    lambda options, *inputs, bodies: tuple(map(like, inputs[: options.states])),
    job=_while,
    inputs=("condition", "*operands"),
    layout=Layout.C_ORDER,
    has_bodies=True,
)
