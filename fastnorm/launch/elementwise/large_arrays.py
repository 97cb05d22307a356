"""NumPy's functions for Tensors: on the threaded kernels, from the size at which those are quicker.

Results have NumPy's dtype and memory order. ARITHMETIC, COMPARISONS, `where` and `cast` also have its bits.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT32, FLOAT64, Shape, is_half
from fastnorm.arrays.memory import Order, memory_order, order_of, overlaps_askew
from fastnorm.arrays.region import NeedsCopy, as_region
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW
from fastnorm.executor.signatures.activations import HalfArithmeticCall
from fastnorm.executor.signatures.elementwise import GatherCall
from fastnorm.launch.elementwise import reductions
from fastnorm.launch.elementwise.copies import copied, copy, is_plain
from fastnorm.launch.elementwise.formulas import Formula, evaluate
from fastnorm.launch.elementwise.terms import BOOL, INT64, compute_type
from fastnorm.runtime import isa

FLOAT16 = np.dtype(np.float16)
# Below this many elements, NumPy's one thread finishes a simple pass over float32 first.
MANY = 1 << 16
# IEEE 754 leaves these no choice of result.
ARITHMETIC = {np.add, np.subtract, np.multiply, np.divide, np.sqrt, np.square, np.reciprocal}
ARITHMETIC |= {np.negative, np.absolute, np.floor, np.ceil, np.trunc, np.rint}
COMPARISONS = {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal}

# A slowdown is how many times sooner than in that simple pass the kernel wins. These were measured.
_GREATEST_SLOWDOWN = 128
_OF_HALVES = {"float16": 32, "bfloat16": 8}
OF_FUNCTIONS = dict.fromkeys("exp expm1 log log1p tanh sin cos power".split(), 4)
OF_FUNCTIONS |= {"erf": 64, "expit": 32, "sign": 4, "maximum": 2, "minimum": 2}
_OF_REDUCTIONS = {"sum": 4, "mean": 8, "var": 32, "prod": 4, "max": 4, "min": 4, "cumsum": 16}
# The machine raises to these by multiplying, or by a root.
_SIMPLE_EXPONENTS = {-2, -1, 0.5, 1, 2, 3, 4}
# The numbers of HalfArithmeticCall, for the inputs in order and reversed.
_HALF_OPERATIONS: dict[np.ufunc, tuple[int, int]] = {
    np.add: (0, 0),
    np.multiply: (1, 1),
    np.subtract: (2, 4),
    np.divide: (3, 5),
    np.maximum: (6, 6),
    np.minimum: (7, 7),
}
_SHORTEST_PERIOD = 32
# For a half type, looking these up is quicker than computing them, once an array repays making the table.
_TABULATED, _FEWEST_LOOKED_UP = {"sin", "cos", "erf"}, 1 << 18


@cache
def _slowdown(dtype: np.dtype) -> int:
    return _OF_HALVES.get(dtype.name, 1)


def is_large(x: np.ndarray, slowdown: int = 1) -> bool:
    return x.size * min(slowdown * _slowdown(x.dtype), _GREATEST_SLOWDOWN) >= MANY


@lru_cache(256)
def _layout(operands: tuple[tuple[Shape, Shape], ...]) -> tuple[Shape, Order] | None:
    """Returns the shape and order of NumPy's result, or None if these shapes and strides do not broadcast."""
    try:
        shape = np.broadcast_shapes(*(shape for shape, _ in operands))
    except ValueError:
        return None
    # The iterator reads none of their elements.
    models = [
        as_strided(np.empty(1, bool), [min(n, 2) for n in lengths], steps) for lengths, steps in operands
    ]
    result = np.nditer([*models, None], ["zerosize_ok"]).operands[-1]
    return shape, memory_order(result.shape, result.strides)


def _is_spoilt(x: np.ndarray, out: np.ndarray) -> bool:
    return overlaps_askew(out, x) if x.shape == out.shape else np.may_share_memory(x, out)


def _destination(
    inputs: Sequence[np.ndarray], dtype: np.dtype, slowdown: int, out: np.ndarray | None = None
) -> np.ndarray | None:
    """Returns the array that the kernel should write, or None if NumPy should do the work."""
    if not all(map(is_plain, inputs)):
        return None
    layout = _layout(tuple([(x.shape, x.strides) for x in inputs]))
    if layout is None or math.prod(layout[0]) * slowdown < MANY:
        return None
    if out is None:
        return NOW.empty(layout[0], dtype, layout[1])
    fits = (out.shape, out.dtype) == (layout[0], dtype) and is_plain(out) and out.flags.writeable
    return out if fits and not any(_is_spoilt(x, out) for x in inputs) else None


