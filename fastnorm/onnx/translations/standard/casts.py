"""This decides where a Cast to a half type rounds, in a graph that computes those types in float32."""

import numpy as np

from fastnorm.arrays.arguments import is_half
from fastnorm.graph.ir import Value
from fastnorm.graph.translating import as_tracer
from fastnorm.onnx.translations.table import known_array
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Traced
from fastnorm.operators.elementwise import CAST, ROUNDING_CAST
from fastnorm.operators.options import CastOptions


def _holds_cast_integers(value: Value) -> bool:
    while value.node and (value.node.operator.moves or value.node.operator.is_view or value.made_by(CAST)):
        value = value.node.source
    return value.dtype.kind in "iu"


def rounded(x: Traced) -> Traced:
    """Finish a Cast of integers to a half type, for an operator that reads them in that type."""
    if is_half(x.dtype) and _holds_cast_integers(as_tracer(x).value):
        return apply(ROUNDING_CAST, x, options=CastOptions(x.dtype))
    return x


def cast(x: Traced, dtype: np.dtype) -> Traced:
    """Integers reach arithmetic unrounded, as in ONNX Runtime, and are rounded if they are only cast again.

    Quantized models cast sums to float16 that only fit in it once they are scaled.
    """
    if is_half(dtype) and x.dtype.kind in "iu" and known_array(x) is None:
        return x.astype(dtype)
    return apply(ROUNDING_CAST, rounded(x), options=CastOptions(dtype))
