"""The forms that operators had in opsets 6 to 10 are translated to today's forms."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from fastnorm.graph.translating import require
from fastnorm.onnx.ir import Attribute
from fastnorm.onnx.translations.table import Context, Function, listed, standard, translates
from fastnorm.operators.base import Traced

_BROADCASTING = "Add Sub Mul Div Pow And Or Xor Equal Greater Less".split()
_RESIZE_MODES = "nearest", "linear"


def _inputs(context: Context, dtype: DTypeLike, *attributes: float | list[int] | None) -> list[Traced | None]:
    """Convert attributes to the inputs that replaced them."""
    return [None if value is None else context.constant(np.array(value, dtype)) for value in attributes]


def _from_axis(b: Traced, axis: int, rank: int) -> Traced:
    """Broadcasting once began at an axis, where now it ends at the last."""
    return b.reshape(*b.shape, *[1] * (rank - normalize_axis_index(axis, rank) - b.ndim))


def _broadcasting(name: str) -> Function:
    def translate(
        context: Context, a: Traced, b: Traced, *, axis: int | None = None, broadcast: int = 0
    ) -> Traced:
        return standard(
            name, context, a, _from_axis(b, axis, a.ndim) if broadcast and axis is not None else b
        )

    return translate


for _name in _BROADCASTING:
    translates(_name, keeps_type=False, before=7)(_broadcasting(_name))


@translates("PRelu", before=7)
def _prelu(context: Context, x: Traced, slope: Traced) -> Traced:
    return standard("PRelu", context, x, _from_axis(slope, 1, x.ndim) if slope.ndim == 1 < x.ndim else slope)


@translates("Gemm", attributes=("alpha", "beta", "transA", "transB"), before=7)
def _gemm(context: Context, *inputs: Traced, broadcast: int = 0, **attributes: Attribute) -> Traced:
    return standard("Gemm", context, *inputs, **attributes)


# With one output, the operator uses the given statistics, whatever is_test says.
@translates("BatchNormalization", outputs=1, attributes=("epsilon", "momentum"), before=9)
def _batch_norm(
    context: Context,
    x: Traced,
    *parameters: Traced,
    is_test: int = 0,
    spatial: int = 1,
    **attributes: Attribute,
) -> Traced:
    if spatial:
        return standard("BatchNormalization", context, x, *parameters, **attributes)
    rows, vectors = standard("Flatten", context, x), [parameter.ravel() for parameter in parameters]
    return standard("BatchNormalization", context, rows, *vectors, **attributes).reshape(x.shape)


@translates("Dropout", before=10)
def _dropout(context: Context, x: Traced, *, is_test: int = 0, ratio: float = 0.5) -> tuple[Traced, Traced]:
    return x, context.full(x.shape, np.ones((), x.dtype))


@translates("Slice", before=10)
def _slice(
    context: Context, x: Traced, *, starts: list[int], ends: list[int], axes: list[int] | None = None
) -> Traced:
    return standard("Slice", context, x, *_inputs(context, np.int64, starts, ends, axes))


@translates("TopK", before=10)
def _top_k(context: Context, x: Traced, *, k: int, axis: int = -1) -> tuple[Traced, Traced]:
    return standard("TopK", context, x, *_inputs(context, np.int64, [k]), axis=axis)


@translates("Clip", before=11)
def _clip(context: Context, x: Traced, *, min: float | None = None, max: float | None = None) -> Traced:
    return standard("Clip", context, x, *_inputs(context, x.dtype, min, max))


@translates("Pad", before=11, mode=("constant", "reflect", "edge"))
def _pad(
    context: Context, x: Traced, *, pads: list[int], mode: str = "constant", value: float = 0.0
) -> Traced:
    inputs = *_inputs(context, np.int64, pads), *_inputs(context, x.dtype, value)
    return standard("Pad", context, x, *inputs, mode=mode)


@translates("Resize", before=11, mode=_RESIZE_MODES)
@translates("Upsample", mode=_RESIZE_MODES)
def _upsample(
    context: Context,
    x: Traced,
    given: Traced | None = None,
    *,
    mode: str = "nearest",
    scales: list[float] | None = None,
) -> Traced:
    factors = scales or listed(given)
    require(len(factors) == x.ndim, f"scales must have {x.ndim} values, not {len(factors)}")
    options = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    if mode != "nearest":
        return standard("Resize", context, x, None, factors, **options)
    # The standard does not say how to round. ONNX Runtime goes up along the axes that shrink.
    for rounding, limit in (("ceil", min), ("floor", max)):
        part = [limit(factor, 1.0) for factor in factors]
        x = standard("Resize", context, x, None, part, nearest_mode=rounding, **options)
    return x
