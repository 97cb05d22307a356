"""Files that weights are mapped from. A change to the file shows in the weights, and PyTorch cannot tell."""

import gc
import itertools
import weakref

import torch

from fastnorm._platform.files import OpenFile
from fastnorm._platform.mappings import private_mapping_at
from fastnorm.torch._aliases import tensors_among
from fastnorm.torch._compat import storage_address
from fastnorm.torch._storages import header


def _has_overlaps(whole: torch.UntypedStorage) -> bool:
    """Whether two slices share memory, as when one tensor is read twice from an open file."""
    storages = {tensor.untyped_storage() for tensor in tensors_among(gc.get_objects())}
    owner = storage_address(whole)
    slices = [found for found in map(header, storages) if found and found.size and found.context == owner]
    spans = sorted((found.data, found.data + found.size) for found in slices)
    return any(end > start for (_, end), (start, _) in itertools.pairwise(spans))


class MappedFile:
    """`whole` is the storage that the weights are slices of."""

    def __init__(self, whole: torch.UntypedStorage) -> None:
        found = header(whole)
        assert found is not None
        self._header = found
        self._file: OpenFile | None = None
        mapping = private_mapping_at(found.data)
        self._is_undisturbed = mapping is not None and not _has_overlaps(whole)
        if mapping is not None and not mapping.is_deleted:
            try:
                self._file = OpenFile(mapping.path)
            except OSError:
                self._is_undisturbed = False
        found.mark()  # taking another slice lifts it
        self._first_state = self._state()

    def _state(self) -> tuple[object, ...]:
        return self._header.materializer, self._file and self._file.version()

    def is_undisturbed(self) -> bool:
        """Whether each slice changes only through its own tensors. Once false, it stays so."""
        self._is_undisturbed = self._is_undisturbed and self._state() == self._first_state
        return self._is_undisturbed


_files: weakref.WeakKeyDictionary[torch.UntypedStorage, MappedFile] = weakref.WeakKeyDictionary()


def mapped_file(whole: torch.UntypedStorage) -> MappedFile:
    """The result may be used for as long as a slice of `whole` lives."""
    if whole not in _files:
        _files[whole] = MappedFile(whole)
    return _files[whole]
