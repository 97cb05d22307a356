"""The memory mappings of this process. Only Linux lists them; elsewhere none is known."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple


class MemoryMapping(NamedTuple):
    addresses: range
    is_shared: bool  # writes to it reach its file, or other processes
    file: tuple[str, str] | None  # the device and the inode; None for anonymous memory
    path: str

    @property
    def is_deleted(self) -> bool:
        return self.path.endswith(" (deleted)")


def _mappings() -> Iterator[MemoryMapping]:
    """The mappings come in the order of their addresses."""
    if sys.platform != "linux":
        return
    with suppress(OSError), open("/proc/self/maps", errors="surrogateescape", newline="\n") as lines:
        for line in lines:
            span, access, _, device, inode, *path = line.rstrip("\n").split(maxsplit=5)
            addresses = range(*(int(address, 16) for address in span.split("-")))
            file = None if inode == "0" else (device, inode)
            yield MemoryMapping(addresses, access.endswith("s"), file, "".join(path))


def private_mapping_at(address: int) -> MemoryMapping | None:
    """Return the mapping that holds `address`, unless this process has a shared mapping of the same file."""
    mappings = list(_mappings())
    found = next((mapping for mapping in mappings if address in mapping.addresses), None)
    if found is None or any(mapping.is_shared and mapping.file == found.file for mapping in mappings):
        return None
    return found


def is_anonymous(start: int, end: int) -> bool:
    """Whether the addresses are private memory with no file, which only this process can change."""
    for mapping in _mappings():
        if start in mapping.addresses:
            if mapping.is_shared or mapping.file:
                return False
            if (start := mapping.addresses.stop) >= end:
                return True
    return False
