"""Finds the graphs of a half type that eager PyTorch would run faster, because of their products.

PyTorch then runs all of the graph. Crossing to it and back at each product costs more than the plans between
them save.
"""

import torch
from torch import fx

from fastnorm.runtime.precision import QUANTIZING
from fastnorm.torch._captured import name_of
from fastnorm.torch._compat import cpu_multiplies_bfloat16
from fastnorm.torch._storages import has_marks
from fastnorm.torch._tensors import example_of, tensors_in

_LINEAR = {"addmm", "mm"}
_OF_MATRICES = {*_LINEAR, "bmm", "baddbmm", "_scaled_dot_product_flash_attention_for_cpu"}
_PRODUCTS = {*_OF_MATRICES, "convolution", "_transformer_encoder_layer_fwd"}
# With up to this many rows, reading the weights takes longer than multiplying by them, even in float32.
_MOST_THIN_ROWS = 8


def _result(product: fx.Node) -> torch.Tensor:
    return tensors_in(example_of(product))[0]


def _is_thin(product: fx.Node) -> bool:
    """A free length may be long in a later call."""
    return name_of(product) in _OF_MATRICES and any(
        type(length) is int and length <= _MOST_THIN_ROWS for length in _result(product).shape[-2:]
    )


def faster_eagerly(aten: fx.Graph, precision: str) -> str | None:
    """Return the reason why PyTorch should run all of this graph, if its products give one."""
    products = [node for node in aten.nodes if name_of(node) in _PRODUCTS]
    is_quantized = precision in QUANTIZING and has_marks()
    is_wide = any(_result(node).dtype == torch.bfloat16 and not _is_thin(node) for node in products)
    if is_wide and cpu_multiplies_bfloat16() and not is_quantized:
        return "PyTorch multiplies many rows in bfloat16 on this CPU, and fastnorm would in float32"
    layers = [node for node in products if name_of(node) in _LINEAR and _result(node).itemsize == 2]
    if layers and all(map(_is_thin, layers)) and not has_marks():
        return "with this release of PyTorch, each call would widen all its weights for a few rows"
    return None
