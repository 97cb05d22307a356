"""Stand-ins for ONNX Runtime's session and its options."""

import os
import sys
import warnings
from abc import ABCMeta
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Protocol, SupportsInt, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import integer, real_array
from fastnorm.onnx._binding import IOBinding
from fastnorm.onnx._model import PROVIDER, Model, RunOptionsLike
from fastnorm.onnx._pickling import ModelState
from fastnorm.onnx.execution.background import in_background
from fastnorm.onnx.execution.engine import Engine
from fastnorm.onnx.execution.feeds import check_names
from fastnorm.onnx.reader.files import OverridesOf, Source
from fastnorm.onnx.reader.ort_values import array_of, is_from_onnx_runtime, is_ort_value, ort_value_of
from fastnorm.onnx.reader.overrides import Overrides, free_axes
from fastnorm.onnx.reader.probes import probed_overrides

if TYPE_CHECKING:
    from onnx import GraphProto
    from onnxruntime import OrtValue

Providers = Sequence[str | tuple[str, Mapping[str, object]]] | None
ProviderOptions = Sequence[Mapping[str, object]] | None
_UserData = TypeVar("_UserData")
# After `install`, this attribute holds fastnorm's side of each of ONNX Runtime's objects that it serves.
OURS = "_fastnorm"

# The entries that change ONNX Runtime's results on a CPU, and their defaults. Its options cannot list theirs.
_ENTRIES_WITH_EFFECT = {
    "mlas.enable_gemm_fastmath_arm64_bfloat16": "0",
    "mlas.qnbit.force_fp32": "0",
    "mlas.use_lut_gemm": "0",
    "optimization.enable_cast_chain_elimination": "0",
    "optimization.enable_gelu_approximation": "0",
    "session.disable_quant_qdq": "0",
    "session.enable_quant_qdq_cleanup": "0",
    "session.gqa_value_layout": "BNSH",
    "session.qdq_matmulnbits_accuracy_level": "4",
    "session.set_denormal_as_zero": "0",
    "session.x64quantprecision": "0",
}
_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"
_KEYWORDS_WITHOUT_EFFECT = {"disabled_optimizers", "enable_fallback"}


class SessionOptionsLike(Protocol):
    """ONNX Runtime's ``SessionOptions``, or fastnorm's."""

    intra_op_num_threads: int
    inter_op_num_threads: int
    enable_profiling: bool
    optimized_model_filepath: str
    log_severity_level: int

    def add_session_config_entry(self, key: str, value: str, /) -> None: ...

    def get_session_config_entry(self, key: str, /) -> str: ...