@lru_cache(512)
def _kernel_for(ufunc: np.ufunc, *dtypes: np.dtype) -> tuple[np.dtype, int]:
    """Returns the result's dtype and the slowdown, which is 0 if there is no kernel."""
    name = ufunc.__name__
    is_known = ufunc in ARITHMETIC or ufunc in COMPARISONS or name in OF_FUNCTIONS
    if not (is_known and all(dtype in COMPUTE_TYPES for dtype in dtypes)):
        return BOOL, 0
    result = ufunc.resolve_dtypes((*dtypes, None))[-1]
    if compute_type(name, dtypes, result) is None:
        return BOOL, 0
    # NumPy has no vector loops for the sines of float64.
    slowdown = 32 if name in ("sin", "cos") and result == FLOAT64 else OF_FUNCTIONS.get(name, 1)
    slowdown *= max(map(_slowdown, dtypes))
    # The call cache replays a Tensor's + - * and /, which then win sooner.
    is_replayed = ufunc in ARITHMETIC and ufunc.nin == 2
    return result, min(max(slowdown, 4 if is_replayed else 1), _GREATEST_SLOWDOWN)


@cache
def _power_of(exponent: float) -> Formula:
    return lambda x: x**exponent


def simple_exponent(exponent: np.ndarray) -> float | None:
    """Returns its value, if a formula is quicker with that as a constant."""
    return float(exponent) if not exponent.ndim and float(exponent) in _SIMPLE_EXPONENTS else None


