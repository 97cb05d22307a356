"""Einsum."""

from typing import Any

from fastnorm.onnx.translations.table import Context, translates
from fastnorm.operators.einsum import by_products, is_equation


@translates("Einsum", equation=is_equation)
def _einsum(context: Context, *inputs: Any, equation: str) -> Any:
    return by_products(equation, inputs, context.arange)
