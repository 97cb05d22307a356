"""These operators draw new values at every run."""

from collections.abc import Hashable, Sequence
from weakref import WeakKeyDictionary

import numpy as np
from onnx import TensorProto

from fastnorm.arrays.arguments import FLOAT32, FLOAT64, is_float
from fastnorm.graph.translating import require, softmax
from fastnorm.onnx.element_types import element_type, is_known_type
from fastnorm.onnx.translations.table import Context, listed, translates, widened
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Traced
from fastnorm.operators.elementwise import ROUNDING_CAST
from fastnorm.operators.options import AxisOptions, CastOptions, DrawOptions
from fastnorm.operators.random import DRAW
from fastnorm.operators.reductions import CUMSUM

# The keys are a model's shelf, and then a node and its seed, so all plans of a model share their streams.
_streams: WeakKeyDictionary[Hashable, dict[tuple[str | None, float], "np.random.Generator"]] = (
    WeakKeyDictionary()
)


def _draw(
    context: Context, distribution: str, shape: Sequence[int], dtype: np.dtype, seed: float | None
) -> Traced:
    """Draw in float32, unless `dtype` is float64."""
    graph, stream = context.trace.graph, None
    if seed is not None:
        fresh = np.random.default_rng(np.float64(seed).view(np.uint64))
        stream = _streams.setdefault(graph.shelf, {}).setdefault((graph.origin, seed), fresh)

    def fill(arrays: list[np.ndarray], _: object) -> None:
        # An unseeded generator that was kept would repeat itself in forked processes.
        getattr(np.random.default_rng(stream), distribution)(dtype=arrays[0].dtype, out=arrays[0])

    return apply(
        DRAW,
        context.zeros(shape, dtype if dtype == FLOAT64 else FLOAT32),
        options=DrawOptions(fill),
    )


def _random(
    distribution: str,
    context: Context,
    shape: Sequence[int],
    dtype: np.dtype,
    seed: float | None,
    scale: float,
    shift: float,
) -> Traced:
    require(is_float(dtype), f"it draws floats, not {dtype}")
    drawn = _draw(context, distribution, shape, dtype, seed) * scale + shift
    return drawn if drawn.dtype == dtype else apply(ROUNDING_CAST, drawn, options=CastOptions(dtype))


def _type_for(x: Traced, code: int | None) -> np.dtype:
    return x.dtype if code is None else np.dtype(element_type(code))


@translates("RandomNormal", keeps_type=False, dtype=is_known_type)
def _normal(
    context: Context,
    *,
    shape: Sequence[int],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Traced:
    return _random("standard_normal", context, shape, np.dtype(element_type(dtype)), seed, scale, mean)


@translates("RandomNormalLike", keeps_type=False, dtype=is_known_type)
def _normal_like(
    context: Context,
    x: Traced,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Traced:
    return _random("standard_normal", context, x.shape, _type_for(x, dtype), seed, scale, mean)


@translates("RandomUniform", keeps_type=False, dtype=is_known_type)
def _uniform(
    context: Context,
    *,
    shape: Sequence[int],
    dtype: int = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Traced:
    return _random("random", context, shape, np.dtype(element_type(dtype)), seed, high - low, low)


@translates("RandomUniformLike", keeps_type=False, dtype=is_known_type)
def _uniform_like(
    context: Context,
    x: Traced,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Traced:
    return _random("random", context, x.shape, _type_for(x, dtype), seed, high - low, low)


@translates("Bernoulli", keeps_type=False, dtype=is_known_type)
def _bernoulli(context: Context, x: Traced, *, dtype: int | None = None, seed: float | None = None) -> Traced:
    return (_draw(context, "random", x.shape, x.dtype, seed) < widened(x)).astype(_type_for(x, dtype))


@translates("Multinomial", keeps_type=False, dtype=(TensorProto.INT32, TensorProto.INT64))
def _multinomial(
    context: Context,
    x: Traced,
    *,
    dtype: int = TensorProto.INT32,
    sample_size: int = 1,
    seed: float | None = None,
) -> Traced:
    require(x.ndim == 2 and x.shape[1], f"x must be a matrix with a column for each class, not {x.shape}")
    ends = apply(CUMSUM, softmax(x.astype(FLOAT64)), options=AxisOptions(1))[:, None]
    drawn = _draw(context, "random", (x.shape[0], sample_size, 1), FLOAT64, seed)
    return (ends <= drawn * ends[..., -1:]).sum(-1).astype(element_type(dtype))


@translates("Dropout")
def _dropout(
    context: Context,
    x: Traced,
    given: Traced | None = None,
    training_mode: Traced | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
) -> tuple[Traced, Traced]:
    if not any(listed(training_mode)):
        return x, context.full(x.shape, np.ones((), bool))
    share = ratio if given is None else widened(given).reshape(())
    kept = _draw(context, "random", x.shape, x.dtype, seed) >= share
    return widened(x) * kept / (1 - share), kept
