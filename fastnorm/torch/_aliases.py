"""Finds out whether anything could write into a storage without PyTorch's knowing.

A NumPy or DLPack view keeps a tensor of the storage alive. So there is no such view if every reference to the
storage, and to each of its tensors, can be accounted for.
"""

import gc
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

import torch


def tensors_among(objects: Iterable[object]) -> list[torch.Tensor]:
    """Those that have a storage, but for subclasses."""
    plain, parameter = torch.Tensor, torch.nn.Parameter
    found = [one for one in objects if type(one) is plain or type(one) is parameter]
    return [one for one in found if torch._C._has_storage(one) and not torch._is_functional_tensor(one)]


def references(tensor: torch.Tensor) -> int:
    """How many there are in C++, to it and to its storage."""
    return tensor._use_count() + torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def _by_storage(tensors: Iterable[torch.Tensor]) -> dict[int, list[torch.Tensor]]:
    found: dict[int, list[torch.Tensor]] = defaultdict(list)
    for one in {id(one): one for tensor in tensors for one in (tensor, tensor._base)}.values():
        if one is not None and torch._C._has_storage(one):
            found[torch._C._storage_address(one)].append(one)
    return found


def _are_all(tensors: Sequence[torch.Tensor], storage: torch.UntypedStorage) -> bool:
    """Whether only these hold the storage, and only Python and their views hold these."""
    views = Counter(id(one._base) for one in tensors)
    return torch._C._storage_Use_Count(storage._cdata) == 1 + len(tensors) and all(
        one._use_count() == 1 + views[id(one)] for one in tensors
    )


class Aliases:
    """The tensors over the storages of `weights`, at this moment."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._weights = _by_storage(weights)

    @cached_property
    def _with_others(self) -> dict[int, list[torch.Tensor]]:
        """With those kept elsewhere, as in a ``state_dict``. The search takes tenths of a second."""
        # The tensor behind a NumPy view is held by the array alone, which the collector does not track.
        held = tensors_among(gc.get_referents(*gc.get_objects()))
        return _by_storage(one for one in held if torch._C._storage_address(one) in self._weights)

    def are_harmless(self, storage: torch.UntypedStorage) -> bool:
        key = storage._cdata
        return _are_all(self._weights[key], storage) or _are_all(self._with_others[key], storage)
