"""Einsum is translated to matrix products."""

from fastnorm.onnx.translations.table import Context, translates
from fastnorm.operators.base import Traced
from fastnorm.operators.einsum import by_products, is_equation


@translates("Einsum", equation=is_equation)
def _einsum(context: Context, *inputs: Traced, equation: str) -> Traced:
    return by_products(equation, inputs, context.arange)
