"""Lifts the large weights out of a model's file before it is parsed.

Protobuf would copy them into its message and out again, and hold both copies until the end.
"""

import os
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError

# The field numbers of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _SIZED, _GROUP_START, _GROUP_END = 0, 2, 3, 4
_FIXED_SIZES = {1: 8, _GROUP_START: 0, _GROUP_END: 0, 5: 4}
SMALLEST_LIFTED = 1 << 16
# Bytes of a field's number and size, and those that are read at once.
_LONGEST_HEAD, _WINDOW = 20, 4096


class Span(NamedTuple):
    start: int
    size: int


def _number_at(data: bytes, at: int) -> tuple[int, int]:
    """It, and where it ends."""
    number = 0
    for place, byte in enumerate(data[at : at + 10]):
        number |= (byte & 127) << 7 * place
        if byte < 128:
            return number, at + place + 1
    raise DecodeError


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encoded(number >> 7)


def _fields(file: BinaryIO, span: Span, field: int) -> Iterator[tuple[int, Span]]:
    """For each one with that number: where it starts, and its contents. Those within groups do not count."""
    at, end = span.start, sum(span)
    window, first, groups = b"", at, 0
    while at < end:
        if at + _LONGEST_HEAD > first + len(window):
            window, first = _read(file, at, at + _WINDOW), at
        tag, after = _number_at(window, at - first)
        if tag & 7 in (_VARINT, _SIZED):
            size, after = _number_at(window, after)
            size *= tag & 7 == _SIZED
        else:
            size = _FIXED_SIZES.get(tag & 7, end)
        start, at = at, first + after + size
        groups += (tag & 7 == _GROUP_START) - (tag & 7 == _GROUP_END)
        if tag < 8 or at > end or groups < 0:
            raise DecodeError
        if tag == 8 * field + _SIZED and not groups:
            yield start, Span(at - size, size)


def _read(file: BinaryIO, start: int, stop: int) -> bytes:
    file.seek(start)
    return file.read(stop - start)


def _rewritten(file: BinaryIO, span: Span, field: int, change: Callable[[Span], bytes | None]) -> bytes:
    """`change` gives None for contents that stay."""
    pieces: list[bytes] = []
    kept = span.start
    for start, contents in _fields(file, span, field):
        if (changed := change(contents)) is not None:
            pieces += _read(file, kept, start), _encoded(8 * field + _SIZED), _encoded(len(changed)), changed
            kept = sum(contents)
    return b"".join([*pieces, _read(file, kept, sum(span))])


def without_weights(file: BinaryIO) -> tuple[bytes, list[Span | None]]:
    """The rest of the model and, for each initializer of its main graph, where any lifted data lies."""
    lifted: list[Span | None] = []

    def data(span: Span) -> bytes | None:
        lifted[-1] = span if span.size >= SMALLEST_LIFTED else None
        return b"" if lifted[-1] else None

    def tensor(span: Span) -> bytes | None:
        lifted.append(None)
        return None if span.size < SMALLEST_LIFTED else _rewritten(file, span, _RAW_DATA, data)

    size = file.seek(0, os.SEEK_END)
    if size < 16 * SMALLEST_LIFTED:
        return _read(file, 0, size), []
    return _rewritten(
        file, Span(0, size), _GRAPH, lambda span: _rewritten(file, span, _INITIALIZER, tensor)
    ), lifted
