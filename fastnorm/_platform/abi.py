"""What differs between the systems' C and C++ libraries."""

import ctypes
import sys

# The members of a std::unique_ptr that has a deleter, in the order of libc++ or of libstdc++.
UNIQUE_PTR_MEMBERS = ("pointer", "deleter") if sys.platform == "darwin" else ("deleter", "pointer")


def harmless_function() -> int:
    """Return the address of a C function that has no effect, needs no GIL and is never unloaded."""
    return ctypes.cast(ctypes.CDLL(None).llabs, ctypes.c_void_p).value or 0
