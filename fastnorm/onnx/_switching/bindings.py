"""The methods that ONNX Runtime's IOBinding is given, and the session's method that runs one."""

from __future__ import annotations

from operator import methodcaller
from types import SimpleNamespace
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
        return binding

    def hand_back(self, shell: onnxruntime.IOBinding, reason: str) -> None:
        if OURS in vars(self.session):
            self.server.hand_back(self.session, reason)
        become(shell, self.copy_for(self.session))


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
        if (bound := vars(self).get(OURS)) is not None:
            if not hasattr(bound.binding, name):
                bound.hand_back(self, f"the program calls {name}")
            else:
                try:
                    return bound.call(name, *arguments, **keywords)
                except (ValueError, TypeError) as error:
                    raise joint_error(RuntimeError, type(error), str(error)) from None
        return theirs(self, *arguments, **keywords)

    return forward


def _missing_attribute(self: onnxruntime.IOBinding, name: str) -> object:
    if name == "_iobinding" and (bound := vars(self).get(OURS)) is not None:
        # Libraries read the outputs through it, as ONNX Runtime's inner values.
        return SimpleNamespace(get_outputs=bound.binding.get_outputs_as_ortvaluevector)
    raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)


def _running(session_kind: type) -> Method:
    theirs = original(session_kind, "run_with_iobinding")

    def run_with_iobinding(
        self: onnxruntime.InferenceSession,
        iobinding: onnxruntime.IOBinding,
        run_options: onnxruntime.RunOptions | None = None,
    ) -> None:
        server, bound = vars(self).get(OURS), vars(iobinding).get(OURS)
        if (server or bound) and getattr(bound, "session", None) is not self:
            raise ValueError("IOBinding must be used with the session that created it.")
        if server is None or bound is None:
            if bound:
                become(iobinding, bound.copy_for(self))
            theirs(self, iobinding, run_options)
            return

        def run_copy(session: onnxruntime.InferenceSession) -> None:
            theirs(session, copy := bound.copy_for(session), run_options)
            become(iobinding, copy)

        try:
            server.session.run_with_iobinding(bound.binding, run_options)
        except Exception as error:
            try:
                server.second_opinion(self, error, [run_options], run_copy)
            except Exception as verdict:
                # With a binding, ONNX Runtime raises a plain RuntimeError for every fault.
                raise joint_error(RuntimeError, type(error), str(verdict)) from None

    return run_with_iobinding


def switch(kind: type, session_kind: type) -> None:
    for name in public_methods(kind):
        replace(kind, name, _forwarding(kind, name))
    kind.__getattr__ = _missing_attribute  # type: ignore[attr-defined]
    replace(session_kind, "run_with_iobinding", _running(session_kind))
    replace(kind, "__init__", _initializer(kind))
