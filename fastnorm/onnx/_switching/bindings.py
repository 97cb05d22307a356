"""The methods that ONNX Runtime's IOBinding is given, and the session's method that runs one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING

from fastnorm.onnx._binding import IOBinding
from fastnorm.onnx._session import OURS
from fastnorm.onnx._switching.errors import joint_error
from fastnorm.onnx._switching.patching import Method, become, original, public_methods, replace
from fastnorm.onnx._switching.serving import Server

if TYPE_CHECKING:
    import onnxruntime


class _Bound:
    """fastnorm's binding, with the calls that would bring one of ONNX Runtime's to the same state."""

    def __init__(self, session: onnxruntime.InferenceSession, server: Server) -> None:
        self.session, self.server, self.binding = session, server, IOBinding(server.session)
        self._calls: dict[str, dict[object, methodcaller]] = {"input": {}, "output": {}}

    def call(self, method: str, *arguments: object, **keywords: object) -> object:
        result = getattr(self.binding, method)(*arguments, **keywords)
        calls = self._calls["input" if "input" in method else "output"]
        if method.startswith("bind_"):
            calls[arguments[0] if arguments else keywords["name"]] = methodcaller(
                method, *arguments, **keywords
            )
        elif method.startswith("clear_"):
            calls.clear()
        return result

    def copy_for(self, theirs: onnxruntime.InferenceSession) -> onnxruntime.IOBinding:
        """Return the same bindings for a session that ONNX Runtime serves."""
        binding = theirs.io_binding()
        for calls in self._calls.values():
            for call in calls.values():
                call(binding)
        for name, value in self.binding._allocated_values().items():
            binding.bind_ortvalue_output(name, value)
        return binding

    def hand_back(self, shell: onnxruntime.IOBinding, reason: str) -> None:
        if OURS in vars(self.session):
            self.server.hand_back(self.session, reason)
        become(shell, self.copy_for(self.session))

    def second_opinion(
        self,
        shell: onnxruntime.IOBinding,
        error: Exception,
        call: Callable[[onnxruntime.InferenceSession, onnxruntime.IOBinding], object],
        run_options: onnxruntime.RunOptions | None = None,
    ) -> object:
        def call_on_copy(session: onnxruntime.InferenceSession) -> object:
            result = call(session, copy := self.copy_for(session))
            become(shell, copy)
            return result

        try:
            return self.server.second_opinion(self.session, error, call_on_copy, [run_options])
        except UserWarning:  # the user has made an error of it
            raise
        except Exception as verdict:
            # With a binding, ONNX Runtime raises a plain RuntimeError for every fault.
            raise joint_error(RuntimeError, type(error), str(verdict)) from None


class _InnerBinding:
    """Stands for the private `_iobinding`, through which libraries read the outputs."""

    def __init__(self, shell: onnxruntime.IOBinding) -> None:
        self._shell = shell

    def get_outputs(self) -> object:
        return self._shell.get_outputs_as_ortvaluevector()

    def __getattr__(self, name: str) -> object:
        if (bound := vars(self._shell).get(OURS)) is not None:
            bound.hand_back(self._shell, f"the program reads the binding's private _iobinding.{name}")
        return getattr(self._shell._iobinding, name)


def _serving(shell: onnxruntime.IOBinding) -> _Bound | None:
    """Return fastnorm's side of a binding. One whose session has been handed back follows it now."""
    bound = vars(shell).get(OURS)
    if bound is None or OURS in vars(bound.session):
        return bound
    become(shell, bound.copy_for(bound.session))
    return None


def _initializer(kind: type) -> Method:
    theirs = original(kind, "__init__")

    def initialize(self: onnxruntime.IOBinding, session: onnxruntime.InferenceSession) -> None:
        if (server := vars(session).get(OURS)) is None:
            theirs(self, session)
        else:
            setattr(self, OURS, _Bound(session, server))

    return initialize


def _forwarding(kind: type, name: str) -> Method:
    theirs = original(kind, name)

    def forward(self: onnxruntime.IOBinding, *arguments: object, **keywords: object) -> object:
        if (bound := _serving(self)) is not None:
            if not hasattr(bound.binding, name):
                bound.hand_back(self, f"the program calls {name}")
            else:
                try:
                    return bound.call(name, *arguments, **keywords)
                except Exception as error:
                    return bound.second_opinion(
                        self, error, lambda _, copy: theirs(copy, *arguments, **keywords)
                    )
        return theirs(self, *arguments, **keywords)

    return forward


def _missing_attribute(self: onnxruntime.IOBinding, name: str) -> object:
    if name == "_iobinding" and OURS in vars(self):
        return _InnerBinding(self) if _serving(self) else self._iobinding
    raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)


def _running(session_kind: type) -> Method:
    theirs = original(session_kind, "run_with_iobinding")

    def run_with_iobinding(
        self: onnxruntime.InferenceSession,
        iobinding: onnxruntime.IOBinding,
        run_options: onnxruntime.RunOptions | None = None,
    ) -> None:
        server, bound = vars(self).get(OURS), _serving(iobinding)
        if server is not (bound and bound.server):
            raise ValueError("IOBinding must be used with the session that created it.")
        if bound is None:
            theirs(self, iobinding, run_options)
            return
        try:
            bound.server.session.run_with_iobinding(bound.binding, run_options)
        except Exception as error:
            bound.second_opinion(iobinding, error, partial(theirs, run_options=run_options), run_options)

    return run_with_iobinding


def switch(kind: type, session_kind: type) -> None:
    for name in public_methods(kind):
        replace(kind, name, _forwarding(kind, name))
    kind.__getattr__ = _missing_attribute  # type: ignore[attr-defined]
    replace(session_kind, "run_with_iobinding", _running(session_kind))
    replace(kind, "__init__", _initializer(kind))
