"""The private names in pickles of release 0.1.0. Later pickles name public paths only.

These are still where they were. Whoever moves one of their modules adds it to MOVED::

    fastnorm.graph.cache      PlanCache
    fastnorm.nn._module       KeyReport
    fastnorm.runtime          runtime_info
    fastnorm.runtime.memory   release_memory
    fastnorm.runtime.threads  get_num_threads, set_num_threads
    fastnorm.tensor.modes     no_grad
"""

import sys
from functools import partial
from types import ModuleType

from fastnorm import _imports

# For each module that is gone, the modules that have its names now.
MOVED: dict[str, dict[str, str]] = {
    "fastnorm.onnx._file": dict.fromkeys(("Contents", "Input", "Step"), "fastnorm.onnx._pickling"),
    "fastnorm.ops": {},
    "fastnorm.ops.batch_norms": {"BatchNormResult": "fastnorm"},
}


def _find(module: str, name: str) -> object:
    if name not in MOVED[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(_imports.load(MOVED[module][name]), name)


for _module in MOVED:
    sys.modules[_module] = ModuleType(_module)
    vars(sys.modules[_module])["__getattr__"] = partial(_find, _module)
