"""The threads that take the runs which nobody waits for."""

import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

from fastnorm._platform.forks import on_fork

# Each run has a whole team. The second thread lets a callback wait for a run that it has started.
_THREADS = 2


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, "fastnorm")


def _report(future: Future[None]) -> None:
    if error := future.exception():
        traceback.print_exception(error)


def in_background(work: Callable[[], None]) -> None:
    try:
        _pool().submit(work).add_done_callback(_report)
    except RuntimeError:  # pools close when the main thread ends, though the program's others go on
        threading.Thread(target=work).start()


# A child has none of its parent's threads.
on_fork(in_child=_pool.cache_clear)
