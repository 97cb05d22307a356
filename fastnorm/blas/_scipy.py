"""SciPy's sgemm, made safe to call from OpenMP threads. SciPy loads on first use."""

import ctypes
import threading
from pathlib import Path
from types import ModuleType
from typing import Protocol

from fastnorm import _imports
from fastnorm._imports import threadpoolctl
from fastnorm._platform.forks import on_fork


class _Library(Protocol):
    """A BLAS that threadpoolctl has found."""

    num_threads: int

    def set_num_threads(self, count: int) -> None: ...


def _capsule_address(capsule: object) -> int:
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return pointer_of(capsule, name_of(capsule))


def _set_threads(library: _Library, count: int) -> None:
    # From threadpoolctl 3.8, the first thread to call the public method owns OpenBLAS's count, and the calls
    # of all others do nothing. A kernel must neither take that ownership nor be ignored.
    getattr(library, "_real_set_num_threads", library.set_num_threads)(count)


class _SingleThreadedSgemm:
    """A context that gives sgemm's address, and holds BLAS to one thread while anyone is inside.

    OpenBLAS's thread count is one value for the whole process, so callers share a counted limit.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._address = 0
        self._libraries: list[_Library] = []
        self._usual_counts: list[int] = []
        self._users = 0
        on_fork(before=self._lock.acquire, in_parent=self._lock.release, in_child=self._forget_users)

    def _load(self, cython_blas: ModuleType) -> None:
        libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
        # NumPy's wheels bring a BLAS of their own, which other threads may be using.
        self._libraries = [
            library for library in libraries if Path(library.filepath).parent.name != "numpy.libs"
        ]
        self._address = _capsule_address(cython_blas.__pyx_capi__["sgemm"])

    def _restore(self) -> None:
        for library, count in zip(self._libraries, self._usual_counts):
            if library.num_threads == 1:  # or else another thread has set its own count meanwhile
                _set_threads(library, count)

    def _forget_users(self) -> None:
        if self._users:
            self._users = 0
            self._restore()
        self._lock.release()

    def __enter__(self) -> int:
        # Outside the lock, which a fork may take before it waits for imports.
        cython_blas = _imports.load("scipy.linalg.cython_blas")
        with self._lock:
            if not self._address:
                self._load(cython_blas)
            if not self._users:
                self._usual_counts = [library.num_threads for library in self._libraries]
                for library in self._libraries:
                    _set_threads(library, 1)
            self._users += 1
        return self._address

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._restore()


single_threaded_sgemm = _SingleThreadedSgemm()
