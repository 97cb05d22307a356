"""The forms that operators had in opsets 6 to 10, each in terms of today's."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fastnorm.graph.trace import Tracer
from fastnorm.onnx.translations.table import Context, listed, require, standard, translates

Floats = list[float] | None
_BROADCASTING = "Add Sub Mul Div Pow And Or Xor Equal Greater Less".split()
_RESIZE_MODES = "nearest", "linear"


def _inputs(context: Context, dtype: Any, *attributes: Any) -> list[Any]:
    """Attributes as the inputs that they became."""
    return [None if one is None else context.trace.constant(np.array(one, dtype)) for one in attributes]


def _from_axis(b: Any, axis: int, rank: int) -> Any:
    """Broadcasting once began at an axis, where now it ends at the last."""
    return b.reshape(*b.shape, *[1] * (rank - normalize_axis_index(axis, rank) - b.ndim))


def _broadcasting(name: str) -> Callable[..., Any]:
    def translate(context: Context, a: Tracer, b: Any, *, axis: int | None = None, broadcast: int = 0) -> Any:
        return standard(
            name, context, a, _from_axis(b, axis, a.ndim) if broadcast and axis is not None else b
        )

    return translate


for _name in _BROADCASTING:
    translates(_name, keeps_type=False, before=7)(_broadcasting(_name))


@translates("PRelu", before=7)
def _prelu(context: Context, x: Tracer, slope: Tracer) -> Any:
    return standard("PRelu", context, x, _from_axis(slope, 1, x.ndim) if slope.ndim == 1 < x.ndim else slope)


@translates("Gemm", attributes=("alpha", "beta", "transA", "transB"), before=7)
def _gemm(context: Context, *inputs: Any, broadcast: int = 0, **attributes: Any) -> Any:
    return standard("Gemm", context, *inputs, **attributes)


# With one output it takes the given statistics, whatever is_test says.
@translates("BatchNormalization", outputs=1, attributes=("epsilon", "momentum"), before=9)
def _batch_norm(
    context: Context, x: Tracer, *parameters: Any, is_test: int = 0, spatial: int = 1, **attributes: Any
) -> Any:
    if spatial:
        return standard("BatchNormalization", context, x, *parameters, **attributes)
    rows, vectors = standard("Flatten", context, x), [one.ravel() for one in parameters]
    return standard("BatchNormalization", context, rows, *vectors, **attributes).reshape(x.shape)


@translates("Dropout", before=10)
def _dropout(context: Context, x: Tracer, *, is_test: int = 0, ratio: float = 0.5) -> Any:
    return x, context.full(x.shape, np.ones((), x.dtype))


@translates("Slice", before=10)
def _slice(context: Context, x: Tracer, *, starts: list[int], ends: list[int], axes: Any = None) -> Any:
    return standard("Slice", context, x, *_inputs(context, np.int64, starts, ends, axes))


@translates("TopK", before=10)
def _top_k(context: Context, x: Tracer, *, k: int, axis: int = -1) -> Any:
    return standard("TopK", context, x, *_inputs(context, np.int64, [k]), axis=axis)


@translates("Clip", before=11)
def _clip(context: Context, x: Tracer, *, min: float | None = None, max: float | None = None) -> Any:
    return standard("Clip", context, x, *_inputs(context, x.dtype, min, max))


@translates("Pad", before=11, mode=("constant", "reflect", "edge"))
def _pad(context: Context, x: Tracer, *, pads: list[int], mode: str = "constant", value: float = 0.0) -> Any:
    inputs = *_inputs(context, np.int64, pads), *_inputs(context, x.dtype, value)
    return standard("Pad", context, x, *inputs, mode=mode)


@translates("Resize", before=11, mode=_RESIZE_MODES)
@translates("Upsample", mode=_RESIZE_MODES)
def _upsample(
    context: Context, x: Tracer, given: Tracer | None = None, *, mode: str = "nearest", scales: Floats = None
) -> Any:
    factors = scales or listed(given)
    require(len(factors) == x.ndim, f"scales must have {x.ndim} values, not {len(factors)}")
    options = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    if mode != "nearest":
        return standard("Resize", context, x, None, factors, **options)
    # The standard does not say how to round. ONNX Runtime goes up along the axes that shrink.
    for rounding, limit in (("ceil", min), ("floor", max)):
        part = [limit(one, 1.0) for one in factors]
        x = standard("Resize", context, x, None, part, nearest_mode=rounding, **options)
    return x
