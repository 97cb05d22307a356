"""The queue of a plan: it writes down Jobs on Regions, and how long each buffer lives."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastnorm._native.runtime._launch import MOST_AXES, MOST_NUMBERS, MOST_VIEWS, element_type, flatten
from fastnorm.arrays.arguments import Shape
from fastnorm.arrays.lengths import Scope
from fastnorm.arrays.memory import Order, dense_strides, start_of
from fastnorm.arrays.region import Region, as_region
from fastnorm.executor._runner import KINDS, Routine, write_numbers
from fastnorm.executor.expressions import Tape, table
from fastnorm.executor.queue import NOW, Array, Call, Rare, Work
from fastnorm.executor.signatures.base import Binder

# Takes the arrays and the numbers of a step.
Function = Callable[[list[Any], list[int]], None]


@dataclass(eq=False, slots=True)
class Buffer:
    size: Any
    in_arena: bool = True  # or else it is an input's or an output's
    first: int | None = None  # the steps that use it
    last: int = 0


class Source(NamedTuple):
    """What steps are recorded for: its number, and how it restates their errors."""

    number: int
    restate: Callable[[Exception], Exception] | None = None


@dataclass(slots=True)
class Step:
    kind: str
    target: Any
    arrays: Sequence[Region | None]
    numbers: Sequence[Any]
    source: Source
    reals: Sequence[float] = ()
    program: np.ndarray | None = None


class Keeper(Protocol):
    """What may take a model's constants out of memory, once they are packed."""

    def pin(self, array: np.ndarray) -> None: ...

    def lent(self, array: np.ndarray) -> AbstractContextManager[None]: ...


class _Deferred:
    """A step in Python that prepares its work when it first runs."""

    def __init__(self, prepare: Rare, weight: np.ndarray, keeper: Keeper | None) -> None:
        self._prepare, self._weight, self._keeper = prepare, weight, keeper
        self._work: Work | None = None

    def __call__(self, arrays: list[Array], _: list[int]) -> None:
        if self._work is None:
            with self._keeper.lent(self._weight) if self._keeper else nullcontext():
                self._work = self._prepare(NOW)
        self._work(arrays)


