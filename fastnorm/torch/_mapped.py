"""Files that weights are mapped from. A change to the file shows in the weights, and PyTorch cannot tell."""

import gc
import itertools
import os
import weakref
from contextlib import suppress
from typing import NamedTuple

import torch

from fastnorm.torch._aliases import tensors_among
from fastnorm.torch._storages import header


class _Mapping(NamedTuple):
    addresses: range
    is_shared: bool
    file: tuple[str, str]  # its device and inode
    path: str


def _mappings() -> list[_Mapping]:
    """Those of this process. Only Linux tells."""
    found = []
    with suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as lines:
        for line in lines:
            span, access, _, device, inode, *path = line.rstrip("\n").split(maxsplit=5)
            addresses = range(*(int(one, 16) for one in span.split("-")))
            found.append(_Mapping(addresses, access.endswith("s"), (device, inode), "".join(path)))
    return found


def _private_path(address: int) -> str | None:
    """That of the file which is mapped there, unless a mapping of it passes writes on."""
    mappings = _mappings()
    own = next((one for one in mappings if address in one.addresses), None)
    return (
        None if own is None or any(one.is_shared and one.file == own.file for one in mappings) else own.path
    )


def _has_overlaps(whole: torch.UntypedStorage) -> bool:
    """Whether two slices share memory, as when one tensor is read twice from an open file."""
    storages = {one.untyped_storage() for one in tensors_among(gc.get_objects())}
    headers = [
        found for one in storages if (found := header(one)) and found.size and found.context == whole._cdata
    ]
    spans = sorted((one.data, one.data + one.size) for one in headers)
    return any(end > start for (_, end), (start, _) in itertools.pairwise(spans))


class MappedFile:
    """`whole` is the storage that the weights are slices of."""

    def __init__(self, whole: torch.UntypedStorage) -> None:
        found = header(whole)
        assert found is not None
        self._header, self._descriptor = found, None
        path = _private_path(found.data)
        self._is_quiet = path is not None and not _has_overlaps(whole)
        if path is not None and not path.endswith(" (deleted)"):
            try:
                # A descriptor follows the file if it is renamed or replaced.
                self._descriptor = os.open(path, os.O_RDONLY)
                weakref.finalize(self, os.close, self._descriptor)
            except OSError:
                self._is_quiet = False
        found.mark()  # taking another slice lifts it
        self._first_state = self._state()

    def _state(self) -> tuple[object, ...]:
        status = None if self._descriptor is None else os.fstat(self._descriptor)
        return self._header.materializer, status and (status.st_mtime_ns, status.st_size)

    def is_quiet(self) -> bool:
        """Whether each slice changes only through its own tensors. Once false, it stays so."""
        self._is_quiet = self._is_quiet and self._state() == self._first_state
        return self._is_quiet


_files: weakref.WeakKeyDictionary[torch.UntypedStorage, MappedFile] = weakref.WeakKeyDictionary()


def mapped_file(whole: torch.UntypedStorage) -> MappedFile:
    """It may be used for as long as a slice of `whole` lives."""
    if whole not in _files:
        _files[whole] = MappedFile(whole)
    return _files[whole]
