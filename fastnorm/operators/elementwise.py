"""NumPy's ufuncs, selection, casts and activations."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, float_type, is_float
from fastnorm.arrays.region import broadcast_shapes
from fastnorm.jobs import large_arrays
from fastnorm.jobs import pointwise as _pointwise
from fastnorm.jobs.copies import copy, deliver
from fastnorm.jobs.formulas import evaluate
from fastnorm.jobs.queue import NOW
from fastnorm.operators.base import EVERY_INPUT, Gradients, Hlo, Layout, Operator, float_like, placeholder


def _tied(grad: np.ndarray, wins: np.ndarray, ties: np.ndarray) -> np.ndarray:
    return np.where(wins, grad, np.where(ties, grad / 2, 0))


def _base_gradient(g: np.ndarray, _: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(b == 0, 0, g * b * a ** (b - 1))


def _flat(g: np.ndarray, *_: np.ndarray) -> np.ndarray:
    return np.zeros_like(g)


def _same(g: np.ndarray, *_: np.ndarray) -> np.ndarray:
    return g


def _divisor_gradient(g: np.ndarray, _: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return -g * (a // b)


# These take no pass, or an operation that the machine lacks.
_IN_NUMPY = _flat, _same, _divisor_gradient
# By name: what the gradients read, then one for each input, from the gradient g, the result y and the inputs.
_GRADIENTS: dict[str, tuple[Any, ...]] = {
    "add": ("", _same, _same),
    "subtract": ("", _same, lambda g, y, a, b: -g),
    "multiply": ("inputs", lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": ("inputs", lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (a / b) / b),
    "remainder": ("inputs", _same, _divisor_gradient),
    "floor_divide": ("", _flat, _flat),
    "power": ("inputs result", _base_gradient, lambda g, y, a, b: np.where(a == 0, 0, g * y * np.log(a))),
    "maximum": (
        "inputs",
        lambda g, y, a, b: _tied(g, a > b, a == b),
        lambda g, y, a, b: _tied(g, b > a, a == b),
    ),
    "minimum": (
        "inputs",
        lambda g, y, a, b: _tied(g, a < b, a == b),
        lambda g, y, a, b: _tied(g, b < a, a == b),
    ),
    "positive": ("", _same),
    "negative": ("", lambda g, y, x: -g),
    "absolute": ("inputs", lambda g, y, x: g * np.sign(x)),
    "square": ("inputs", lambda g, y, x: 2 * g * x),
    "reciprocal": ("result", lambda g, y, x: -g * y * y),
    "sqrt": ("result", lambda g, y, x: g / (2 * y)),
    "exp": ("result", lambda g, y, x: g * y),
    "expm1": ("result", lambda g, y, x: g * (y + 1)),
    "log": ("inputs", lambda g, y, x: g / x),
    "log1p": ("inputs", lambda g, y, x: g / (1 + x)),
    "sin": ("inputs", lambda g, y, x: g * np.cos(x)),
    "cos": ("inputs", lambda g, y, x: -g * np.sin(x)),
    "tanh": ("result", lambda g, y, x: g * (1 - y * y)),
    "erf": ("inputs", lambda g, y, x: g * np.exp(-x * x) * (2 / math.sqrt(math.pi))),
    "expit": ("result", lambda g, y, x: g * y * (1 - y)),
    **dict.fromkeys(("sign", "floor", "ceil", "rint"), ("", _flat)),
}

_SAME_NAME = "add subtract multiply divide maximum minimum sqrt log tanh"
_INSTRUCTIONS = {name: name for name in _SAME_NAME.split()} | {
    "negative": "negate",
    "exp": "exponential",
    "expm1": "exponential_minus_one",
    "log1p": "log_plus_one",
    "sin": "sine",
    "cos": "cosine",
    "expit": "logistic",
    "rint": "round_nearest_even",
    "invert": "not",
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
}
_COMPARISONS = {
    "equal": "EQ",
    "not_equal": "NE",
    "less": "LT",
    "less_equal": "LE",
    "greater": "GT",
    "greater_equal": "GE",
}


def _instruction(name: str, x: Hlo, *others: Hlo) -> Hlo:
    return x.emit(name, x, x, *others)


def _filled(x: Hlo, number: float) -> Hlo:
    return np.broadcast_to(x.constant(number), x.shape)


def _compare(ufunc: np.ufunc, a: Hlo, b: Hlo) -> Hlo:
    if a.dtype != b.dtype:
        # int64 beside uint64, which no dtype holds both of.
        left, right = a.astype(np.uint64), b.astype(np.uint64)
        negative, answer = (a < 0, ufunc(-1, 0)) if a.dtype.kind == "i" else (b < 0, ufunc(0, -1))
        return np.where(negative, answer, ufunc(left, right))
    direction = f"#stablehlo<comparison_direction {_COMPARISONS[ufunc.__name__]}>"
    return a.emit("compare", placeholder(a.shape, bool), a, b, comparison_direction=direction)


def _safe_divisor(b: Hlo) -> Hlo:
    """StableHLO does not define an integer's division by 0, nor the lowest one's by -1."""
    return np.where((b == 0) | (b == -1) if b.dtype.kind == "i" else b == 0, 1, b)


def _fmod(a: Hlo, b: Hlo) -> Hlo:
    return _instruction("remainder", a, b if is_float(b.dtype) else _safe_divisor(b))


def _reciprocal(x: Hlo) -> Hlo:
    if is_float(x.dtype):
        return _instruction("divide", _filled(x, 1), x)
    # NumPy casts infinity to the integer type, with a result that depends on the CPU.
    with np.errstate(all="ignore"):
        of_zero = np.reciprocal(np.zeros(1, x.dtype)).item()
    return np.where(x == 0, x.constant(of_zero), np.where(abs(x) == 1, x, 0))


def _rounded_up(rest: Hlo, b: Hlo) -> Hlo:
    """Where the division that left `rest`, which rounds towards zero, is one above the floor."""
    return (rest != 0) & ((rest < 0) != (b < 0))


def _zero_signed_as(x: Hlo) -> Hlo:
    return np.where((x < 0) | (1 / x < 0), -0.0, x.constant(0))


def _remainder(a: Hlo, b: Hlo) -> Hlo:
    rest = _fmod(a, b)
    moved = np.where(_rounded_up(rest, b), rest + b, rest)
    return np.where(rest == 0, _zero_signed_as(b), moved) if is_float(a.dtype) else moved


def _floor_divide(a: Hlo, b: Hlo) -> Hlo:
    rest = _fmod(a, b)
    excess = _rounded_up(rest, b).astype(a.dtype)
    if not is_float(a.dtype):
        divisor = _safe_divisor(b)
        return np.where(divisor == b, _instruction("divide", a, divisor) - excess, a * b)
    # Whole but for rounding. NumPy takes a half downwards.
    near = (a - rest) / b - excess
    floor = np.floor(near)
    whole = np.where(near - floor > 0.5, floor + 1, floor)
    return np.where(b == 0, a / b, np.where(near == 0, _zero_signed_as(a / b), whole))


def _integer_power(base: Hlo, exponent: Hlo, known: np.ndarray | None) -> Hlo:
    """By squaring, since XLA's instruction reads only an exponent's lowest bits."""
    if known is not None and (known < 0).any():
        raise ValueError("stablehlo: integers to negative integer powers are not allowed")
    largest = np.iinfo(exponent.dtype).max if known is None else int(known.max(initial=0))
    result = _filled(base, 1)
    for bit in range(largest.bit_length()):
        base = base * base if bit else base
        result = np.where(exponent & (1 << bit), result * base, result)
    return result


def _sign(x: Hlo) -> Hlo:
    # Unlike the instruction, NumPy drops the sign of a zero.
    return (x != 0).astype(x.dtype) if x.dtype.kind == "u" else np.where(x == 0, 0, _instruction("sign", x))


def _erf(x: Hlo) -> Hlo:
    """StableHLO has none. This series (Abramowitz and Stegun 7.1.6) has no cancellation, and erf(6) is 1."""
    terms, limit = (110, 6) if x.dtype == np.float64 else (48, 4)
    near = np.clip(x, -limit, limit)
    step, total = 2 * near * near, 1
    for n in range(terms, 0, -1):
        total = 1 + total * step / (2 * n + 1)
    return np.where(
        abs(x) >= limit, np.sign(x), near * np.exp(-near * near) * total * (2 / math.sqrt(math.pi))
    )


_COMPOSITES: dict[str, Callable[..., Hlo]] = {
    "positive": lambda x: x,
    "absolute": lambda x: x if x.dtype.kind in "bu" else _instruction("abs", x),
    "sign": _sign,
    "floor": lambda x: _instruction("floor", x) if is_float(x.dtype) else x,
    "ceil": lambda x: _instruction("ceil", x) if is_float(x.dtype) else x,
    "square": lambda x: x * x,
    "power": partial(_instruction, "power"),
    "reciprocal": _reciprocal,
    "isnan": lambda x: x != x,
    "isfinite": lambda x: x.emit("is_finite", placeholder(x.shape, bool), x) if is_float(x.dtype) else x == x,
    "fmod": _fmod,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "erf": _erf,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "logical_xor": lambda a, b: (a != 0) ^ (b != 0),
}


def widened(x: Hlo) -> Hlo:
    """In the type that the kernels compute in."""
    return x.astype(COMPUTE_TYPES[float_type(x.dtype)])


def loop_types(ufunc: np.ufunc, kinds: tuple[Any, ...]) -> tuple[np.dtype, ...]:
    """The dtypes that NumPy computes in, the result's last. `kinds` are dtypes, or Python's number types."""
    return ufunc.resolve_dtypes((*kinds, None))


def _lower_ufunc(ufunc: np.ufunc, result: np.ndarray, *inputs: Hlo) -> Hlo:
    name, dtypes = ufunc.__name__, loop_types(ufunc, tuple(x.dtype for x in inputs))
    operands: list[Hlo] = [np.broadcast_to(x.astype(dtype), result.shape) for x, dtype in zip(inputs, dtypes)]
    # NumPy computes half types in float32, and rounds once.
    operands = [widened(x) if is_float(x.dtype) else x for x in operands]
    if name in _COMPARISONS:
        return _compare(ufunc, *operands)
    if name == "power" and not is_float(result.dtype):
        return _integer_power(operands[0], operands[1], inputs[1].known)
    lower = _COMPOSITES.get(name) or partial(_instruction, _INSTRUCTIONS[name])
    return lower(*operands).astype(result.dtype)


def _by_rule(rule: Callable[..., np.ndarray], grad: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """One threaded pass, for a large gradient."""
    if grad.size < large_arrays.MANY or rule in _IN_NUMPY or any(one.dtype != grad.dtype for one in others):
        return rule(grad, *others)
    return evaluate(rule, COMPUTE_TYPES[grad.dtype], grad, *others)


_ON_OBJECTS = "add subtract multiply floor_divide remainder negative absolute maximum minimum"
_ON_LENGTHS = {name: getattr(np, name) for name in (*_ON_OBJECTS.split(), *_COMPARISONS)} | {
    "fmod": np.frompyfunc(lambda a, b: a % abs(b) if a >= 0 else -(-a % abs(b)), 2, 1)
}


@cache
def of_ufunc(ufunc: np.ufunc) -> Operator:
    """Any elementwise ufunc runs; those in the tables above also differentiate and lower."""
    name = ufunc.__name__
    keeps, *rules = _GRADIENTS.get(name, ("",))

    def infer(*inputs: np.ndarray) -> np.ndarray:
        dtype = loop_types(ufunc, tuple(x.dtype for x in inputs))[-1]
        return placeholder(broadcast_shapes(*(x.shape for x in inputs)), dtype)

    def gradient(*arrays: np.ndarray) -> Gradients:
        return [partial(_by_rule, rule, *arrays) for rule in rules]

    is_exact = ufunc in large_arrays.ARITHMETIC | large_arrays.COMPARISONS
    lowers = name in _INSTRUCTIONS or name in _COMPARISONS or name in _COMPOSITES
    return Operator(
        name,
        partial(large_arrays.of_elements, ufunc) if is_exact else ufunc,
        infer,
        gradient if rules else None,
        partial(_lower_ufunc, ufunc) if lowers else None,
        keeps_inputs="inputs" in keeps,
        keeps_result="result" in keeps,
        on_lengths=_ON_LENGTHS.get(name),
        term=name,
        commutes=name in ("add", "multiply", "maximum", "minimum"),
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
    return _instruction("logistic", x)


def _gated(x: Hlo, gate: Hlo) -> Hlo:
    """A shut gate gives 0, also for an infinite x."""
    return np.where(gate == 0, 0, x) * gate


_ACTIVATIONS: dict[str | None, Callable[[Hlo, float], Hlo]] = {
    None: lambda x, _: x,
    "relu": lambda x, _: np.maximum(x, 0),
    "leaky_relu": lambda x, slope: np.where(x < 0, x * float(slope), x),
    "sigmoid": lambda x, _: _sigmoid(x),
    "silu": lambda x, _: _gated(x, _sigmoid(x)),
    "gelu": lambda x, _: _gated(x, (1 + _erf(x * math.sqrt(0.5))) / 2),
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