@dataclass(slots=True, eq=False)
class SessionOptions:
    """These options set up an :class:`InferenceSession`, and have the attributes of ONNX Runtime's.

    A session honours the thread count, initializers, free dimension overrides and the entry
    ``session.model_external_initializers_file_folder_path``. The other attributes tune ONNX Runtime and do
    nothing here; a session warns of those that ask for a file.

    Parameters
    ----------
    intra_op_num_threads : int, optional
        The session's thread count. With 0, the session follows :func:`~fastnorm.set_num_threads`.

    Examples
    --------
    >>> import onnx.parser
    >>> text = '<ir_version: 8, opset_import: ["": 17]> g (float[N] x) => (float[N] y) { y = Relu(x) }'
    >>> options = fn.onnx.SessionOptions(intra_op_num_threads=1)
    >>> options.add_free_dimension_override_by_name("N", 2)
    >>> fn.onnx.InferenceSession(onnx.parser.parse_model(text), options).get_inputs()[0].shape
    [2]
    """

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: SupportsInt = 0
    execution_order: SupportsInt = 0
    graph_optimization_level: SupportsInt = 99
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _lengths: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _weights: dict[str, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Set an entry. A session warns of one that would change ONNX Runtime's results.

        Parameters
        ----------
        key : str
            The name of the entry, such as ``"session.set_denormal_as_zero"``.
        value : str
            Its value, which replaces any earlier one.
        """
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """Look up an entry, and raise RuntimeError if it was not added.

        Parameters
        ----------
        key : str
            The name of the entry.

        Returns
        -------
        str
            Its value.
        """
        if key not in self._entries:
            raise RuntimeError(f"the options have no entry {key!r}")
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, length: int) -> None:
        """Fix the inputs' free lengths of that name.

        Parameters
        ----------
        name : str
            The name that the model gives the length, such as ``"batch"``.
        length : int
            The length that those axes then have.
        """
        self._lengths[name] = integer("add_free_dimension_override_by_name", "length", length, 0)

    def add_initializer(self, name: str, value: ArrayLike) -> None:
        """Use a copy of an array or an ``OrtValue`` in place of any weight of that name.

        Parameters
        ----------
        name : str
            The name of one of the model's initializers.
        value : array_like or onnxruntime.OrtValue
            The weight to use in its place.
        """
        value = array_of(value, name) if is_ort_value(value) else value
        self._weights[name] = real_array("add_initializer", "value", value).copy()


def _own_overrides(options: SessionOptions, graph: "GraphProto") -> Overrides:
    # The model may give up the pages of its weights.
    weights = {name: weight.copy() for name, weight in options._weights.items()}
    names = {key: axis.dim_param for key, axis in free_axes(graph).items()}
    lengths = {key: options._lengths[name] for key, name in names.items() if name in options._lengths}
    return Overrides(weights, lengths, options._entries.get(_FOLDER_ENTRY, ""))


def _overrides_of(options: SessionOptionsLike | None) -> OverridesOf | None:
    if isinstance(options, SessionOptions):
        return partial(_own_overrides, options)
    return partial(probed_overrides, options) if is_from_onnx_runtime(options) else None


def unmet_options(options: SessionOptionsLike) -> Iterator[str]:
    yield from (name for name in ("enable_profiling", "optimized_model_filepath") if getattr(options, name))
    for key, default in _ENTRIES_WITH_EFFECT.items():
        with suppress(RuntimeError):
            if (value := options.get_session_config_entry(key)) != default:
                yield f"{key}={value}"
    if getattr(options, "has_providers", bool)():
        yield "the providers in sess_options"


def other_providers(providers: Providers, provider_options: ProviderOptions = None) -> Iterator[str]:
    """Yield those besides the CPU's. The options of the CPU provider concern only its memory."""
    if providers is None:
        return
    providers = [providers] if isinstance(providers, str) else list(providers)
    if provider_options is not None and len(provider_options) != len(providers):
        raise ValueError("providers and provider_options must have the same length")
    for provider in providers:
        name = provider[0] if isinstance(provider, tuple) and len(provider) == 2 else provider
        if not isinstance(name, str):
            raise ValueError(f"a provider must be a name or a (name, options) tuple, not {provider!r}")
        # Azure's is in get_available_providers() of every CPU build, and runs no standard operator.
        if name not in (PROVIDER, "AzureExecutionProvider"):
            yield name


def _warn_of(unmet: Sequence[str]) -> None:
    if unmet:
        warnings.warn(f"fastnorm runs on its own CPU kernels, and ignores {', '.join(unmet)}", stacklevel=3)


class _SessionType(ABCMeta):
    def __instancecheck__(cls, instance: object) -> bool:
        """After `install`, a session of ONNX Runtime's counts as fastnorm's for as long as it runs here."""
        server = getattr(instance, "__dict__", {}).get(OURS)
        return super().__instancecheck__(server.session if server else instance)


class InferenceSession(Model, metaclass=_SessionType):
    """A :class:`Model` that is made as ONNX Runtime's session is. :doc:`onnx` says where the two differ.

    Parameters
    ----------
    path_or_bytes : path, bytes or onnx.ModelProto
        The model.
    sess_options : SessionOptions, optional
        ONNX Runtime's options or fastnorm's. Their initializers and free dimension overrides are honoured,
        and their thread count holds for this session alone. A warning names each option that would change
        ONNX Runtime's results.
    providers, provider_options : sequence, optional
        They are taken as in ONNX Runtime, but only the CPU is used. A warning names any other provider.
    memory_limit : int, optional
        The most bytes that a run may take besides the weights; see :func:`load`.
    precision : {"default", "high", "fast", "int8"}
        How much accuracy may be traded for speed; see :doc:`precision`.
    **kwargs
        ONNX Runtime's further keywords. They have no effect, and a warning names any that might have had one.

    Examples
    --------
    >>> import onnx.parser
    >>> text = '<ir_version: 8, opset_import: ["": 17]> g (float[N] x) => (float[N] y) { y = Relu(x) }'
    >>> session = fn.onnx.InferenceSession(onnx.parser.parse_model(text))
    >>> session.run(None, {"x": np.float32([-1, 2])})
    [array([0., 2.], dtype=float32)]
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptionsLike | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        *,
        memory_limit: int | None = None,
        precision: str = "default",
        **kwargs: object,
    ) -> None:
        name, options = "InferenceSession", SessionOptions() if sess_options is None else sess_options
        if not hasattr(options, "intra_op_num_threads"):
            raise TypeError(f"{name}: sess_options must be SessionOptions, not {type(options).__name__}")
        # ONNX Runtime takes a negative count, and applications mean its default by it.
        threads = max(integer(name, "intra_op_num_threads", options.intra_op_num_threads, -sys.maxsize), 0)
        keywords = [
            f"the argument {keyword}" for keyword in kwargs if keyword not in _KEYWORDS_WITHOUT_EFFECT
        ]
        _warn_of([*other_providers(providers, provider_options), *unmet_options(options), *keywords])
        super().__init__(
            Engine.load(path_or_bytes, memory_limit, precision, _overrides_of(sess_options)), threads
        )
        path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._remember(options, path)

    def _remember(self, options: SessionOptionsLike, path: str | None) -> None:
        """Use ONNX Runtime's private names, which libraries such as kokoro-onnx and insightface read."""
        self._sess_options, self._model_path = options, path
        self._providers, self._provider_options = self.get_providers(), self.get_provider_options()

    _inputs_meta = property(Model.get_inputs)
    _outputs_meta = property(Model.get_outputs)
    _overridable_initializers = property(Model.get_overridable_initializers)
    _model_meta = property(Model.get_modelmeta)

    def __getstate__(self) -> ModelState:
        state = super().__getstate__()
        state["path"] = self._model_path
        return state

    def __setstate__(self, state: ModelState) -> None:
        super().__setstate__(state)
        self._remember(SessionOptions(self._threads), state.get("path"))

    def io_binding(self) -> IOBinding:
        """Return a new :class:`IOBinding` for this session."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptionsLike | None = None) -> None:
        """Run on the bound inputs. If a bound output has the wrong dtype or shape, none is written.

        Parameters
        ----------
        iobinding : IOBinding
            A binding of this session, with at least one output. It holds the results afterwards.
        run_options : onnxruntime.RunOptions, optional
            They are taken as in `run`.
        """
        if not isinstance(iobinding, IOBinding) or iobinding._session is not self:
            raise ValueError("run_with_iobinding: iobinding must be an IOBinding of this session")
        iobinding._run(run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, "OrtValue"],
        run_options: RunOptionsLike | None = None,
    ) -> list["OrtValue"]:
        """Do what `run` does, from and to ONNX Runtime's OrtValues. None of them is copied.

        Parameters
        ----------
        output_names : sequence of str, or None
            The outputs to compute, or None for all of them.
        input_dict_ort_values : mapping of str to onnxruntime.OrtValue
            The inputs by name.
        run_options : onnxruntime.RunOptions, optional
            They are taken as in `run`.

        Returns
        -------
        list of onnxruntime.OrtValue
            The outputs, in the order that was asked for.
        """
        feed = {name: array_of(value, name) for name, value in input_dict_ort_values.items()}
        return list(map(ort_value_of, self._run(output_names, feed, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        callback: Callable[[list[np.ndarray], _UserData, str], object],
        user_data: _UserData,
        run_options: RunOptionsLike | None = None,
    ) -> None:
        """Return at once, and run the model on another thread.

        Parameters
        ----------
        output_names : sequence of str, or None
            The outputs to compute, or None for all of them.
        input_feed : mapping of str to array_like
            The inputs by name. The arrays are not copied, so leave them unchanged until the run ends.
        callback : callable
            That thread calls ``callback(outputs, user_data, error)`` when the run ends. `error` is empty, or
            else it is a message and there are no outputs.
        user_data : object
            It is passed on to `callback`.
        run_options : onnxruntime.RunOptions, optional
            They are taken as in `run`.
        """
        check_names(input_feed, self._engine.graph.inputs, self.input_names)
        if not callable(callback):
            raise TypeError(f"run_async: callback must be callable, not {type(callback).__name__}")
        names, feed = copy(output_names), dict(input_feed)

        def work() -> None:
            try:
                outputs, message = self._run(names, feed, run_options), ""
            except Exception as error:
                outputs, message = [], str(error) or type(error).__name__
            callback(outputs, user_data, message)

        in_background(work)

    def get_session_options(self) -> SessionOptionsLike:
        """Return the options that the session was made with. Changing them no longer affects it."""
        return self._sess_options

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Return the options of the CPU provider, which has none."""
        return {PROVIDER: {}}

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        """Warn of each provider but the CPU's.

        Parameters
        ----------
        providers : sequence, optional
            The providers, each a name or a ``(name, options)`` tuple.
        provider_options : sequence of dict, optional
            The options of each provider. They have no effect.
        """
        _warn_of(list(other_providers(providers, provider_options)))

    def disable_fallback(self) -> None:
        """There is no other provider to fall back on, so this and its opposite change nothing."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """No profile is written, so its file's name is empty."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        """Return 0, as in an ONNX Runtime session that writes no profile."""
        return 0

    def get_tuning_results(self) -> list[dict[str, object]]:
        """Return an empty list, as ONNX Runtime does on a CPU."""
        return []

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Ignore the options, as ONNX Runtime does on a CPU.

        Parameters
        ----------
        options : mapping of str to str
            The settings for the providers, by name.
        """
