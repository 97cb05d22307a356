"""The queues that Jobs are launched on. The same code launches them for an eager call and for a plan."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from fastnorm._native.runtime import _launch, _pool
from fastnorm.arrays.arguments import Shape
from fastnorm.arrays.memory import Order
from fastnorm.arrays.region import Region
from fastnorm.executor.signatures.base import Binder

# A NumPy array or, in a plan, a Region. There a NumPy array is a constant.
Array: TypeAlias = np.ndarray | Region
Signature = TypeVar("Signature", bound=tuple[object, ...])
_Entered = TypeVar("_Entered")
# Work launches Jobs on the given arrays. A Rare prepares such work for a queue; see `Queue.rarely`.
Work = Callable[[Sequence[Array | None]], None]
Rare = Callable[["Queue"], Work]


class Epilogue(NamedTuple):
    """A program that a Job runs over each piece of its result, while that is still in the cache."""

    program: np.ndarray
    operands: Sequence[Array]  # broadcast to the result's shape; none shares its memory


class Queue(Protocol):
    def empty(self, shape: Shape, dtype: np.dtype, order: Order | None = None) -> Array: ...

    def launch(
        self,
        binder: Binder[Signature],
        call: Signature,
        program: np.ndarray | None = None,
        program_views: Sequence[Array] = (),
    ) -> None:
        """Queue one Job. An elementwise `program` goes with its views, of which it writes the first."""

    def within(self, context: AbstractContextManager[_Entered]) -> AbstractContextManager[_Entered]:
        """Enter `context`, and see that the Jobs launched inside it also run inside it."""

    def choose(self, condition: Array, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
        """Queue the Jobs of one of two branches. `condition` is an array of one bool."""

    def flag(self) -> Array:
        """Return an array of one bool, which is false until a Job sets it."""

    def is_below(self, length: int, limit: int) -> Array:
        """Return a condition for `choose`. Comparing a free length in this way costs a plan no guard."""

    def rarely(self, flag: Array, prepare: Rare, arrays: Sequence[Array | None], weight: Array) -> None:
        """Do ``prepare(queue)(arrays)`` if the flag is set. `prepare` reads `weight`.

        If that is a constant, a plan waits with `prepare` until the first run that needs it.
        """

    def note(self, text: str) -> None:
        """Add to the explanation of the step that is being queued."""


class EagerQueue(Queue, Protocol):
    """A queue whose arrays are NumPy's own."""

    def empty(self, shape: Shape, dtype: np.dtype, order: Order | None = None) -> np.ndarray: ...


class _Now(threading.local):
    """Runs each Job of an eager call as it comes. A thread that records a call replaces some methods."""

    empty = staticmethod(_pool.empty)
    launch = staticmethod(_launch.launch)

    def within(self, context: AbstractContextManager[_Entered]) -> AbstractContextManager[_Entered]:
        return context

    def choose(self, condition: Array, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
        (if_true if condition else if_false)()

    def flag(self) -> Array:
        return np.zeros(1, bool)

    def is_below(self, length: int, limit: int) -> Array:
        return np.array([length < limit])

    def rarely(self, flag: Array, prepare: Rare, arrays: Sequence[Array | None], weight: Array) -> None:
        if flag:
            prepare(self)(arrays)

    def note(self, text: str) -> None:
        pass


NOW: EagerQueue = _Now()


def launch_with_epilogue(
    queue: Queue, binder: Binder[Signature], call: Signature, result: Array, epilogue: Epilogue | None
) -> None:
    if epilogue:
        queue.launch(binder, call, epilogue.program, (result, *epilogue.operands))
    else:
        queue.launch(binder, call)
