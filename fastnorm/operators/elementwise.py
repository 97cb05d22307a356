"""NumPy's ufuncs, selection, casts and activations."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from fastnorm import _imports
from fastnorm.arrays.arguments import COMPUTE_TYPES, Shape, float_type, is_float
from fastnorm.arrays.region import broadcast_shapes, placeholder
from fastnorm.executor.queue import NOW
from fastnorm.launch.elementwise import large_arrays
from fastnorm.launch.elementwise.activations import activate, activation_gradient, fused
from fastnorm.launch.elementwise.copies import copy, deliver
from fastnorm.launch.elementwise.formulas import Formula, evaluate
from fastnorm.operators.base import EVERY_INPUT, Gradients, Hlo, Layout, Operator, Traced, builder, float_like
from fastnorm.operators.options import ActivationOptions, CastOptions
from fastnorm.operators.ufuncs import (
    UFUNCS,
    Ufunc,
    erf,
    identity_gradient,
    instruction,
    integer_power,
    split_at_ties,
    zero_gradient,
)


def widened(x: Hlo) -> Hlo:
    """Casts `x` to the type that the kernels compute in."""
    return x.astype(COMPUTE_TYPES[float_type(x.dtype)])


def loop_types(ufunc: np.ufunc, kinds: tuple[np.dtype | type, ...]) -> tuple[np.dtype, ...]:
    """Returns the dtypes of NumPy's loop, the result's last. `kinds` are dtypes or Python's number types."""
    return ufunc.resolve_dtypes((*kinds, None))


def _lower_ufunc(
    ufunc: np.ufunc, form: str | Callable[..., Hlo], _: None, result: np.ndarray, *inputs: Hlo
) -> Hlo:
    dtypes = loop_types(ufunc, tuple(x.dtype for x in inputs))
    operands: list[Hlo] = [np.broadcast_to(x.astype(dtype), result.shape) for x, dtype in zip(inputs, dtypes)]
    # NumPy computes half types in float32, and rounds once.
    operands = [widened(x) if is_float(x.dtype) else x for x in operands]
    if ufunc is np.power and not is_float(result.dtype):
        base, exponent = operands
        return integer_power(base, exponent, builder(inputs[-1]).known)
    lower = partial(instruction, form) if isinstance(form, str) else form
    return lower(*operands).astype(result.dtype)


def gradient_type(x: np.ndarray, shape: Shape, dtype: np.dtype) -> np.dtype:
    """Returns the dtype in which to store the gradient of `x`, which the tape sums if `x` was broadcast."""
    return x.dtype if x.shape == shape and x.dtype == dtype else COMPUTE_TYPES[dtype]


@cache
def _power_rule(exponent: float) -> Formula:
    return lambda g, y, base, _: g * exponent * base ** (exponent - 1)


def _by_rule(rule: Formula, x: np.ndarray, grad: np.ndarray, *operands: np.ndarray) -> np.ndarray:
    """Returns the gradient of `x`. A large one takes a single threaded pass."""
    if (
        not large_arrays.is_large(grad, 2)
        or rule in (zero_gradient, identity_gradient)
        or any(operand.dtype not in COMPUTE_TYPES for operand in operands)
    ):
        return rule(grad, *operands)
    if rule is UFUNCS["power"].gradients[0] and (exponent := large_arrays.simple_exponent(operands[-1])):
        rule = _power_rule(exponent)
    return evaluate(rule, gradient_type(x, grad.shape, grad.dtype), grad, *operands)


def _special(name: str) -> Operator[None]:
    """Wraps a function of SciPy, which is imported late, since most models need it only in an activation."""

    def run(_: None, x: np.ndarray) -> np.ndarray:
        return getattr(_imports.load("scipy.special"), name)(x).astype(x.dtype)

    return Operator[None](name, run, lambda _, x: float_like(x), term=name, layout=Layout.LARGEST)


ERF, EXPIT = _special("erf"), _special("expit")
_SPECIAL = {operator.term: operator for operator in (ERF, EXPIT)}


