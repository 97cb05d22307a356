"""The queue of a plan: it writes down Jobs on Regions, and how long each buffer lives."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from fastnorm._native.runtime._launch import MOST_AXES, MOST_NUMBERS, MOST_VIEWS, element_type, flatten
from fastnorm.arrays.arguments import Shape
from fastnorm.arrays.lengths import Scope
from fastnorm.arrays.memory import Order, dense_strides, start_of
from fastnorm.arrays.region import Region, as_region
from fastnorm.executor._runner import STEP_KINDS, Routine, write_numbers
from fastnorm.executor.expressions import Expressions
from fastnorm.executor.queue import NOW, Array, Rare, Signature, Work
from fastnorm.executor.signatures.base import Binder
from fastnorm.executor.signatures.runner import WriteNumbersCall

# A step in Python takes its arrays, of which those that were recorded as None are None, and its numbers.
PythonStep = Callable[[list[Any], list[int]], None]
StepKind = Literal["kernel", "python", "skip", "skip unless", "loop", "loop end"]
_Entered = TypeVar("_Entered")


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory that each run of a plan provides anew."""

    size: int | None  # in bytes; None for an input's
    in_arena: bool = True  # or else it is an input's or an output's
    first_step: int | None = None  # of those that use it
    last_step: int = 0


class Source(NamedTuple):
    """The node that steps are recorded for: its number, and how it restates their errors."""

    number: int
    restate: Callable[[Exception], Exception] | None = None


@dataclass(slots=True)
class RecordedStep:
    kind: StepKind
    arrays: Sequence[Region | None]
    numbers: Sequence[int]
    source: Source
    target: int = 0  # a kernel's binder, or the step to jump to
    function: PythonStep | None = None
    reals: Sequence[float] = ()
    program: np.ndarray | None = None


class Keeper(Protocol):
    """A keeper may take a model's constants out of memory once they are packed."""

    def pin(self, array: np.ndarray) -> None:
        """Keep the array in memory for good, since a step reads it."""

    def lent(self, array: np.ndarray) -> AbstractContextManager[None]:
        """Within this context, the array has its elements."""


class _Deferred:
    """A step in Python that prepares its work when it first runs."""

    def __init__(self, prepare: Rare, weight: np.ndarray, keeper: Keeper | None) -> None:
        self._prepare, self._weight, self._keeper = prepare, weight, keeper
        self._work: Work | None = None

    def __call__(self, arrays: list[Array | None], _: list[int]) -> None:
        if self._work is None:
            with self._keeper.lent(self._weight) if self._keeper else nullcontext():
                self._work = self._prepare(NOW)
        self._work(arrays)


