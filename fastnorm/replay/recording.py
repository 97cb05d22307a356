"""Records a call by running it once more, on stand-ins, and keeps the recording if it gives the same bits."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeVar, cast

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fastnorm._native.runtime import _launch, _pool
from fastnorm.arrays.arguments import Shape
from fastnorm.arrays.broadcasting import unbroadcast
from fastnorm.arrays.memory import Order, start_of
from fastnorm.executor.queue import NOW, Array
from fastnorm.replay._cache import ArrayLike, Composed, Constant, Maker, Place, RecordedJob, Replay
from fastnorm.replay.stand_ins import GuardingQueue, Memory, StandIn, Unrecordable
from fastnorm.runtime.memory import CACHE_LINE
from fastnorm.tensor import tape
from fastnorm.tensor._eager import TapeEntry, fresh, is_tensor
from fastnorm.tensor.modes import modes

if TYPE_CHECKING:
    from fastnorm.tensor.tensor import Tensor

# Of arguments, results and scratch together. Past it, the Python in a call is a few percent of its time.
MOST_BYTES = 4 << 20
_MOST_JOBS = 256
_Value = TypeVar("_Value")


class _Launch(NamedTuple):
    binder: int  # 0 for a guard
    arrays: Sequence[Array | None]
    numbers: Sequence[int]
    reals: Sequence[float] = ()
    program: np.ndarray | None = None


def _span(array: np.ndarray) -> int:
    low, high = byte_bounds(array)
    return high - low


def _array_like(model: np.ndarray) -> np.ndarray:
    """New memory with the very strides of `model`, which starts on a cache line."""
    raw = np.empty(_span(model) + CACHE_LINE, np.uint8)
    offset = -start_of(raw) % CACHE_LINE + start_of(model) - byte_bounds(model)[0]
    return np.ndarray(model.shape, model.dtype, raw, offset, model.strides)


def _duplicate(array: np.ndarray) -> np.ndarray:
    duplicate = _array_like(array)
    duplicate[...] = array
    return duplicate


class _CallRecorder:
    """A queue that runs each Job at once, and writes it down."""

    def __init__(self) -> None:
        self.launches: list[_Launch] = []
        self.constants: list[np.ndarray] = []
        self._bytes = 0

    def stand_in(self, memory: Memory) -> np.ndarray:
        self._count(memory.array)
        return StandIn(memory.array, memory, cast(GuardingQueue, self)).as_array()

    def _count(self, array: np.ndarray) -> None:
        self._bytes += _span(array)
        if self._bytes > MOST_BYTES or len(self.launches) > _MOST_JOBS:
            raise Unrecordable("the call is too large to gain")

    def empty(self, shape: Shape, dtype: np.dtype, order: Order | None = None) -> np.ndarray:
        return self.stand_in(Memory(_array_like(_pool.empty(shape, dtype, order))))

    def flag(self) -> np.ndarray:
        flag = self.empty((1,), np.dtype(bool))
        flag.fill(False)
        return flag

    def guard(self, bools: StandIn, expected: bool) -> None:
        self.launches.append(_Launch(0, [bools.as_array()], [expected]))

    def within(self, _: AbstractContextManager[object]) -> NoReturn:
        raise Unrecordable("a Job needs a context")

    def launch(
        self,
        binder: int,
        call: tuple[object, ...],
        program: np.ndarray | None = None,
        program_views: Sequence[Array] = (),
    ) -> None:
        arrays, numbers, reals = _launch.flatten(call, program_views)
        constants = [array for array in arrays if type(array) is np.ndarray]
        for constant in constants:
            self._count(constant)
        before = [unbroadcast(constant).tobytes() for constant in constants]
        plain = [cast(StandIn, array).array if type(array) is StandIn else array for array in arrays]
        _launch.launch_flat(binder, plain, numbers, reals, program)
        if before != [unbroadcast(constant).tobytes() for constant in constants]:
            raise Unrecordable("a Job wrote to memory that did not come from its queue")
        self.constants += constants
        self.launches.append(_Launch(binder, list(arrays), list(numbers), list(reals), program))

    @contextmanager
    def as_eager_queue(self) -> Iterator[None]:
        """NOW is local to each thread, so no other thread's Jobs come here."""
        vars(NOW).update({name: getattr(self, name) for name in ("empty", "flag", "within", "launch")})
        try:
            yield
        finally:
            vars(NOW).clear()