class Recorder:
    def __init__(self, scope: Scope, keeper: Keeper | None = None) -> None:
        self._scope, self._keeper = scope, keeper
        self.source = Source(0)
        self.steps: list[Step] = []
        self.contexts: list[AbstractContextManager[Any]] = []
        self.notes: dict[tuple[int, str], None] = {}  # each with the number of its source
        self._buffers: list[Buffer] = []
        self._in_loop = False

    def input(self, shape: Shape, dtype: np.dtype, strides: Shape) -> Region:
        return Region(shape, dtype, strides, Buffer(None, in_arena=False))

    def empty(self, shape: Shape, dtype: np.dtype, order: Order | None = None) -> Region:
        region = Region(tuple(shape), dtype, dense_strides(shape, dtype.itemsize, order))
        region.buffer = Buffer(region.nbytes)
        return region

    def submit(
        self,
        binder: Binder[Call],
        call: Call,
        program: np.ndarray | None = None,
        program_views: Sequence[Array] = (),
    ) -> None:
        self.launch(binder, *flatten(call, program_views), program)

    def launch(
        self,
        kernel: int,
        arrays: Sequence[Array | None],
        numbers: Sequence[int] = (),
        reals: Sequence[float] = (),
        program: np.ndarray | None = None,
    ) -> None:
        # The runner has no room for more.
        assert len(arrays) <= MOST_VIEWS and len(numbers) <= MOST_NUMBERS
        if any(one is not None and one.ndim > MOST_AXES for one in arrays):
            raise ValueError(f"an array of more than {MOST_AXES} axes is not supported here")
        step = self._add("kernel", kernel, arrays, numbers)
        step.reals, step.program = reals, program

    def call(
        self,
        function: Function,
        arrays: Sequence[Array | None],
        numbers: Sequence[Any],
        room: Sequence[Region],
    ) -> None:
        """A step in Python. Nothing is written to `room`, which only counts towards the peak."""
        self._add("python", function, arrays, numbers)
        self._use(room, len(self.steps) - 1)

    def note(self, text: str) -> None:
        self.notes[self.source.number, text] = None

    def numbers(self, numbers: Sequence[int]) -> Region:
        """A vector of int64 that holds these lengths."""
        vector = self.empty((len(numbers),), np.dtype(np.int64))
        for start in range(0, len(numbers), MOST_NUMBERS):
            self.launch(write_numbers, [vector[start:]], numbers[start : start + MOST_NUMBERS])
        return vector

    @contextmanager
    def within(self, context: AbstractContextManager[Any]) -> Iterator[Any]:
        self.contexts += [context] * (context not in self.contexts)
        with context as found:
            yield found

    def choose(self, condition: Region, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
        """Record both; a run takes the steps of one."""
        test = self._add("skip unless", None, [condition], ())
        if_true()
        skip = self._add("skip", None, (), ())
        test.target = len(self.steps)
        if_false()
        skip.target = len(self.steps)

    def flag(self) -> Region:
        return Region((1,), np.dtype(bool), (1,), self.numbers([0]).buffer)

    def rarely(self, flag: Region, prepare: Rare, arrays: Sequence[Array | None], weight: Array) -> None:
        test = self._add("skip unless", None, [flag], ())
        if type(weight) is Region:
            prepare(self)(arrays)
        else:
            self._add("python", _Deferred(prepare, weight, self._keeper), arrays, ())
        test.target = len(self.steps)

    @contextmanager
    def loop(self, turns: int) -> Iterator[None]:
        """The steps inside are taken `turns` times."""
        assert not self._in_loop, "a Region advances with one loop only"
        head, start, self._in_loop = self._add("loop", None, (), [turns]), len(self.steps), True
        yield
        self._add("loop end", start, (), ())
        head.target, self._in_loop = len(self.steps), False
        self._outlast(start)

    @contextmanager
    def repeat(self, condition: Region) -> Iterator[None]:
        """The steps inside are taken for as long as `condition` holds before them."""
        test, start = self._add("skip unless", None, [condition], ()), len(self.steps) - 1
        yield
        self._add("skip", start, (), ())
        test.target = len(self.steps)
        self._outlast(start)

    def _outlast(self, start: int) -> None:
        """What the steps from `start` on read from earlier ones must last through all their turns."""
        for buffer in (one.buffer for step in self.steps[start:] for one in step.arrays if one is not None):
            if isinstance(buffer, Buffer) and (buffer.first or 0) < start:
                buffer.last = len(self.steps) - 1

    def keep(self, region: Region) -> None:
        """Start its life now, so that it outlasts each turn of the next loop."""
        self._add("skip", len(self.steps) + 1, [region], ())

    def _use(self, regions: Sequence[Region | None], step: int) -> None:
        for buffer in (one.buffer for one in regions if one is not None):
            if isinstance(buffer, Buffer):
                if buffer.first is None:
                    buffer.first = step
                    self._buffers.append(buffer)
                buffer.last = step
            elif self._keeper and isinstance(buffer, np.ndarray):
                self._keeper.pin(buffer)

    def _add(self, kind: str, target: Any, arrays: Sequence[Array | None], numbers: Sequence[Any]) -> Step:
        regions = [None if one is None else as_region(one) for one in arrays]
        self._use(regions, len(self.steps))
        self.steps.append(Step(kind, target, regions, numbers, self.source))
        return self.steps[-1]

    def finish(self, inputs: Sequence[Region], outputs: Sequence[Region]) -> Routine:
        """Each output must fill a buffer that is its own."""
        for output in outputs:
            output.buffer.in_arena = False
        return _Assembly(self._scope, self._buffers).routine(self.steps, inputs, outputs)


class _Assembly:
    """Writes the tables that walk.pxd reads."""

    def __init__(self, scope: Scope, buffers: Sequence[Buffer]) -> None:
        self._tape = Tape(scope)
        self._buffers: list[Any] = [None, *buffers]
        self._places = {id(buffer): place for place, buffer in enumerate(self._buffers)}

    def _operand(self, region: Region | None) -> list[int]:
        register = self._tape.register
        if region is None:
            return [0, register(0), register(0), 0, 0, 0]
        place = self._places.setdefault(id(region.buffer), len(self._buffers))
        if place == len(self._buffers):
            self._buffers.append(region.buffer)
        words = [place, register(region.offset), register(region.advance), element_type(region.dtype)]
        words += region.itemsize.bit_length() - 1, region.ndim
        for length, stride in zip(region.shape, region.strides):
            words += register(length), register(stride)
        return words

    def _events(self) -> list[tuple[int, int, bool]]:
        events = sorted(
            (buffer.last if ends else buffer.first or 0, ends, place)
            for place, buffer in enumerate(self._buffers)
            if isinstance(buffer, Buffer) and buffer.in_arena
            for ends in (False, True)
        )
        return [(place, self._tape.register(self._buffers[place].size), ends) for _, ends, place in events]

    def routine(self, steps: Sequence[Step], inputs: Sequence[Region], outputs: Sequence[Region]) -> Routine:
        tape, rows = self._tape, []
        functions: list[tuple[Function, list[Any]]] = []
        code: list[int] = []
        reals: list[float] = []
        tape.add_guards()
        ports = [word for region in (*inputs, *outputs) for word in self._operand(region)]
        for step in steps:
            target, program = step.target, 0 if step.program is None else start_of(step.program)
            if step.kind == "python":
                target = len(functions)
                functions.append((step.target, [None if one is None else one.dtype for one in step.arrays]))
            sizes = len(reals), len(code), len(step.arrays), len(step.numbers)
            rows.append((KINDS[step.kind], target, program, *sizes))
            for region in step.arrays:
                code += self._operand(region)
            code += map(tape.register, step.numbers)
            reals += step.reals
        events = self._events()
        constants = [one if isinstance(one, np.ndarray) else None for one in self._buffers]
        return Routine(
            registers=table(tape.values, 1),
            symbols=table(tape.symbols, 4),
            tape=table(tape.rows, 4),
            addresses=np.array([0 if one is None else start_of(one) for one in constants], np.uintp),
            events=table(events, 3),
            ports=table(ports, 1),
            steps=table(rows, 7),
            code=table(code, 1),
            reals=np.array(reals, np.float64),
            input_types=tuple(one.dtype for one in inputs),
            output_types=tuple(one.dtype for one in outputs),
            functions=functions,
            origins=[step.source.restate for step in steps],
            kept=(constants, [step.program for step in steps]),
        )
