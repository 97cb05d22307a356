"""The few members of PyTorch's C++ ``StorageImpl`` that Python has no binding for.

Their places are checked on sample storages at import. If a release of PyTorch has moved them, `header` gives
None, and the backend is slower but right.
"""

import ctypes

import numpy as np
import torch

from fastnorm._platform.abi import UNIQUE_PTR_MEMBERS, harmless_function
from fastnorm.torch import _compat

_OWNER = ["context" if member == "pointer" else member for member in UNIQUE_PTR_MEMBERS]
# The virtual table and the reference counts come first.
_HEADER_OFFSET = 16
# PyTorch calls a storage's materializer before it hands out a pointer for writing, and then removes it. So
# one that does nothing shows whether there was a write.
_HARMLESS = harmless_function()


class StorageHeader(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_size_t) for name in ("data", *_OWNER, "device", "size")),
        *((name, ctypes.c_bool) for name in ("is_symbolic", "resizable", "is_received", "checks_writes")),
        ("other_checks", ctypes.c_bool * 3),
        ("materializer", ctypes.c_size_t),
        ("allocator", ctypes.c_size_t),
    )

    def can_be_marked(self) -> bool:
        return self.materializer in (0, _HARMLESS)

    def mark(self) -> None:
        """PyTorch lifts the mark at its next write, and when it lends the memory to NumPy or DLPack."""
        self.materializer, self.checks_writes = _HARMLESS, True


def _header(storage: torch.UntypedStorage) -> StorageHeader:
    return StorageHeader.from_address(_compat.storage_address(storage) + _HEADER_OFFSET)


def _is_laid_out_as_expected() -> bool:
    tensor = torch.zeros(24, dtype=torch.uint8, device="cpu")
    storage, borrowed = tensor.untyped_storage(), torch.from_numpy(np.zeros(3)).untyped_storage()
    own, foreign = _header(storage), _header(borrowed)
    if not (own.data == own.context == storage.data_ptr() and own.size == foreign.size == 24):
        return False
    if not (own.resizable and own.allocator) or foreign.resizable or foreign.allocator:
        return False
    unmarked = bytes(own)
    _compat.share_copy_on_write(tensor)
    if not (own.materializer and own.checks_writes):
        return False
    tensor.fill_(1)
    if bytes(own) != unmarked or own.materializer or own.checks_writes:
        return False
    own.mark()
    tensor.fill_(2)
    return bytes(own) == unmarked


# The first import may happen while PyTorch traces with fake tensors.
with _compat.on_plain_tensors():
    _IS_KNOWN = _is_laid_out_as_expected()
_own, _mapped = torch.UntypedStorage(8), torch.UntypedStorage.from_file(torch.__file__, False, 8)
_slice = _own[:4]
_ALLOCATOR = _header(_own).allocator
_OWN, _SLICE, _MAPPED = (_header(sample).deleter for sample in (_own, _slice, _mapped))
del _own, _slice, _mapped


def has_marks() -> bool:
    """Whether writes can be seen, without which no weight is packed. Materializers came with PyTorch 2.13."""
    return _IS_KNOWN


def header(storage: torch.UntypedStorage) -> StorageHeader | None:
    """The header is valid for as long as the storage lives."""
    return _header(storage) if _IS_KNOWN else None


def owns_memory(header: StorageHeader) -> bool:
    """Whether the memory is from PyTorch's allocator, and neither borrowed nor shared between processes."""
    return header.deleter == _OWN


def mapped_whole(header: StorageHeader) -> torch.UntypedStorage | None:
    """Return the mapped file that the storage is a slice of, as after safetensors or ``torch.load``."""
    if header.deleter != _SLICE:
        return None
    whole = _compat.storage_at(header.context)
    return whole if _header(whole).deleter == _MAPPED else None


def resizable(tensor: torch.Tensor) -> torch.Tensor:
    """Let a tensor over a new array move into PyTorch's own memory if it is resized."""
    if (found := header(tensor.untyped_storage())) is None:
        return tensor.clone()
    found.allocator, found.resizable = _ALLOCATOR, True
    return tensor