class Recorder:
    """A Queue that records steps, from which `finish` makes a Routine."""

    def __init__(self, scope: Scope, keeper: Keeper | None = None) -> None:
        self._scope, self._keeper = scope, keeper
        self.source = Source(0)
        self.steps: list[RecordedStep] = []
        self.contexts: list[AbstractContextManager[object]] = []
        self.notes: dict[tuple[int, str], None] = {}  # each with the number of its source
        self._buffers: list[Buffer] = []
        self._in_loop = False

    def input(self, shape: Shape, dtype: np.dtype, strides: Shape) -> Region:
        return Region(shape, dtype, strides, Buffer(None, in_arena=False))

    def empty(self, shape: Shape, dtype: np.dtype, order: Order | None = None) -> Region:
        region = Region(tuple(shape), dtype, dense_strides(shape, dtype.itemsize, order))
        region.buffer = Buffer(region.nbytes)
        return region

    def launch(
        self,
        binder: Binder[Signature],
        call: Signature,
        program: np.ndarray | None = None,
        program_views: Sequence[Array] = (),
    ) -> None:
        arrays, numbers, reals = flatten(call, program_views)
        # The runner has no room for more.
        assert len(arrays) <= MOST_VIEWS and len(numbers) <= MOST_NUMBERS
        if any(array is not None and array.ndim > MOST_AXES for array in arrays):
            raise ValueError(f"an array of more than {MOST_AXES} axes is not supported here")
        step = self._add("kernel", arrays, numbers)
        step.target, step.reals, step.program = binder, reals, program

    def call(
        self,
        function: PythonStep,
        arrays: Sequence[Array | None],
        numbers: Sequence[int],
        room: Sequence[Region],
    ) -> None:
        """Record a step in Python. Nothing is written to `room`, which only counts towards the peak."""
        self._add("python", arrays, numbers).function = function
        self._use(room, len(self.steps) - 1)

    def note(self, text: str) -> None:
        self.notes[self.source.number, text] = None

    def numbers(self, numbers: Sequence[int]) -> Region:
        """Return a vector of int64 that holds these lengths."""
        vector = self.empty((len(numbers),), np.dtype(np.int64))
        for start in range(0, len(numbers), MOST_NUMBERS):
            values = numbers[start : start + MOST_NUMBERS]
            self.launch(write_numbers, WriteNumbersCall(out=vector[start:], values=values))
        return vector

    @contextmanager
    def within(self, context: AbstractContextManager[_Entered]) -> Iterator[_Entered]:
        if context not in self.contexts:
            self.contexts.append(context)
        with context as found:
            yield found

    def choose(self, condition: Array, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
        """Record both branches. A run takes the steps of one."""
        test = self._add("skip unless", [condition])
        if_true()
        skip = self._add("skip")
        test.target = len(self.steps)
        if_false()
        skip.target = len(self.steps)

    def flag(self) -> Region:
        return Region((1,), np.dtype(bool), (1,), self.numbers([0]).buffer)

    def is_below(self, length: int, limit: int) -> Region:
        # The highest byte of the difference is set only if that is negative.
        return Region((8,), np.dtype(bool), (1,), self.numbers([length - limit]).buffer)[7:]

    def rarely(self, flag: Array, prepare: Rare, arrays: Sequence[Array | None], weight: Array) -> None:
        test = self._add("skip unless", [flag])
        if isinstance(weight, Region):
            prepare(self)(arrays)
        else:
            self._add("python", arrays).function = _Deferred(prepare, weight, self._keeper)
        test.target = len(self.steps)

    @contextmanager
    def loop(self, iterations: int) -> Iterator[None]:
        """The steps inside are taken `iterations` times."""
        assert not self._in_loop, "a Region advances with one loop only"
        head, start, self._in_loop = self._add("loop", numbers=[iterations]), len(self.steps), True
        yield
        self._add("loop end").target = start
        head.target, self._in_loop = len(self.steps), False
        self._extend_lifetimes(start)

    @contextmanager
    def repeat(self, condition: Array) -> Iterator[None]:
        """The steps inside are taken for as long as `condition` holds before them."""
        test, start = self._add("skip unless", [condition]), len(self.steps) - 1
        yield
        self._add("skip").target = start
        test.target = len(self.steps)
        self._extend_lifetimes(start)

    def _extend_lifetimes(self, start: int) -> None:
        """What the steps from `start` on read from earlier ones must last through all their iterations."""
        for step in self.steps[start:]:
            for buffer in (region.buffer for region in step.arrays if region is not None):
                if isinstance(buffer, Buffer) and (buffer.first_step or 0) < start:
                    buffer.last_step = len(self.steps) - 1

    def keep(self, region: Array) -> None:
        """Start the region's life now, so that it outlasts each iteration of the next loop."""
        skip = self._add("skip", [region])
        skip.target = len(self.steps)

    def _use(self, regions: Sequence[Region | None], step: int) -> None:
        for buffer in (region.buffer for region in regions if region is not None):
            if isinstance(buffer, Buffer):
                if buffer.first_step is None:
                    buffer.first_step = step
                    self._buffers.append(buffer)
                buffer.last_step = step
            elif self._keeper and isinstance(buffer, np.ndarray):
                self._keeper.pin(buffer)

    def _add(
        self, kind: StepKind, arrays: Sequence[Array | None] = (), numbers: Sequence[int] = ()
    ) -> RecordedStep:
        regions = [None if array is None else as_region(array) for array in arrays]
        self._use(regions, len(self.steps))
        self.steps.append(RecordedStep(kind, regions, numbers, self.source))
        return self.steps[-1]

    def finish(self, inputs: Sequence[Region], outputs: Sequence[Region]) -> Routine:
        """Each output must fill a buffer that is its own."""
        for output in outputs:
            assert isinstance(output.buffer, Buffer)
            output.buffer.in_arena = False
        return _Assembler(self._scope, self._buffers).routine(self.steps, inputs, outputs)


def _table(rows: Sequence[int] | Sequence[Sequence[int]], width: int) -> np.ndarray:
    return np.array(rows, np.int64).reshape(-1, width)


class _Assembler:
    """Writes the tables that interpreter.pxd and arena.pxd read."""

    def __init__(self, scope: Scope, buffers: Sequence[Buffer]) -> None:
        self._expressions = Expressions(scope)
        # The first stands for an array that was left out. Constants join as they are met.
        self._buffers: list[object] = [None, *buffers]
        self._places = {id(buffer): place for place, buffer in enumerate(self._buffers)}

    def _encoded(self, region: Region | None) -> list[int]:
        """Return the words of an EncodedArray and of its axes."""
        if region is None:
            return [0, *self._expressions.registers((0, 0)), 0, 0, 0]
        place = self._places.setdefault(id(region.buffer), len(self._buffers))
        if place == len(self._buffers):
            self._buffers.append(region.buffer)
        numbers = [region.offset, region.advance]
        for axis in zip(region.shape, region.strides):
            numbers += axis
        offset, advance, *axes = self._expressions.registers(numbers)
        shift = region.itemsize.bit_length() - 1
        return [place, offset, advance, element_type(region.dtype), shift, region.ndim, *axes]

    def _lifetime_events(self) -> list[tuple[int, int, bool]]:
        # No two events have the same first three members, so sizes are never compared.
        events = sorted(
            (buffer.last_step if ends else buffer.first_step or 0, ends, place, buffer.size)
            for place, buffer in enumerate(self._buffers)
            if isinstance(buffer, Buffer) and buffer.in_arena and buffer.size is not None
            for ends in (False, True)
        )
        return [(place, self._expressions.register(size), ends) for _, ends, place, size in events]

    def routine(
        self, steps: Sequence[RecordedStep], inputs: Sequence[Region], outputs: Sequence[Region]
    ) -> Routine:
        expressions, encoded_steps = self._expressions, []
        functions: list[tuple[PythonStep, list[np.dtype | None]]] = []
        code: list[int] = []
        reals: list[float] = []
        expressions.add_guards()
        ports = [word for region in (*inputs, *outputs) for word in self._encoded(region)]
        for step in steps:
            target, program = step.target, 0 if step.program is None else start_of(step.program)
            if step.function is not None:
                target = len(functions)
                dtypes = [None if region is None else region.dtype for region in step.arrays]
                functions.append((step.function, dtypes))
            sizes = len(reals), len(code), len(step.arrays), len(step.numbers)
            encoded_steps.append((STEP_KINDS[step.kind], target, program, *sizes))
            for region in step.arrays:
                code += self._encoded(region)
            code += expressions.registers(step.numbers)
            reals += step.reals
        events = self._lifetime_events()
        constants = [buffer if isinstance(buffer, np.ndarray) else None for buffer in self._buffers]
        return Routine(
            registers=_table(expressions.initial_values, 1),
            symbols=_table(expressions.symbols, 4),
            instructions=_table(expressions.instructions, 4),
            addresses=np.array([0 if array is None else start_of(array) for array in constants], np.uintp),
            events=_table(events, 3),
            ports=_table(ports, 1),
            steps=_table(encoded_steps, 7),
            code=_table(code, 1),
            reals=np.array(reals, np.float64),
            input_types=tuple(region.dtype for region in inputs),
            output_types=tuple(region.dtype for region in outputs),
            functions=functions,
            restaters=[step.source.restate for step in steps],
            kept_alive=(constants, [step.program for step in steps]),
        )
