"""Where Jobs go. The code that makes them is the same for an eager call and for a plan."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from fastnorm._native.runtime import _launch, _pool
from fastnorm.arrays.arguments import Shape
from fastnorm.arrays.memory import Order
from fastnorm.arrays.region import Region
from fastnorm.executor.signatures.base import Binder

# A NumPy array or, in a plan, a Region. There a NumPy array is a constant.
Array: TypeAlias = np.ndarray | Region
Call = TypeVar("Call", bound=tuple[object, ...])
Work = Callable[[Sequence[Array | None]], None]
Rare = Callable[["Queue"], Work]


class Epilogue(NamedTuple):
    """A program that a Job runs over each piece of its result, while that is still in the cache."""

    program: np.ndarray
    operands: Sequence[Array]  # broadcast to the result's shape; none shares its memory


class Queue(Protocol):
    def empty(self, shape: Shape, dtype: np.dtype, order: Order | None = None) -> Array: ...

    def submit(
        self,
        binder: Binder[Call],
        call: Call,
        program: np.ndarray | None = None,
        program_views: Sequence[Array] = (),
    ) -> None:
        """Queue one Job. An elementwise `program` goes with its views, of which it writes the first."""

    def launch(
        self,
        kernel: int,
        arrays: Sequence[Array | None],
        numbers: Sequence[int] = (),
        reals: Sequence[float] = (),
        program: np.ndarray | None = None,
    ) -> None: ...

    def within(self, context: AbstractContextManager[Any]) -> AbstractContextManager[Any]:
        """For a context that the Jobs launched inside it must run in."""

    def choose(self, condition: Array, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
        """The Jobs that one of the two launches, by an array of one bool."""

    def flag(self) -> Array:
        """An array of one bool, which is false until a Job sets it."""

    def rarely(self, flag: Array, prepare: Rare, arrays: Sequence[Array | None], weight: Array) -> None:
        """``prepare(queue)(arrays)``, if the flag is set. `prepare` reads `weight`.

        If that is a constant, a plan waits with `prepare` until the first run that needs it.
        """

    def note(self, text: str) -> None:
        """For the explanation of the step that is being queued."""


class _Now:
    """Runs each Job as it comes."""

    empty = staticmethod(_pool.empty)
    submit = staticmethod(_launch.submit)
    launch = staticmethod(_launch.launch)

    def within(self, context: AbstractContextManager[Any]) -> AbstractContextManager[Any]:
        return context

    def choose(self, condition: Array, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
        (if_true if condition else if_false)()

    def flag(self) -> Array:
        return np.zeros(1, bool)

    def rarely(self, flag: Array, prepare: Rare, arrays: Sequence[Array | None], weight: Array) -> None:
        if flag:
            prepare(self)(arrays)

    def note(self, text: str) -> None:
        pass


NOW: Queue = _Now()
