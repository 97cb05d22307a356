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
    message = f"fastnorm leaves {path or 'a model'} to ONNX Runtime: {why}"
    try:
        warnings.warn(message, stacklevel=level)
    except UserWarning:
        # A program that makes every warning an error did not have this one in mind.
        if any(
            action == "error" and words and words.match(message) for action, words, *_ in warnings.filters
        ):
            raise
        print(message, file=sys.stderr)


class Server:
    """It does not hold the object that it serves, so that ``del`` frees the model at once."""

    def __init__(self, session: InferenceSession, recipe: Recipe) -> None:
        self.session, self.recipe = session, recipe
        # ONNX Runtime's class for each kind of error that it has agreed with.
        self._confirmed: dict[str, type[Exception]] = {}
        # Threads that fail at once must load the model once, and their bindings must share that session.
        self._lock = threading.RLock()
        self._successor: onnxruntime.InferenceSession | None = None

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
            self._successor = theirs
        warn_of_fallback(self.session._model_path, reason)

    def second_opinion(
        self,
        shell: onnxruntime.InferenceSession,
        error: Exception,
        call: Callable[[onnxruntime.InferenceSession], _Result],
        arguments: Iterable[object] = (),
    ) -> _Result:
        """Try in ONNX Runtime a call that has failed here. If it works there, the model stays there.

        That loads the model again, so it is not done twice for one kind of error.
        """
        kind = re.sub(r"-?\b\d+\b", "", str(error))
        with self._lock:
            known = self._confirmed.get(kind)
            if any(getattr(argument, "terminate", False) is True for argument in arguments):
                known = onnx_runtime_error("Fail")
            try:
                if theirs := None if known else self._successor or self.recipe.session():
                    result = call(theirs)
            except Exception as their_error:
                self._confirmed[kind] = type(their_error)
                raise from_both(their_error, error) from None
            if not theirs:
                known = known or onnx_runtime_error("InvalidArgument")
                raise joint_error(known, type(error), str(error)) from None
            self._become(shell, theirs, error)
        return result
