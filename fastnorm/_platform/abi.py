"""What differs between the systems' C and C++ libraries."""

import ctypes
import sys

# The members of a std::unique_ptr that has a deleter, in libc++'s order or in everyone else's.
UNIQUE_PTR_MEMBERS = ("pointer", "deleter") if sys.platform == "darwin" else ("deleter", "pointer")
# SciPy uses Apple's Accelerate, whose threads threadpoolctl cannot limit, and which can crash after a fork.
BLAS_IS_ACCELERATE = sys.platform == "darwin"


def harmless_function() -> int:
    """Return the address of a C function that has no effect, needs no GIL and is never unloaded."""
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    return ctypes.cast(library.llabs, ctypes.c_void_p).value or 0
