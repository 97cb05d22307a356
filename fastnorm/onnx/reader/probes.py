"""Reads the weights, lengths and adapters that were given to ONNX Runtime's own option objects.

Those objects do not show them. So ONNX Runtime is given a probe: a model without nodes, which has the real
one's names, and whose outputs are its weights. ONNX Runtime is imported only once such an object is at hand.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from inspect import unwrap
from typing import TYPE_CHECKING

import numpy as np
import onnx
from onnx import TensorProto, helper

from fastnorm._platform.forks import fork_safe_lock
from fastnorm.onnx.element_types import element_type
from fastnorm.onnx.reader.ort_values import array_of, onnx_runtime
from fastnorm.onnx.reader.overrides import Overrides, free_axes, stored_tensors

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, RunOptions, SessionOptions

# A weight that comes back from a probe in this shape was not replaced.
_PLACEHOLDER_SHAPE = 0, 7919
_NO_FILE = "no file has this name"
_MISSING_WEIGHT = re.compile(r"Failed to find existing initializer with name (.+)\.\s*$", re.DOTALL)
# A probe must not write over the files that the options name, nor log the errors that it is made to cause.
_QUIET = {"enable_profiling": False, "optimized_model_filepath": "", "log_severity_level": 4}
_CHANGING = fork_safe_lock()


class _Refusal(ValueError):
    """ONNX Runtime's errors have no common class."""


def unswitched_session(*arguments: object, **keywords: object) -> InferenceSession:
    """Make a session that ONNX Runtime itself runs, even in a program that has switched to fastnorm."""
    kind = onnx_runtime().InferenceSession
    session = kind.__new__(kind)
    unwrap(kind.__init__)(session, *arguments, **keywords)
    return session


def set_attributes(options: SessionOptions, attributes: Mapping[str, object]) -> None:
    for name, value in attributes.items():
        setattr(options, name, value)


def _default_options() -> SessionOptions:
    set_attributes(options := onnx_runtime().C.SessionOptions(), _QUIET | {"intra_op_num_threads": 1})
    return options


@contextmanager
def _changed(options: SessionOptions, attributes: Mapping[str, object]) -> Iterator[None]:
    """The options are the caller's, so they are changed only for a while."""
    with _CHANGING:
        before = {name: getattr(options, name) for name in attributes}
        try:
            set_attributes(options, attributes)
            yield
        finally:
            set_attributes(options, before)


