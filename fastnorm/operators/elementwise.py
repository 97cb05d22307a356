"""NumPy's ufuncs, selection, casts and activations."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, float_type, is_float
from fastnorm.arrays.region import broadcast_shapes
from fastnorm.executor.queue import NOW
from fastnorm.launch.elementwise import activations as _pointwise
from fastnorm.launch.elementwise import large_arrays
from fastnorm.launch.elementwise.copies import copy, deliver
from fastnorm.launch.elementwise.formulas import evaluate
from fastnorm.operators.base import EVERY_INPUT, Gradients, Hlo, Layout, Operator, float_like, placeholder
from fastnorm.operators.ufuncs import UFUNCS, Ufunc, erf, flat, instruction, integer_power, same


def widened(x: Hlo) -> Hlo:
    """In the type that the kernels compute in."""
    return x.astype(COMPUTE_TYPES[float_type(x.dtype)])


def loop_types(ufunc: np.ufunc, kinds: tuple[Any, ...]) -> tuple[np.dtype, ...]:
    """The dtypes that NumPy computes in, the result's last. `kinds` are dtypes, or Python's number types."""
    return ufunc.resolve_dtypes((*kinds, None))


def _lower_ufunc(ufunc: np.ufunc, form: str | Callable[..., Hlo], result: np.ndarray, *inputs: Hlo) -> Hlo:
    dtypes = loop_types(ufunc, tuple(x.dtype for x in inputs))
    operands: list[Hlo] = [np.broadcast_to(x.astype(dtype), result.shape) for x, dtype in zip(inputs, dtypes)]
    # NumPy computes half types in float32, and rounds once.
    operands = [widened(x) if is_float(x.dtype) else x for x in operands]
    if ufunc is np.power and not is_float(result.dtype):
        return integer_power(operands[0], operands[1], inputs[1].known)
    lower = partial(instruction, form) if isinstance(form, str) else form
    return lower(*operands).astype(result.dtype)


def _by_rule(rule: Callable[..., np.ndarray], grad: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """One threaded pass, for a large gradient."""
    if (
        grad.size < large_arrays.MANY
        or rule in (flat, same)
        or any(one.dtype != grad.dtype for one in others)
    ):
        return rule(grad, *others)
    return evaluate(rule, COMPUTE_TYPES[grad.dtype], grad, *others)


@cache
def of_ufunc(ufunc: np.ufunc) -> Operator:
    """Any elementwise ufunc runs; those in `UFUNCS` also differentiate and lower."""
    name = ufunc.__name__
    form, rules, keeps, commutes, on_lengths = UFUNCS.get(name, Ufunc())

    def infer(*inputs: np.ndarray) -> np.ndarray:
        dtype = loop_types(ufunc, tuple(x.dtype for x in inputs))[-1]
        return placeholder(broadcast_shapes(*(x.shape for x in inputs)), dtype)

    def gradient(*arrays: np.ndarray) -> Gradients:
        return [partial(_by_rule, rule, *arrays) for rule in rules]

    is_exact = ufunc in large_arrays.ARITHMETIC | large_arrays.COMPARISONS
    return Operator(
        name,
        partial(large_arrays.of_elements, ufunc) if is_exact else ufunc,
        infer,
        gradient if rules else None,
        partial(_lower_ufunc, ufunc, form) if form else None,
        keeps_inputs="inputs" in keeps,
        keeps_result="result" in keeps,
        on_lengths=ufunc if on_lengths is True else on_lengths or None,
        term=name,
        commutes=commutes,
        overwrites=EVERY_INPUT,
        casts=True,
        layout=Layout.LARGEST,
    )


def _lower_where(result: np.ndarray, condition: Hlo, *choices: Hlo) -> Hlo:
    operands = [condition.astype(bool), *(choice.astype(result.dtype) for choice in choices)]
    return condition.emit("select", result, *(np.broadcast_to(x, result.shape) for x in operands))


WHERE = Operator(
    "where",
    large_arrays.where,
    lambda condition, a, b: placeholder(
        broadcast_shapes(condition.shape, a.shape, b.shape), np.result_type(a.dtype, b.dtype)
    ),
    lambda g, _, condition, a, b: (
        None,
        lambda: large_arrays.where(condition, g, np.zeros((), g.dtype)),
        lambda: large_arrays.where(condition, np.zeros((), g.dtype), g),
    ),
    _lower_where,
    on_lengths=lambda condition, a, b: np.where(condition.astype(bool), a, b),
    keeps_inputs=True,
    term="where",
    layout=Layout.LARGEST,
)

CAST = Operator(
    "astype",
    lambda x, dtype, out=None: x.astype(dtype) if out is None else deliver(NOW, x, out),
    lambda x, dtype: placeholder(x.shape, dtype),
    lambda grad, _, x, dtype: (grad,),
    lambda result, x, dtype: x if x.dtype == dtype else x.emit("convert", result, x),
    job=lambda queue, x, dtype, out: copy(queue, out, x),
    on_lengths=lambda x, dtype: x,
    term="astype",
    layout=Layout.LARGEST,
)
# A graph that computes the half types in float32 still rounds here.
ROUNDING_CAST = replace(CAST)


def _sigmoid(x: Hlo) -> Hlo:
    return instruction("logistic", x)


def _gated(x: Hlo, gate: Hlo) -> Hlo:
    """A shut gate gives 0, also for an infinite x."""
    return np.where(gate == 0, 0, x) * gate


_ACTIVATIONS: dict[str | None, Callable[[Hlo, float], Hlo]] = {
    None: lambda x, _: x,
    "relu": lambda x, _: np.maximum(x, 0),
    "leaky_relu": lambda x, slope: np.where(x < 0, x * float(slope), x),
    "sigmoid": lambda x, _: _sigmoid(x),
    "silu": lambda x, _: _gated(x, _sigmoid(x)),
    "gelu": lambda x, _: _gated(x, (1 + erf(x * math.sqrt(0.5))) / 2),
    "gelu_tanh": lambda x, _: _gated(x, _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))),
}


def lower_activation(result: np.ndarray, x: Hlo, activation: str | None, negative_slope: float) -> Hlo:
    return _ACTIVATIONS[activation](widened(x), negative_slope).astype(result.dtype)


def _activation(name: str) -> Operator:
    def run(x: np.ndarray, negative_slope: float = 0.01, out: np.ndarray | None = None) -> np.ndarray:
        return _pointwise.activate(x, None, _pointwise.fused(name, negative_slope), out)

    def gradient(
        grad: np.ndarray, result: np.ndarray, x: np.ndarray, negative_slope: float = 0.01
    ) -> Gradients:
        before = result if name == "relu" else x
        return (_pointwise.activation_gradient(grad, before, _pointwise.fused(name, negative_slope)),)

    return Operator(
        name,
        run,
        lambda x, negative_slope=0.01: float_like(x),
        gradient,
        lambda result, x, negative_slope=0.01: lower_activation(result, x, name, negative_slope),
        keeps_inputs=name != "relu",
        keeps_result=name == "relu",
        term=name,
        overwrites=EVERY_INPUT,
        layout=Layout.LARGEST,
    )


ACTIVATIONS = {name: _activation(name) for name in _ACTIVATIONS if name}


def before_activation(
    grad: np.ndarray,
    result: np.ndarray,
    unactivated: Callable[[], np.ndarray],
    activation: str | None,
    slope: float,
) -> np.ndarray:
    """The gradient of what a fused activation was given, which is computed again unless signs tell enough."""
    if activation is None:
        return grad
    keeps_sign = activation == "relu" or (activation == "leaky_relu" and slope > 0)
    before = result if keeps_sign else unactivated()
    return _pointwise.activation_gradient(grad, before, _pointwise.fused(activation, slope))