def is_recording() -> bool:
    return bool(vars(NOW))


def _list_of(*items: object) -> list[object]:
    return list(items)


class _Assembler:
    """Numbers the values of a recorded call, and says how a replay makes each of them."""

    def __init__(self, arguments: Sequence[object]) -> None:
        self._makers: list[Maker] = []
        self._first_made = len(arguments)
        # By identity. The values are kept, so that no identity is used twice.
        self._places: dict[int, tuple[int, object]] = {}
        self._offsets: dict[Memory, int] = {}
        self._workspace_bytes = 0
        for place, value in enumerate(arguments):
            self._places[id(value.memory if type(value) is StandIn else value)] = place, value

    def _place(self, value: object) -> int:
        if id(value) not in self._places:
            if type(value) is StandIn and self._is_whole(value):
                return self._place(value.memory)
            self._makers.append(self._maker(value))
            self._places[id(value)] = self._first_made + len(self._makers) - 1, value
        return self._places[id(value)][0]

    def _is_whole(self, stand_in: StandIn) -> bool:
        view, whole = stand_in.array, stand_in.memory.array
        is_alike = (view.dtype, view.strides) == (whole.dtype, whole.strides)
        return is_alike and view.__array_interface__ == whole.__array_interface__

    def _maker(self, value: object) -> Maker:
        if type(value) is Memory:
            if value.must_be_aligned:
                raise Unrecordable("a result has to start on a cache line")
            return ArrayLike(value.array)
        if type(value) is StandIn:
            return ArrayLike(value.array, self._place(value.memory), value.offset)
        if is_tensor(value):
            return Composed(fresh, map(self._place, (value._array, value._owned, value._source)))
        if type(value) is TapeEntry:
            saved = value.saved if isinstance(value.saved, tuple) else (value.saved,)
            if any(type(part) is np.ndarray for part in saved):
                # A Job's write to it goes unseen if the memory held those very bytes before.
                raise Unrecordable("a saved array did not come from the queue")
            parts = value.operator, value.options, tuple(value.inputs), tuple(value.sources)
            return Composed(TapeEntry, map(self._place, (*parts, value.result, value.saved)))
        if not self._varies(value):
            return Constant(value)
        assert isinstance(value, tuple | list)
        return Composed(_list_of if isinstance(value, list) else type(value), map(self._place, value))

    def _varies(self, value: object) -> bool:
        if isinstance(value, tuple | list):
            # A list in the options could be the caller's own, so each replay makes another.
            return isinstance(value, list) or any(map(self._varies, value))
        return type(value) in (StandIn, TapeEntry, tape.Leaf) or is_tensor(value)

    def _view(self, array: Array | None) -> tuple[np.ndarray, int, int] | None:
        if type(array) is not StandIn:
            return (array, Place.CONSTANT, start_of(array)) if isinstance(array, np.ndarray) else None
        memory = (stand_in := cast(StandIn, array)).memory
        if memory.is_argument and memory.must_be_aligned:
            raise Unrecordable("the call depends on an argument's address")
        if id(memory) in self._places:
            return stand_in.array, self._place(memory), stand_in.offset
        if memory not in self._offsets:
            self._offsets[memory] = self._workspace_bytes
            self._workspace_bytes += (memory.array.nbytes // CACHE_LINE + 1) * CACHE_LINE
        return stand_in.array, Place.WORKSPACE, self._offsets[memory] + stand_in.offset

    def replay(self, recorder: _CallRecorder, result: object) -> Replay:
        results = result if isinstance(result, tuple) else (result,)
        if not all(type(x._array if is_tensor(x) else x) is StandIn for x in results):
            raise Unrecordable("a result did not come from the queue")
        # Their order decides that of the gradients' sums.
        entries = tape.entries_behind([x._source for x in results if is_tensor(x)])
        for entry in sorted(entries, key=lambda entry: entry.number):
            self._place(entry)
        place = self._place(result)
        jobs = [
            RecordedJob(binder, list(map(self._view, arrays)), numbers, reals, program)
            for binder, arrays, numbers, reals, program in recorder.launches
        ]
        gives_scalar = type(result) is StandIn and result.is_scalar
        return Replay(self._makers, jobs, recorder.constants, self._workspace_bytes, place, gives_scalar)


class _Arguments(NamedTuple):
    positional: Sequence[object]
    named: Mapping[str, object]

    def mapped(self, function: Callable[[object], object]) -> _Arguments:
        return _Arguments([*map(function, self.positional)], {k: function(v) for k, v in self.named.items()})

    def given_to(self, function: Callable[..., _Value]) -> _Value:
        return function(*self.positional, **self.named)

    def with_own_out(self) -> _Arguments:
        """The same arguments, with a duplicate of `out` wherever that stands."""
        if not isinstance(out := self.named.get("out"), np.ndarray):
            return self
        duplicate = _duplicate(out)
        return self.mapped(lambda value: duplicate if value is out else value)

    def values(self) -> list[object]:
        """The first values of a replay, as the cache collects them."""
        values: list[object] = []
        for value in (*self.positional, *self.named.values()):
            if is_tensor(value):
                values += [value._array, value._source] if _is_taped(value) else [value._array]
            elif isinstance(value, np.ndarray):
                values.append(value)
        return values


def _is_taped(tensor: Tensor) -> bool:
    return tensor._source is not None and modes.recording


def _description(result: object) -> object:
    """All that a caller can tell of a result."""
    if isinstance(result, tuple):
        return type(result), [*map(_description, result)]
    if is_tensor(result):
        return result._owned, result.requires_grad, _description(result._array)
    assert isinstance(result, np.ndarray | np.generic)
    return type(result), result.dtype, result.shape, result.strides, result.flags.writeable, result.tobytes()


def _record(recorder: _CallRecorder, function: Callable[..., object], arguments: _Arguments) -> Replay:
    out = arguments.named.get("out")
    written = recorder.stand_in(Memory(out, is_argument=True)) if isinstance(out, np.ndarray) else None

    def stand_in(value: object) -> object:
        if is_tensor(value):
            source = (tape.Leaf(), 0) if _is_taped(value) else None
            return fresh(recorder.stand_in(Memory(value._array, is_argument=True)), False, source)
        if isinstance(value, np.ndarray):
            return written if value is out else recorder.stand_in(Memory(value, is_argument=True))
        return value

    stand_ins = arguments.mapped(stand_in)
    with recorder.as_eager_queue():
        result = stand_ins.given_to(function)
    is_in_place = out is not None and sum(value is out for value in arguments.values()) > 1
    if is_in_place and not all(launch.binder for launch in recorder.launches):
        raise Unrecordable("after a failed guard, the input would be gone")
    return _Assembler(stand_ins.values()).replay(recorder, result)


def _is_worth_recording(function: Callable[..., object], arguments: _Arguments) -> bool:
    """Recording does not pay for large arrays, or for an input given as numbers, which the key would keep."""
    if sum(_span(value) for value in arguments.values() if isinstance(value, np.ndarray)) > MOST_BYTES:
        return False
    signature = inspect.signature(function)
    try:
        given = arguments.given_to(signature.bind).arguments
    except TypeError:
        return False
    inputs = [given[name] for name in given if str(signature.parameters[name].annotation).startswith("Input")]
    return all(value is None or isinstance(value, np.ndarray) or is_tensor(value) for value in inputs)


def call_and_record(
    function: Callable[..., object], positional: Sequence[object], named: Mapping[str, object]
) -> tuple[object, Replay | None]:
    """The result is that of a plain call, which also fills the caches that the recorded one then finds."""
    arguments = _Arguments(positional, named)
    if is_recording() or not _is_worth_recording(function, arguments):
        return arguments.given_to(function), None
    recorded, replayed = arguments.with_own_out(), arguments.with_own_out()
    result = arguments.given_to(function)
    recorder = _CallRecorder()
    try:
        replay = _record(recorder, function, recorded)
        if _description(replay.run(replayed.values())) != _description(result):
            raise Unrecordable("the replay gives other bits")
    except Exception as reason:
        # The plain call has just succeeded, so this comes from a use of a stand-in.
        on_refusal(reason)
        return result, None
    finally:
        # The stand-ins refer back to the recorder, and that cycle would keep the arguments alive.
        recorder.launches.clear()
    return result, replay


def on_refusal(reason: Exception) -> None:
    """Tests replace this to learn why a call is not cached."""