@contextmanager
def _refusals(whose: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _Refusal(f"ONNX Runtime refuses the {whose} for this model: {error}") from None


def _probe_model(weights: Sequence[TensorProto], inputs: Sequence[onnx.ValueInfoProto] = ()) -> bytes:
    model = onnx.ModelProto(ir_version=8, opset_import=[helper.make_opsetid("", 13)])
    graph = model.graph
    graph.name = "probe"
    graph.input.extend(inputs)
    graph.initializer.extend(weights)
    # There may be thousands of weights, and onnx.helper takes several times as long over each.
    for weight in weights:
        graph.output.add(name=weight.name).type.tensor_type.elem_type = weight.data_type
    if not weights:
        graph.output.extend(inputs)
    return model.SerializeToString()


def _probe(
    options: SessionOptions, weights: Sequence[TensorProto], inputs: Sequence[onnx.ValueInfoProto] = ()
) -> InferenceSession:
    model = _probe_model(weights, inputs)
    providers = None if getattr(options, "has_providers", bool)() else ["CPUExecutionProvider"]
    with _refusals("sess_options"):
        return unswitched_session(model, options, providers, enable_fallback=0)


def _placeholder(name: str, data_type: int) -> TensorProto:
    return TensorProto(name=name, data_type=data_type, dims=_PLACEHOLDER_SHAPE)


def copy_by_probe(options: SessionOptions) -> SessionOptions:
    """Options have no method that copies them, but a session makes a copy, even before it is initialized."""
    model = _probe_model([_placeholder(_NO_FILE, TensorProto.FLOAT)])
    return onnx_runtime().C.InferenceSession(options, model, False, False).session_options


@cache
def session_attributes() -> frozenset[str]:
    """Return the names of the attributes that this release of ONNX Runtime gives a session."""
    return frozenset(vars(_probe(_default_options(), [_placeholder(_NO_FILE, TensorProto.FLOAT)])))


def _without_file(weights: Iterable[TensorProto]) -> list[TensorProto]:
    """Declare external weights that only the options can supply."""
    place = [onnx.StringStringEntryProto(key="location", value=_NO_FILE)]
    return [
        TensorProto(
            name=weight.name,
            data_type=weight.data_type,
            dims=weight.dims,
            data_location=TensorProto.EXTERNAL,
            external_data=place,
        )
        for weight in weights
    ]


def _replaced(
    probe: InferenceSession, names: list[str], has_bfloat16: bool, options: RunOptions | None = None
) -> dict[str, np.ndarray]:
    """Arrays come back several times as quickly as OrtValues, but cannot hold bfloat16."""
    with _refusals("sess_options" if options is None else "run_options"):
        values = (probe.run_with_ort_values if has_bfloat16 else probe.run)(names, {}, options)
    if not has_bfloat16:
        return {name: value for name, value in zip(names, values) if value.shape != _PLACEHOLDER_SHAPE}
    return {
        name: array_of(value, name).copy()
        for name, value in zip(names, values)
        if tuple(value.shape()) != _PLACEHOLDER_SHAPE
    }


def _has_bfloat16(weights: Iterable[TensorProto]) -> bool:
    return TensorProto.BFLOAT16 in {weight.data_type for weight in weights}


def _complaint(options: SessionOptions, weights: Sequence[TensorProto]) -> str:
    try:
        _probe(options, [_placeholder(_NO_FILE, TensorProto.FLOAT), *weights])
    except _Refusal as error:
        return str(error)
    return ""


def _supplied(options: SessionOptions, external: Mapping[str, TensorProto]) -> list[TensorProto]:
    """Return the external weights whose data the options have, as a probe must declare them."""
    complaint = _complaint(options, [])
    if complaint and not _complaint(options, everything := _without_file(external.values())):
        return everything
    # ONNX Runtime names, one at a time, those of add_external_initializers that a model lacks.
    remaining, named = dict(external), []
    while (missing := _MISSING_WEIGHT.search(complaint)) and missing[1] in remaining:
        named += _without_file([remaining.pop(missing[1])])
        complaint = _complaint(options, named)
    if complaint:
        raise _Refusal(complaint)
    # Options that hold files in memory, or name a folder for them, change how it misses a file.
    first = _without_file(list(remaining.values())[:1])
    if first and _complaint(options, named + first) != _complaint(_default_options(), first):
        return [*named, *remaining.values()]
    return named


def _lengths(
    options: SessionOptions, graph: onnx.GraphProto, supplied: Sequence[TensorProto]
) -> dict[tuple[str, int], int]:
    axes = free_axes(graph)
    names = {name for name, _ in axes} - {tensor.name for tensor in graph.initializer[:]}
    if not names:
        return {}
    probe = _probe(options, supplied, [value for value in graph.input if value.name in names])
    return {
        (value.name, axis): length
        for value in probe.get_inputs()
        for axis, length in enumerate(value.shape)
        if (value.name, axis) in axes and isinstance(length, int) and length >= 0
    }


def probed_overrides(options: SessionOptions, graph: onnx.GraphProto) -> Overrides:
    external = {
        tensor.name: tensor for tensor in graph.initializer[:] if tensor.data_location == TensorProto.EXTERNAL
    }
    with _changed(options, _QUIET):
        supplied = _supplied(options, external)
        weights = {
            name: _placeholder(name, tensor.data_type)
            for name, tensor in stored_tensors(graph)
            if name and element_type(tensor.data_type) is not None
        } | {tensor.name: tensor for tensor in supplied}
        found = {}
        if weights:
            probe = _probe(options, list(weights.values()))
            arrays = _replaced(probe, list(weights), _has_bfloat16(weights.values()))
            # An array may lie in the memory of the probe or of the caller.
            found = {name: arrays.pop(name).copy() for name in list(arrays)}
        return Overrides(found, _lengths(options, graph, supplied))


class AdapterProbe:
    """An active LoRA adapter feeds some of a model's inputs, in place of their defaults and of the caller."""

    def __init__(self, dtypes: Mapping[str, np.dtype | None]) -> None:
        weights = [
            _placeholder(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
            for name, dtype in dtypes.items()
        ]
        inputs = [helper.make_tensor_value_info(weight.name, weight.data_type, None) for weight in weights]
        # A model may have no input, but a probe needs an output.
        weights.append(_placeholder(_NO_FILE, TensorProto.FLOAT))
        self._names = [weight.name for weight in weights]
        self._has_bfloat16 = _has_bfloat16(weights)
        self._probe = _probe(_default_options(), weights, inputs)

    def feed_of(self, options: RunOptions) -> dict[str, np.ndarray]:
        return _replaced(self._probe, self._names, self._has_bfloat16, options)
