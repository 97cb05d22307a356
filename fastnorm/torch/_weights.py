"""Makes tensors a plan's constants, and tells when they have changed.

A tensor's version misses writes through ``.data`` and those of fused optimizers, and an inference tensor has
none. So a weight's storage gets a mark, which any of PyTorch's writes lifts. A weight that could be written
behind PyTorch's back (by NumPy, through DLPack, by another process) is *exposed*, and is never a constant.
"""

import weakref
from collections.abc import Hashable, Sequence

import numpy as np
import torch

from fastnorm._platform.forks import fork_safe_lock
from fastnorm.torch._aliases import Aliases, references
from fastnorm.torch._compat import data_address, storage_address
from fastnorm.torch._mapped import MappedFile, mapped_file
from fastnorm.torch._storages import StorageHeader, has_marks, header, mapped_whole, owns_memory
from fastnorm.torch._tensors import as_array

_lock = fork_safe_lock()


class _Seal:
    """A storage with the values that it has now."""

    def __init__(self, storage: torch.UntypedStorage, header: StorageHeader, file: MappedFile | None) -> None:
        header.mark()
        self.storage, self.header, self.file = storage, header, file
        self.state = bytes(header)  # a resize changes it too
        self.is_replaced = False
        self._arrays: dict[Hashable, np.ndarray] = {}

    def is_intact(self) -> bool:
        is_unwritten = not self.is_replaced and bytes(self.header) == self.state
        return is_unwritten and (self.file is None or self.file.is_undisturbed())

    def array(self, tensor: torch.Tensor) -> np.ndarray:
        """Plans share the packed forms of one array."""
        place = tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride()
        return self._arrays.setdefault(place, as_array(tensor))


_seals: weakref.WeakValueDictionary[int, _Seal] = weakref.WeakValueDictionary()


def _sealed(storage: torch.UntypedStorage, aliases: Aliases) -> _Seal | None:
    """Return None if the storage is exposed."""
    if seal := _seals.get(storage_address(storage)):
        if seal.is_intact():
            return seal
        seal.is_replaced = True  # or a new mark would hide the write from the plans that hold this seal
    if (found := header(storage)) is None or not found.can_be_marked():
        return None
    file = None if (whole := mapped_whole(found)) is None else mapped_file(whole)
    if not ((file.is_undisturbed() if file else owns_memory(found)) and aliases.are_harmless(storage)):
        return None
    seal = _seals[storage_address(storage)] = _Seal(storage, found, file)
    return seal


class WeightWatch:
    """The weights of one instance of a model. `arrays` has those that are not exposed, by their places."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        with _lock:
            aliases = Aliases(tensors)
            seals = [_sealed(tensor.untyped_storage(), aliases) for tensor in tensors]
        self._seals = {at: seal for at, seal in enumerate(seals) if seal}
        self.arrays = {at: seal.array(tensors[at]) for at, seal in self._seals.items()}
        exposed = [at for at, seal in enumerate(seals) if not seal] if has_marks() else []
        self._exposed = {at: references(tensors[at]) for at in exposed}
        self._addresses = list(map(data_address, tensors))
        self._headers = [seal.header for seal in self._seals.values()]
        self._states = b"".join(seal.state for seal in self._seals.values())
        self._files = {seal.file for seal in self._seals.values() if seal.file}

    def changed(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """Return the places of the tensors that have changed, or that may no longer be exposed.

        Dynamo has checked their shapes, strides and dtypes.
        """
        addresses = list(map(data_address, tensors))
        freed = [at for at, count in self._exposed.items() if references(tensors[at]) < count]
        if (
            addresses == self._addresses
            and b"".join(self._headers) == self._states
            and not any([seal.is_replaced for seal in self._seals.values()])
            and all(map(MappedFile.is_undisturbed, self._files))
        ):
            return freed
        return freed + [
            at
            for at, address in enumerate(addresses)
            if address != self._addresses[at] or (at in self._seals and not self._seals[at].is_intact())
        ]
