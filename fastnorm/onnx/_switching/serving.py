"""Serves one of ONNX Runtime's session objects, and hands it back if fastnorm turns out not to be able to."""

from __future__ import annotations

import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

from fastnorm.onnx._session import OURS, InferenceSession
from fastnorm.onnx._switching.errors import from_both, joint_error, onnx_runtime_error
from fastnorm.onnx._switching.patching import become
from fastnorm.onnx._switching.recipe import Recipe
from fastnorm.onnx.execution.feeds import BadFeed

if TYPE_CHECKING:
    import onnxruntime

_Result = TypeVar("_Result")
_LONGEST_REASON = 500


def warn_of_fallback(path: str | None, reason: object) -> None:
    """The warning points at the first line of the program's own on the stack."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("fastnorm.", "onnxruntime.")):
        frame, level = frame.f_back, level + 1
    why = str(reason).removeprefix(f"cannot load {path or 'the model'}: ")[:_LONGEST_REASON]
    warnings.warn(f"fastnorm leaves {path or 'a model'} to ONNX Runtime: {why}", stacklevel=level)


class Server:
    """It does not hold the object that it serves, so that ``del`` frees the model at once."""

    def __init__(self, session: InferenceSession, recipe: Recipe) -> None:
        self.session, self.recipe = session, recipe
        # ONNX Runtime's class for each kind of error that it has agreed with.
        self._confirmed: dict[str, type[Exception]] = {}
        self._lock = threading.Lock()

    def hand_back(self, shell: onnxruntime.InferenceSession, reason: object) -> None:
        """Let ONNX Runtime serve the object from now on."""
        if (theirs := self.recipe.session()) is None:
            raise RuntimeError(f"ONNX Runtime must take over ({reason}), but the model's file has changed")
        self._become(shell, theirs, reason)

    def _become(self, shell: object, theirs: onnxruntime.InferenceSession, reason: object) -> None:
        with self._lock:
            if OURS not in vars(shell):
                return  # another thread came first
            theirs._model_path = self.session._model_path
            become(shell, theirs)
        warn_of_fallback(self.session._model_path, reason)

    def second_opinion(
        self,
        shell: onnxruntime.InferenceSession,
        error: Exception,
        arguments: Iterable[object],
        call: Callable[[onnxruntime.InferenceSession], _Result],
    ) -> _Result:
        """Try in ONNX Runtime a run that has failed here. If it works there, the model stays there.

        That loads the model again, so it is not done for an error that is plainly the caller's, or twice for
        one kind of error.
        """
        kind = re.sub(r"-?\b\d+\b", "", str(error))
        known = self._confirmed.get(kind)
        if any(getattr(argument, "terminate", False) is True for argument in arguments):
            known = onnx_runtime_error("Fail")
        if known or isinstance(error, BadFeed) or (theirs := self.recipe.session()) is None:
            raise joint_error(
                known or onnx_runtime_error("InvalidArgument"), type(error), str(error)
            ) from None
        try:
            result = call(theirs)
        except Exception as their_error:
            self._confirmed[kind] = type(their_error)
            raise from_both(their_error, error) from None
        self._become(shell, theirs, error)
        return result
