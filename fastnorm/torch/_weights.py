"""Tensors as a plan's constants, and the means to tell when they have changed.

A tensor's version misses writes through ``.data`` and those of fused optimizers, and an inference tensor
has none. So a weight's storage is *sealed*: it is marked as copy-on-write, with no second owner. Any of
PyTorch's writes then lifts the mark, and copies nothing. Memory that PyTorch shares with others (NumPy, a
mapped file, another process) may be written behind its back, so there we compare samples too.
A sealed storage that is resized can never be written again, so small buffers are compared whole instead.
"""

import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch._C import _is_cow_tensor as is_sealed

from fastnorm.tensor.modes import fork_safe_lock
from fastnorm.torch._tensors import as_array

# A weight of up to this many elements is compared whole, and a larger one at about `_SAMPLES` places.
_LARGEST_COMPARED, _SAMPLES = 4096, 128
_lock = fork_safe_lock()


def _version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _samples(array: np.ndarray) -> np.ndarray:
    if array.size <= _LARGEST_COMPARED:
        return array
    rows = array.transpose(np.argsort(array.strides)[::-1])
    if not rows.flags.c_contiguous:
        return array
    step = array.size // _SAMPLES
    while np.gcd(step, array.size) > 1:  # or all would fall in a few columns
        step += 1
    return rows.reshape(-1)[::step]


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.const_data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class Weight:
    """A tensor with the values that it has now. Plans share the packed forms of one Weight's `array`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.alias, self.place = tensor.detach(), _place(tensor)
        self.array, self.is_stale = as_array(self.alias), False
        if isinstance(tensor, torch.nn.Parameter) or tensor.numel() > _LARGEST_COMPARED:
            with suppress(RuntimeError):  # the memory is not from PyTorch's allocator
                torch._lazy_clone(self.alias)
        self.was_sealed = is_sealed(self.alias)
        self.is_shared = not (self.was_sealed and tensor.untyped_storage().resizable())
        self.version = _version(tensor)
        self.samples = _samples(self.array) if self.is_shared else np.empty(0)
        self.sampled = self.samples.tobytes()

    def holds_for(self, tensor: torch.Tensor) -> bool:
        return (
            not self.is_stale
            and _place(tensor) == self.place
            and is_sealed(tensor) == self.was_sealed
            and _version(tensor) == self.version
            and self.samples.tobytes() == self.sampled
        )


_by_storage: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.WeakSet[Weight]] = (
    weakref.WeakKeyDictionary()
)


def _weight_of(tensor: torch.Tensor) -> Weight:
    with _lock:
        known = _by_storage.setdefault(tensor.untyped_storage(), weakref.WeakSet())
        for weight in known:
            # Sealing again would hide a write from the others that lie in this storage.
            weight.is_stale = not weight.holds_for(weight.alias)
        found = next((weight for weight in known if weight.holds_for(tensor)), None) or Weight(tensor)
        known.add(found)
        return found


class Watch:
    """The weights of one instance of a model."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.weights = weights = list(map(_weight_of, tensors))
        self._addresses = [one.place[0] for one in weights]
        self._seals = [one.was_sealed for one in weights]
        self._shared = [(at, one) for at, one in enumerate(weights) if one.is_shared]

    def changed(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """The places of those that have. Dynamo has checked their shapes, strides and dtypes."""
        if (
            list(map(torch.Tensor.const_data_ptr, tensors)) == self._addresses
            and list(map(is_sealed, tensors)) == self._seals
            and not any([one.is_stale for one in self.weights])
            and all(
                (one.version is None or tensors[at]._version == one.version)
                and one.samples.tobytes() == one.sampled
                for at, one in self._shared
            )
        ):
            return []
        return [at for at, one in enumerate(self.weights) if not one.holds_for(tensors[at])]
