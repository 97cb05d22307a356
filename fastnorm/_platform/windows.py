"""What Windows says of the processors and of this process's share of them, and its way to read at an offset.

The layouts are those of winnt.h, for 64 bits.
"""

import ctypes
import functools
import math
import os
import struct
import sys
from collections.abc import Iterator, Set
from ctypes import byref, c_uint32, c_void_p

_CORE, _CACHE, _EVERY_RELATION = 0, 2, 0xFFFF
_CURRENT_THREAD = c_void_p(-2)
_CPU_RATE_CONTROL, _RATE_IS_ON, _HARD_CAP, _MIN_MAX_RATE = 15, 0x1, 0x4, 0x10
_END_OF_FILE = 38


@functools.cache
def _kernel32() -> ctypes.CDLL:
    if sys.platform != "win32":
        raise OSError("this is not Windows")
    return ctypes.WinDLL("kernel32", use_last_error=True)


def _topology() -> bytes:
    """Return the SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX records. The first call asks for their size."""
    describe, size = _kernel32().GetLogicalProcessorInformationEx, c_uint32()
    describe(_EVERY_RELATION, None, byref(size))
    records = ctypes.create_string_buffer(size.value)
    return records.raw[: size.value] if describe(_EVERY_RELATION, records, byref(size)) else b""


def _affinity() -> bytes:
    """Return the calling thread's GROUP_AFFINITY: a mask over one group of up to 64 processors."""
    affinity = ctypes.create_string_buffer(16)
    _kernel32().GetThreadGroupAffinity(_CURRENT_THREAD, affinity)
    return affinity.raw


def _rate_control() -> bytes:
    """Return the JOBOBJECT_CPU_RATE_CONTROL_INFORMATION of this process's job, or zeros if it has none."""
    control = ctypes.create_string_buffer(8)
    _kernel32().QueryInformationJobObject(None, _CPU_RATE_CONTROL, control, 8, None)
    return control.raw


def _records(relation: int) -> Iterator[tuple[bytes, int]]:
    """Yield each core or cache that the calling thread may use, with the mask of its usable processors."""
    rest, (allowed, own_group) = _topology(), struct.unpack_from("<QH", _affinity())
    while rest:
        kind, size = struct.unpack_from("<II", rest)
        record, rest = rest[:size], rest[size:]
        if kind == relation:
            mask, group = struct.unpack_from("<QH", record, 32 if kind == _CORE else 40)
            if group == own_group and mask & allowed:
                yield record, mask & allowed


def _performance_mask() -> int:
    """A higher EfficiencyClass is a faster core."""
    cores = [(record[9], mask) for record, mask in _records(_CORE)]
    return sum(mask for efficiency_class, mask in cores if efficiency_class == max(cores)[0])


def cpu_count(_cpus: Set[int] = frozenset()) -> int:
    everything = os.cpu_count() or 1
    count = _performance_mask().bit_count() or everything
    flags, rate = struct.unpack("<II", _rate_control())
    if flags & _RATE_IS_ON and flags & (_HARD_CAP | _MIN_MAX_RATE):
        ten_thousandths = rate >> 16 if flags & _MIN_MAX_RATE else rate
        return min(count, math.ceil(everything * ten_thousandths / 10_000) or 1)
    return count


def memory_size() -> int:
    """A MEMORYSTATUSEX starts with its own size, and its second word is the physical memory."""
    status = (ctypes.c_uint64 * 8)(64)
    _kernel32().GlobalMemoryStatusEx(status)
    return status[1]


def cache_sizes() -> dict[int, int]:
    """Return the bytes at each level, for a performance core."""
    fast = _performance_mask()
    caches = [struct.unpack_from("<B3xI", record, 8) for record, mask in _records(_CACHE) if mask & fast]
    return {level: size for level, size in caches if level > 1}


if sys.platform == "win32":
    import msvcrt

    def read_at(descriptor: int, into: memoryview, offset: int) -> int:
        """An OVERLAPPED structure carries the offset. The file's own position moves too."""
        handle, count = c_void_p(msvcrt.get_osfhandle(descriptor)), c_uint32()
        overlapped, memory = (ctypes.c_uint64 * 4)(0, 0, offset, 0), ctypes.c_char.from_buffer(into)
        succeeded = _kernel32().ReadFile(handle, byref(memory), into.nbytes, byref(count), overlapped)
        if not succeeded and (error := ctypes.get_last_error()) != _END_OF_FILE:
            raise ctypes.WinError(error)
        return count.value
