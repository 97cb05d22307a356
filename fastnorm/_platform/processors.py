"""`system` is the module that gives this system's ``cpu_count``, ``cache_sizes`` and ``memory_size``."""

import sys

if sys.platform == "win32":
    from fastnorm._platform import windows as system
elif sys.platform == "darwin":
    from fastnorm._platform import macos as system
else:
    from fastnorm._platform import linux as system

__all__ = ["system"]
