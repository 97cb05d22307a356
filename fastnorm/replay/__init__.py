"""The call cache: a call with the shapes, strides, dtypes and options of earlier ones replays their Jobs."""

from collections.abc import Callable
from functools import update_wrapper
from typing import TypeVar, cast

from fastnorm.replay._cache import CachedFunction
from fastnorm.replay.recording import call_and_record

_Function = TypeVar("_Function", bound=Callable[..., object])


def cached(function: _Function) -> _Function:
    """Put the call cache in front of a function that writes to no argument but the keyword `out`.

    What it does may depend only on its arguments, the instruction set, the BLAS back end and the precision.
    """
    return cast(_Function, update_wrapper(CachedFunction(function, call_and_record), function))
