"""The methods that ONNX Runtime's InferenceSession is given."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from operator import methodcaller
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.onnx._session import (
    OURS,
    InferenceSession,
    ProviderOptions,
    Providers,
    other_providers,
    unmet_options,
)
from fastnorm.onnx._switching import seeds
from fastnorm.onnx._switching.errors import from_both, joint_error, onnx_runtime_error
from fastnorm.onnx._switching.options import simplified
from fastnorm.onnx._switching.patching import Method, original, public_methods, replace
from fastnorm.onnx._switching.recipe import Recipe
from fastnorm.onnx._switching.serving import Server, warn_of_fallback
from fastnorm.onnx.execution.feeds import BadFeed
from fastnorm.onnx.reader.ort_values import onnx_runtime
from fastnorm.onnx.reader.probes import session_attributes
from fastnorm.runtime.threads import count_without_openmp

if TYPE_CHECKING:
    import onnxruntime

# Private attributes of ONNX Runtime's that libraries read, and the methods that give them here.
_GETTERS = {
    "_inputs_meta": "get_inputs",
    "_outputs_meta": "get_outputs",
    "_overridable_initializers": "get_overridable_initializers",
    "_model_meta": "get_modelmeta",
    "_providers": "get_providers",
    "_provider_options": "get_provider_options",
    "_sess_options": "get_session_options",
}


def _accelerators(providers: Providers) -> list[str]:
    """Return those of the providers besides the CPU's that this build of ONNX Runtime has."""
    available = import_module("onnxruntime").get_available_providers()
    return [name for name in other_providers(providers) if name in available]


def _initializer(kind: type, precision: str) -> Method:
    theirs = original(kind, "__init__")

    def initialize(
        self: onnxruntime.InferenceSession,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: object,
    ) -> None:
        def leave_to_onnx_runtime() -> None:
            theirs(self, path_or_bytes, sess_options, providers, provider_options, **kwargs)

        vars(self).pop(OURS, None)
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            return leave_to_onnx_runtime()  # for its error
        path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        accelerators: list[str] = []
        with suppress(ValueError, TypeError):  # ONNX Runtime runs on the CPU if they are malformed
            accelerators = _accelerators(providers)
        if accelerators:
            # A build for a GPU lists its provider even on a machine without one.
            leave_to_onnx_runtime()
            if found := next(other_providers(self.get_providers()), None):
                return warn_of_fallback(path, f"the session asks for {found}")
            del self._sess
        options = sess_options or onnx_runtime().C.SessionOptions()
        try:
            if unmet := [*unmet_options(options), *filter(kwargs.get, ["read_config_from_model"])]:
                raise ValueError(f"the session asks for {', '.join(unmet)}")
            recipe = Recipe(path_or_bytes, sess_options, providers, provider_options, kwargs)
            session = InferenceSession(path_or_bytes, simplified(options), precision=precision)
            seeds.check(session._engine.graph)
        except Exception as error:
            try:
                leave_to_onnx_runtime()
            except Exception as their_error:
                raise from_both(their_error, error) from None
            return warn_of_fallback(path, error)
        # ONNX Runtime does not read OMP_NUM_THREADS, so its applications set that for other libraries.
        session._threads = session._threads or count_without_openmp()
        session._sess_options = options
        for name in _GETTERS:
            vars(self).pop(name, None)
        self._model_path, self._model_bytes = path, None if path else path_or_bytes
        setattr(self, OURS, Server(session, recipe))

    return initialize


def _running(kind: type, name: str) -> Method:
    theirs, ours = original(kind, name), getattr(InferenceSession, name)

    def run(self: onnxruntime.InferenceSession, *arguments: object, **keywords: object) -> object:
        if (server := self.__dict__.get(OURS)) is None:
            return theirs(self, *arguments, **keywords)
        try:
            return ours(server.session, *arguments, **keywords)
        except BadFeed as error:  # ONNX Runtime need not load the model to agree
            raise joint_error(onnx_runtime_error("InvalidArgument"), BadFeed, str(error)) from None
        except Exception as error:
            call = methodcaller(name, *arguments, **keywords)
            return server.second_opinion(self, error, call, (*arguments, *keywords.values()))

    return run


def _running_async(kind: type, name: str) -> Method:
    theirs = original(kind, name)

    def run_async(
        self: onnxruntime.InferenceSession,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        callback: Callable[[list[np.ndarray], object, str], object],
        user_data: object,
        run_options: onnxruntime.RunOptions | None = None,
    ) -> object:
        if (server := vars(self).get(OURS)) is None:
            return theirs(self, output_names, input_feed, callback, user_data, run_options)
        feed = dict(input_feed)

        def finish(outputs: list[np.ndarray], user_data: object, message: str) -> None:
            if message:  # ONNX Runtime may be able to, which a plain run finds out
                try:
                    outputs, message = kind.run(self, output_names, feed, run_options), ""  # type: ignore[attr-defined]
                except Exception as error:
                    message = str(error)
            callback(outputs, user_data, message)

        return server.session.run_async(output_names, feed, finish, user_data, run_options)

    return run_async


def _setting_providers(kind: type, name: str) -> Method:
    theirs = original(kind, name)

    def set_providers(
        self: onnxruntime.InferenceSession,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
    ) -> None:
        if (server := vars(self).get(OURS)) is None:
            theirs(self, providers, provider_options)
        elif asked := _accelerators(providers):
            server.recipe.providers, server.recipe.provider_options = providers, provider_options
            server.hand_back(self, f"the session asks for {asked[0]}")

    return set_providers


def _forwarding(kind: type, name: str) -> Method:
    theirs = original(kind, name)

    def forward(self: onnxruntime.InferenceSession, *arguments: object, **keywords: object) -> object:
        if (server := vars(self).get(OURS)) is not None:
            if hasattr(server.session, name):
                return getattr(server.session, name)(*arguments, **keywords)
            server.hand_back(self, f"the program calls {name}")
        return theirs(self, *arguments, **keywords)

    return forward


def _missing_attribute(self: onnxruntime.InferenceSession, name: str) -> object:
    if (server := vars(self).get(OURS)) is not None:
        if name in _GETTERS:
            return getattr(server.session, _GETTERS[name])()
        if name == "explain":
            return server.session.explain
        if name.startswith("_") and name in session_attributes():
            server.hand_back(self, f"the program reads the session's private {name}")
            return getattr(self, name)
    raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)


_SPECIAL = {
    "run": _running,
    "run_with_ort_values": _running,
    "run_async": _running_async,
    "set_providers": _setting_providers,
}


def switch(kind: type, precision: str) -> None:
    """The two methods on bindings are left to `bindings.switch`."""
    for name in {*public_methods(kind)} - {"io_binding", "run_with_iobinding"}:
        replace(kind, name, _SPECIAL.get(name, _forwarding)(kind, name))
    kind.__getattr__ = _missing_attribute  # type: ignore[attr-defined]
    replace(kind, "__init__", _initializer(kind, precision))
