"""What is known of each of NumPy's and SciPy's ufuncs: a row of `UFUNCS`. One without a row still runs."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import is_float
from fastnorm.arrays.region import placeholder
from fastnorm.launch.elementwise.formulas import Formula
from fastnorm.operators.base import Hlo, builder


class Ufunc(NamedTuple):
    # This names a StableHLO instruction, or takes inputs that have one shape and the dtypes of NumPy's loop.
    lower: str | Callable[..., Hlo] | None = None
    # Each input has a formula of the result's gradient g, the result y and the inputs.
    gradients: Sequence[Formula] = ()
    keeps: str = ""  # what those read: "inputs", "result" or both
    commutes: bool = False
    on_lengths: bool | np.ufunc = False  # whether it runs on ints and Lengths, or what does in its place


def zero_gradient(g: np.ndarray, *_: np.ndarray) -> np.ndarray:
    return np.zeros_like(g)


def identity_gradient(g: np.ndarray, *_: np.ndarray) -> np.ndarray:
    return g


def split_at_ties(grad: np.ndarray, wins: np.ndarray, ties: np.ndarray) -> np.ndarray:
    """The winner of a maximum or a minimum gets the gradient, and equal operands get half each."""
    return np.where(wins, grad, np.where(ties, grad / 2, 0))


def _base_gradient(g: np.ndarray, _: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(b == 0, 0, g * b * a ** (b - 1))


def instruction(name: str, x: Hlo, *operands: Hlo) -> Hlo:
    return builder(x).emit(name, x, x, *operands)


def _filled(x: Hlo, number: float) -> Hlo:
    return np.broadcast_to(builder(x).constant(number), x.shape)


def _compare(ufunc: np.ufunc, direction: str, a: Hlo, b: Hlo) -> Hlo:
    if a.dtype != b.dtype:
        # No dtype holds both int64 and uint64.
        left, right = a.astype(np.uint64), b.astype(np.uint64)
        negative, answer = (a < 0, ufunc(-1, 0)) if a.dtype.kind == "i" else (b < 0, ufunc(0, -1))
        return np.where(negative, answer, ufunc(left, right))
    direction = f"#stablehlo<comparison_direction {direction}>"
    return builder(a).emit("compare", placeholder(a.shape, bool), a, b, comparison_direction=direction)


def _safe_divisor(b: Hlo) -> Hlo:
    """StableHLO does not define an integer's division by 0, nor the lowest one's by -1."""
    return np.where((b == 0) | (b == -1) if b.dtype.kind == "i" else b == 0, 1, b)


def _fmod(a: Hlo, b: Hlo) -> Hlo:
    return instruction("remainder", a, b if is_float(b.dtype) else _safe_divisor(b))


def _reciprocal(x: Hlo) -> Hlo:
    if is_float(x.dtype):
        return instruction("divide", _filled(x, 1), x)
    # NumPy casts infinity to the integer type, with a result that depends on the CPU.
    with np.errstate(all="ignore"):
        of_zero = np.reciprocal(np.zeros(1, x.dtype)).item()
    return np.where(x == 0, builder(x).constant(of_zero), np.where(abs(x) == 1, x, 0))


def _rounded_up(rest: Hlo, b: Hlo) -> Hlo:
    """Tells where the truncating division that left `rest` is one above the floor."""
    return (rest != 0) & ((rest < 0) != (b < 0))


def _zero_signed_as(x: Hlo) -> Hlo:
    return np.where((x < 0) | (1 / x < 0), -0.0, builder(x).constant(0))


def _remainder(a: Hlo, b: Hlo) -> Hlo:
    rest = _fmod(a, b)
    moved = np.where(_rounded_up(rest, b), rest + b, rest)
    return np.where(rest == 0, _zero_signed_as(b), moved) if is_float(a.dtype) else moved


def _floor_divide(a: Hlo, b: Hlo) -> Hlo:
    rest = _fmod(a, b)
    excess = _rounded_up(rest, b).astype(a.dtype)
    if not is_float(a.dtype):
        divisor = _safe_divisor(b)
        return np.where(divisor == b, instruction("divide", a, divisor) - excess, a * b)
    # The quotient is whole but for rounding errors. NumPy rounds a half downwards.
    near = (a - rest) / b - excess
    floor = np.floor(near)
    whole = np.where(near - floor > 0.5, floor + 1, floor)
    return np.where(b == 0, a / b, np.where(near == 0, _zero_signed_as(a / b), whole))


def integer_power(base: Hlo, exponent: Hlo, known: np.ndarray | None) -> Hlo:
    """Raises to a power by squaring, since XLA's instruction reads only an exponent's lowest bits."""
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
    return (x != 0).astype(x.dtype) if x.dtype.kind == "u" else np.where(x == 0, 0, instruction("sign", x))


def erf(x: Hlo) -> Hlo:
    """StableHLO has no erf. This series (Abramowitz and Stegun 7.1.6) has no cancellation. erf(6) is 1."""
    terms, limit = (110, 6) if x.dtype == np.float64 else (48, 4)
    near = np.clip(x, -limit, limit)
    step = 2 * near * near
    total: Hlo | int = 1
    for n in range(terms, 0, -1):
        total = 1 + total * step / (2 * n + 1)
    return np.where(
        abs(x) >= limit, np.sign(x), near * np.exp(-near * near) * total * (2 / math.sqrt(math.pi))
    )


def _extreme(name: str, wins: np.ufunc) -> Ufunc:
    gradients = (
        lambda g, y, a, b: split_at_ties(g, wins(a, b), a == b),
        lambda g, y, a, b: split_at_ties(g, wins(b, a), a == b),
    )
    return Ufunc(name, gradients, "inputs", commutes=True, on_lengths=True)


def _comparison(ufunc: np.ufunc, direction: str) -> Ufunc:
    return Ufunc(partial(_compare, ufunc, direction), on_lengths=True)


UFUNCS = {
    "add": Ufunc("add", [identity_gradient, identity_gradient], commutes=True, on_lengths=True),
    "subtract": Ufunc("subtract", [identity_gradient, lambda g, y, a, b: -g], on_lengths=True),
    "multiply": Ufunc(
        "multiply",
        [lambda g, y, a, b: g * b, lambda g, y, a, b: g * a],
        "inputs",
        commutes=True,
        on_lengths=True,
    ),
    "divide": Ufunc("divide", [lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (a / b) / b], "inputs"),
    "remainder": Ufunc(
        _remainder, [identity_gradient, lambda g, y, a, b: -g * (a // b)], "inputs", on_lengths=True
    ),
    "fmod": Ufunc(
        _fmod, on_lengths=np.frompyfunc(lambda a, b: a % abs(b) if a >= 0 else -(-a % abs(b)), 2, 1)
    ),
    "floor_divide": Ufunc(_floor_divide, [zero_gradient, zero_gradient], on_lengths=True),
    "power": Ufunc(
        "power", [_base_gradient, lambda g, y, a, b: np.where(a == 0, 0, g * y * np.log(a))], "inputs result"
    ),
    "maximum": _extreme("maximum", np.greater),
    "minimum": _extreme("minimum", np.less),
    "positive": Ufunc(lambda x: x, [identity_gradient]),
    "negative": Ufunc("negate", [lambda g, y, x: -g], on_lengths=True),
    "absolute": Ufunc(
        lambda x: x if x.dtype.kind in "bu" else instruction("abs", x),
        [lambda g, y, x: g * np.sign(x)],
        "inputs",
        on_lengths=True,
    ),
    "square": Ufunc(lambda x: x * x, [lambda g, y, x: 2 * g * x], "inputs"),
    "reciprocal": Ufunc(_reciprocal, [lambda g, y, x: -g * y * y], "result"),
    "sqrt": Ufunc("sqrt", [lambda g, y, x: g / (2 * y)], "result"),
    "exp": Ufunc("exponential", [lambda g, y, x: g * y], "result"),
    "expm1": Ufunc("exponential_minus_one", [lambda g, y, x: g * (y + 1)], "result"),
    "log": Ufunc("log", [lambda g, y, x: g / x], "inputs"),
    "log1p": Ufunc("log_plus_one", [lambda g, y, x: g / (1 + x)], "inputs"),
    "sin": Ufunc("sine", [lambda g, y, x: g * np.cos(x)], "inputs"),
    "cos": Ufunc("cosine", [lambda g, y, x: -g * np.sin(x)], "inputs"),
    "tanh": Ufunc("tanh", [lambda g, y, x: g * (1 - y * y)], "result"),
    "erf": Ufunc(erf, [lambda g, y, x: g * np.exp(-x * x) * (2 / math.sqrt(math.pi))], "inputs"),
    "expit": Ufunc("logistic", [lambda g, y, x: g * y * (1 - y)], "result"),
    "sign": Ufunc(_sign, [zero_gradient]),
    "floor": Ufunc(lambda x: instruction("floor", x) if is_float(x.dtype) else x, [zero_gradient]),
    "ceil": Ufunc(lambda x: instruction("ceil", x) if is_float(x.dtype) else x, [zero_gradient]),
    "rint": Ufunc("round_nearest_even", [zero_gradient]),
    "equal": _comparison(np.equal, "EQ"),
    "not_equal": _comparison(np.not_equal, "NE"),
    "less": _comparison(np.less, "LT"),
    "less_equal": _comparison(np.less_equal, "LE"),
    "greater": _comparison(np.greater, "GT"),
    "greater_equal": _comparison(np.greater_equal, "GE"),
    "isnan": Ufunc(lambda x: x != x),
    "isfinite": Ufunc(
        lambda x: builder(x).emit("is_finite", placeholder(x.shape, bool), x) if is_float(x.dtype) else x == x
    ),
    "invert": Ufunc("not"),
    "bitwise_and": Ufunc("and"),
    "bitwise_or": Ufunc("or"),
    "bitwise_xor": Ufunc("xor"),
    "logical_not": Ufunc(lambda x: x == 0),
    "logical_and": Ufunc(lambda a, b: (a != 0) & (b != 0)),
    "logical_or": Ufunc(lambda a, b: (a != 0) | (b != 0)),
    "logical_xor": Ufunc(lambda a, b: (a != 0) ^ (b != 0)),
}
