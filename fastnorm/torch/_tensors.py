"""Views tensors as arrays and arrays as tensors, over the same memory."""

from collections.abc import Sequence
from typing import TypeAlias

import ml_dtypes
import numpy as np
import torch
from torch import fx

from fastnorm.torch._compat import data_address, hint, tree_leaves
from fastnorm.torch._storages import resizable

# Tracing gives each node an example of its value: a fake tensor, a number that may be symbolic, or several.
Example: TypeAlias = "torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool | Sequence[Example]"

_NAMES = "bool uint8 int8 int16 int32 int64 float16 float32 float64"
DTYPES: dict[torch.dtype, np.dtype] = {getattr(torch, name): np.dtype(name) for name in _NAMES.split()}
DTYPES[torch.bfloat16] = _BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


class _Lender:
    """Unlike ``numpy()`` and DLPack, a lender does not count as a write, and leaves the tensor resizable."""

    __slots__ = ("__array_interface__", "_storage")

    def __init__(self, tensor: torch.Tensor) -> None:
        size = tensor.itemsize
        self._storage = tensor.untyped_storage()
        self.__array_interface__ = {
            "version": 3,
            "data": (data_address(tensor), False),
            "shape": tuple(tensor.shape),
            "strides": tuple([size * stride for stride in tensor.stride()]),
            "typestr": f"=u{size}",
        }


def as_array(tensor: torch.Tensor) -> np.ndarray:
    if not tensor.numel():
        return np.empty(tensor.shape, DTYPES[tensor.dtype])
    return np.asarray(_Lender(tensor)).view(DTYPES[tensor.dtype])


def as_tensor(array: np.ndarray, strides: Sequence[int]) -> torch.Tensor:
    """`strides` are dense, and count elements."""
    if array.dtype == _BFLOAT16:
        tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(array)
    if tensor.stride() == strides:
        return resizable(tensor)
    if all(length == 1 or a == b for length, a, b in zip(array.shape, tensor.stride(), strides)):
        return resizable(tensor).as_strided_(array.shape, strides)
    return torch.empty_strided(array.shape, strides, dtype=tensor.dtype, device="cpu").copy_(tensor)


def example_of(node: fx.Node) -> Example:
    """Return the example of a node of an ATen graph."""
    return node.meta.get("val")


def tensors_in(examples: Example) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(examples) if isinstance(leaf, torch.Tensor)]


def order_in_memory(example: torch.Tensor) -> tuple[int, ...]:
    """Return its axes from the outermost. Of two with one stride, the inner has length 1."""
    keys = [(-hint(stride), hint(length) == 1) for length, stride in zip(example.shape, example.stride())]
    return tuple(sorted(range(example.ndim), key=keys.__getitem__))