def _half_arithmetic(ufunc: np.ufunc, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> bool:
    """Returns False, and does nothing, unless one input is dense and the other repeats along its memory."""
    is_reversed = a.size < b.size
    x, y = (b, a) if is_reversed else (a, b)
    if not (
        x.dtype == y.dtype == out.dtype
        and x.shape == out.shape
        and (y.size == 1 or (y.size >= _SHORTEST_PERIOD and y.shape == x.shape[-y.ndim :]))
        and x.flags.c_contiguous
        and y.flags.c_contiguous
        and out.flags.c_contiguous
    ):
        return False
    call = HalfArithmeticCall(out=out, x=x, y=y, operation=_HALF_OPERATIONS[ufunc][is_reversed])
    NOW.launch(kernels.norms_and_images[out.dtype].half_arithmetic, call)
    return True


@cache
def _table(ufunc: np.ufunc, source: np.dtype, result: np.dtype, _isa: str) -> np.ndarray:
    """Returns the kernel's result for each pattern of 16 bits."""
    return evaluate(ufunc, result, np.arange(1 << 16, dtype=np.uint16).view(source))


def _look_up(ufunc: np.ufunc, x: np.ndarray, out: np.ndarray) -> np.ndarray:
    table = _table(ufunc, x.dtype, out.dtype, isa.current())
    call = GatherCall(out=out, source=table, indices=[x.view(np.uint16)], wraps=False)
    NOW.launch(kernels.elementwise[FLOAT64].gather, call)
    return out


def of_elements(ufunc: np.ufunc, *inputs: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Applies any elementwise ufunc."""
    first, last = inputs[0], inputs[-1]
    most = first.size if first.shape == last.shape else first.size * last.size
    if most * _GREATEST_SLOWDOWN >= MANY:
        dtype, slowdown = _kernel_for(ufunc, *[x.dtype for x in inputs])
        if most * slowdown >= MANY and (result := _destination(inputs, dtype, slowdown, out)) is not None:
            if (
                dtype.itemsize == 2
                and ufunc in _HALF_OPERATIONS
                and _half_arithmetic(ufunc, first, last, result)
            ):
                return result
            if first.itemsize == 2 and ufunc.__name__ in _TABULATED and first.size >= _FEWEST_LOOKED_UP:
                return _look_up(ufunc, first, result)
            if ufunc is np.power and (exponent := simple_exponent(last)) and first.dtype == dtype:
                return evaluate(_power_of(exponent), result, first)
            return evaluate(ufunc, result, *inputs)
    return ufunc(*inputs) if out is None else ufunc(*inputs, out=out)


def where(condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # NumPy branches on each element.
    inputs, slowdown = (condition, a, b), 8
    if (
        max(condition.size, a.size, b.size) * slowdown >= MANY
        and (condition.dtype, a.dtype) == (BOOL, b.dtype)
        and a.dtype in COMPUTE_TYPES
        and (result := _destination(inputs, a.dtype, slowdown)) is not None
    ):
        return evaluate(np.where, result, *inputs)
    return np.where(*inputs)


def _clipped(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(x, low), high)


def clip(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The bounds are scalars of the same float dtype."""
    if is_large(x, 4) and (result := _destination((x,), x.dtype, MANY)) is not None:
        if is_half(x.dtype) and _half_arithmetic(np.maximum, x, low, result):
            return of_elements(np.minimum, result, high, out=result)
        return evaluate(_clipped, result, x, low, high)
    return _clipped(x, low, high)


def reshape(x: np.ndarray, shape: Shape) -> np.ndarray:
    """Returns ``x.reshape(shape)``, for which a kernel makes the copy if one is needed."""
    if type(x) is np.ndarray and x.size >= MANY and not x.flags.c_contiguous and is_plain(x):
        try:
            as_region(x).reshape(shape)
        except NeedsCopy:
            x = copied(NOW, x, x.dtype)
        except (TypeError, ValueError):
            pass  # NumPy says what is wrong
    return x.reshape(shape)


def zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Large ones come from the pool, since new pages cost more than clearing old ones."""
    if math.prod(shape) < MANY:
        return np.zeros(shape, dtype)
    out = NOW.empty(shape, dtype)
    copy(NOW, out, np.zeros((), dtype))
    return out


def cast(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Returns ``x.astype(dtype)``."""
    if (
        x.size * (8 if FLOAT16 in (x.dtype, dtype) and x.dtype != dtype else 1) >= MANY
        and dtype in COMPUTE_TYPES
        and (x.dtype in COMPUTE_TYPES or x.itemsize == 1)
        and is_plain(x)
        and all(x.strides)
    ):
        return copied(NOW, x, dtype, order_of(x))
    return x.astype(dtype)


def in_numpy(name: str, x: np.ndarray, axes: tuple[int, ...], ddof: float = 0) -> np.ndarray:
    """Returns NumPy's reduction of that name, with ``keepdims``."""
    return x.var(axes, ddof=ddof, keepdims=True) if ddof else getattr(x, name)(axes, keepdims=True)


def reduction(name: str, x: np.ndarray, axes: tuple[int, ...], ddof: float = 0) -> np.ndarray:
    """Reduces with ``keepdims``. Half types are reduced in float32, and rounded once."""
    # NumPy would need two casts, which cost as much as a launch at any size.
    is_quicker = (is_half(x.dtype) and x.ndim > 0) or is_large(x, _OF_REDUCTIONS[name])
    if is_quicker and reductions.can_reduce(name, x):
        if x.dtype.kind in "bi" and name == "sum":
            return reductions.reduced(name, x, axes, INT64)
        if x.dtype in COMPUTE_TYPES:
            found = reductions.reduced(name, x, axes, x.dtype, ddof)
            # Which of the two zeros NumPy picks depends on its order. The call cache can guard this test.
            if name not in ("max", "min") or is_half(x.dtype) or (found != 0).all():
                return found
    if is_half(x.dtype):
        # NumPy's own sums of half types stall, in bfloat16 after 256 terms.
        return in_numpy(name, x.astype(FLOAT32), axes, ddof).astype(x.dtype)
    return in_numpy(name, x, axes, ddof)


def arg_extreme(name: str, x: np.ndarray, axis: int) -> np.ndarray:
    """Returns the "argmax" or "argmin", with ``keepdims``."""
    if is_large(x) and x.dtype in COMPUTE_TYPES and reductions.can_reduce(name, x):
        out = NOW.empty((*x.shape[:axis], 1, *x.shape[axis + 1 :]), INT64)
        reductions.reduce(NOW, name, x, (axis,), out)
        return out
    return getattr(x, name)(axis, keepdims=True)


def cumsum(x: np.ndarray, axis: int) -> np.ndarray:
    """The result has the dtype of `x`."""
    if is_large(x, _OF_REDUCTIONS["cumsum"]) and x.dtype in COMPUTE_TYPES and is_plain(x):
        out = NOW.empty(x.shape, x.dtype, order_of(x))
        reductions.cumsum(NOW, x, axis, out)
        return out
    return x.cumsum(axis, x.dtype)
