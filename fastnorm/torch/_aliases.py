"""Finds out whether anything could write into a storage without PyTorch's knowing.

A NumPy or DLPack view keeps a tensor of the storage alive. So there is no such view if every reference to the
storage, and to each of its tensors, can be accounted for.
"""

import gc
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

import torch

from fastnorm.torch import _compat


def tensors_among(objects: Iterable[object]) -> list[torch.Tensor]:
    """Return the plain tensors and parameters that have a storage."""
    plain, parameter = torch.Tensor, torch.nn.Parameter
    found = [value for value in objects if type(value) is plain or type(value) is parameter]
    return [tensor for tensor in found if _compat.has_storage(tensor) and not _compat.is_functional(tensor)]


def references(tensor: torch.Tensor) -> int:
    """Return the count of references in C++, to the tensor and to its storage."""
    return _compat.tensor_references(tensor) + _compat.storage_references(tensor.untyped_storage())


def _by_storage(tensors: Iterable[torch.Tensor]) -> dict[int, list[torch.Tensor]]:
    """Group the tensors, with those that they are views of, by the addresses of their storages."""
    found: dict[int, list[torch.Tensor]] = defaultdict(list)
    unique = {id(held): held for tensor in tensors for held in (tensor, _compat.base_of(tensor))}
    for tensor in unique.values():
        if tensor is not None and _compat.has_storage(tensor):
            found[_compat.storage_address_of(tensor)].append(tensor)
    return found


def _are_only_holders(tensors: Sequence[torch.Tensor], storage: torch.UntypedStorage) -> bool:
    """Whether only these hold the storage, and only Python and their views hold these."""
    views = Counter(id(_compat.base_of(tensor)) for tensor in tensors)
    return _compat.storage_references(storage) == 1 + len(tensors) and all(
        _compat.tensor_references(tensor) == 1 + views[id(tensor)] for tensor in tensors
    )


class Aliases:
    """The tensors over the storages of `weights`, at this moment."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._weights = _by_storage(weights)

    @cached_property
    def _on_the_heap(self) -> dict[int, list[torch.Tensor]]:
        """These include those kept elsewhere, as in a ``state_dict``. A search takes tenths of a second."""
        # The tensor behind a NumPy view is held by the array alone, which the collector does not track.
        held = tensors_among(gc.get_referents(*gc.get_objects()))
        return _by_storage(tensor for tensor in held if _compat.storage_address_of(tensor) in self._weights)

    def are_harmless(self, storage: torch.UntypedStorage) -> bool:
        address = _compat.storage_address(storage)
        return _are_only_holders(self._weights[address], storage) or _are_only_holders(
            self._on_the_heap[address], storage
        )