@cache
def of_ufunc(ufunc: np.ufunc) -> Operator[None]:
    """Any elementwise ufunc runs; those in `UFUNCS` also differentiate and lower."""
    name = ufunc.__name__
    form, rules, keeps, commutes, on_lengths = UFUNCS.get(name, Ufunc())

    def infer(_: None, *inputs: np.ndarray) -> np.ndarray:
        dtype = loop_types(ufunc, tuple(x.dtype for x in inputs))[-1]
        return placeholder(broadcast_shapes(*(x.shape for x in inputs)), dtype)

    def gradient(_: None, grad: np.ndarray, result: np.ndarray, *inputs: np.ndarray) -> Gradients:
        return [partial(_by_rule, rule, x, grad, result, *inputs) for rule, x in zip(rules, inputs)]

    def run(_: None, *inputs: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        return large_arrays.of_elements(ufunc, *inputs, out=out)

    def in_numpy(_: None, *inputs: np.ndarray) -> np.ndarray:
        return ufunc(*inputs)

    is_exact = ufunc in large_arrays.ARITHMETIC | large_arrays.COMPARISONS
    of_lengths = ufunc if on_lengths is True else on_lengths
    return Operator[None](
        name,
        run,
        infer,
        gradient if rules else None,
        partial(_lower_ufunc, ufunc, form) if form else None,
        keeps_inputs="inputs" in keeps,
        keeps_result="result" in keeps,
        on_lengths=(lambda _, *inputs: of_lengths(*inputs)) if of_lengths else None,
        in_numpy=None if is_exact else in_numpy,
        inputs=("x",) if ufunc.nin == 1 else ("a", "b"),
        variant_of=_SPECIAL.get(name),
        term=name,
        commutes=commutes,
        overwrites=EVERY_INPUT,
        casts=True,
        layout=Layout.LARGEST,
    )


def _lower_where(_: None, result: np.ndarray, condition: Hlo, *choices: Hlo) -> Hlo:
    operands = [condition.astype(bool), *(choice.astype(result.dtype) for choice in choices)]
    return builder(condition).emit("select", result, *(np.broadcast_to(x, result.shape) for x in operands))


WHERE = Operator[None](
    "where",
    lambda _, condition, a, b: large_arrays.where(condition, a, b),
    lambda _, condition, a, b: placeholder(
        broadcast_shapes(condition.shape, a.shape, b.shape), np.result_type(a.dtype, b.dtype)
    ),
    lambda _, g, result, condition, a, b: (
        None,
        lambda: large_arrays.where(condition, g, np.zeros((), g.dtype)),
        lambda: large_arrays.where(condition, np.zeros((), g.dtype), g),
    ),
    _lower_where,
    inputs=("condition", "a", "b"),
    on_lengths=lambda _, condition, a, b: np.where(condition.astype(bool), a, b),
    keeps_inputs=True,
    term="where",
    layout=Layout.LARGEST,
)


def _clip(_: None, x: Traced, low: Traced, high: Traced) -> Traced:
    return np.minimum(np.maximum(x, low), high)


def _clip_rule(grad: np.ndarray, x: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    raised = np.maximum(x, low)
    return split_at_ties(split_at_ties(grad, raised < high, raised == high), x > low, x == low)


# This takes a maximum and a minimum in one pass. The bounds are constant scalars of the input's float dtype.
CLIP = Operator[None](
    "clip",
    lambda _, x, low, high: large_arrays.clip(x, low, high),
    lambda _, x, low, high: placeholder(x.shape, x.dtype),
    lambda _, grad, result, x, low, high: (_by_rule(_clip_rule, x, grad, x, low, high),),
    lambda _, result, x, low, high: _clip(None, x, low, high),
    in_numpy=_clip,
    expand=_clip,
    inputs=("x", "low", "high"),
    keeps_inputs=True,
)

CAST = Operator[CastOptions](
    "astype",
    lambda options, x, out=None: large_arrays.cast(x, options.dtype) if out is None else deliver(NOW, x, out),
    lambda options, x: placeholder(x.shape, options.dtype),
    lambda _, grad, result, x: (grad,),
    lambda options, result, x: x if x.dtype == options.dtype else builder(x).emit("convert", result, x),
    job=lambda _, queue, x, out: copy(queue, out, x),
    on_lengths=lambda _, x: x,
    term="astype",
    layout=Layout.LARGEST,
)
# A graph that computes the half types in float32 still rounds here.
ROUNDING_CAST = replace(CAST, variant_of=CAST)


def _sigmoid(x: Hlo) -> Hlo:
    return instruction("logistic", x)


def _gated(x: Hlo, gate: Hlo) -> Hlo:
    """A gate of 0 gives 0, even for an infinite x."""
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


def _activation(name: str) -> Operator[ActivationOptions]:
    def run(options: ActivationOptions, x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        return activate(x, None, fused(name, options.negative_slope), out)

    def gradient(
        options: ActivationOptions, grad: np.ndarray, result: np.ndarray, x: np.ndarray
    ) -> Gradients:
        before = result if name == "relu" else x
        return (activation_gradient(grad, before, fused(name, options.negative_slope)),)

    return Operator[ActivationOptions](
        name,
        run,
        lambda _, x: float_like(x),
        gradient,
        lambda options, result, x: lower_activation(result, x, name, options.negative_slope),
        keeps_inputs=name != "relu",
        keeps_result=name == "relu",
        term=name,
        overwrites=EVERY_INPUT,
        layout=Layout.LARGEST,
    )


ACTIVATIONS = {name: _activation(name) for name in _ACTIVATIONS if name}
RELU, LEAKY_RELU, SIGMOID = ACTIVATIONS["relu"], ACTIVATIONS["leaky_relu"], ACTIVATIONS["sigmoid"]
SILU, GELU, GELU_TANH = ACTIVATIONS["silu"], ACTIVATIONS["gelu"], ACTIVATIONS["gelu_tanh"]
USUAL_SLOPE = ActivationOptions()


def before_activation(
    grad: np.ndarray,
    result: np.ndarray,
    unactivated: Callable[[], np.ndarray],
    activation: str | None,
    slope: float,
) -> np.ndarray:
    """Returns the gradient of a fused activation's input, which is recomputed unless signs tell enough."""
    if activation is None:
        return grad
    keeps_sign = activation == "relu" or (activation == "leaky_relu" and slope > 0)
    before = result if keeps_sign else unactivated()
    return activation_gradient(grad, before, fused(activation, slope))
