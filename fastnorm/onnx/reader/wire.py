"""Lifts the large weights out of a model's file before it is parsed.

Protobuf would copy them into its message and out again, and hold both copies until the end.
"""

import os
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError

# The field numbers of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _LENGTH_DELIMITED, _GROUP_START, _GROUP_END = 0, 2, 3, 4
_FIXED_SIZES = {1: 8, _GROUP_START: 0, _GROUP_END: 0, 5: 4}
SMALLEST_LIFTED = 1 << 16
# The most bytes in a field's tag and size, and how many are read at once.
_LONGEST_HEADER, _WINDOW = 20, 4096


class Span(NamedTuple):
    start: int
    size: int


def _varint_at(data: bytes, at: int) -> tuple[int, int]:
    """Return the varint that starts at `at`, and the offset after it."""
    number = 0
    for place, byte in enumerate(data[at : at + 10]):
        number |= (byte & 127) << 7 * place
        if byte < 128:
            return number, at + place + 1
    raise DecodeError


def _as_varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _as_varint(number >> 7)


def _fields(file: BinaryIO, span: Span, field: int) -> Iterator[tuple[int, Span]]:
    """Yield the offset and the payload of each field with that number, except those within groups."""
    at, end = span.start, sum(span)
    window, first, groups = b"", at, 0
    while at < end:
        if at + _LONGEST_HEADER > first + len(window):
            window, first = _read(file, at, at + _WINDOW), at
        tag, after = _varint_at(window, at - first)
        if tag & 7 in (_VARINT, _LENGTH_DELIMITED):
            size, after = _varint_at(window, after)
            size *= tag & 7 == _LENGTH_DELIMITED
        else:
            size = _FIXED_SIZES.get(tag & 7, end)
        start, at = at, first + after + size
        groups += (tag & 7 == _GROUP_START) - (tag & 7 == _GROUP_END)
        if tag < 8 or at > end or groups < 0:
            raise DecodeError
        if tag == 8 * field + _LENGTH_DELIMITED and not groups:
            yield start, Span(at - size, size)


def _read(file: BinaryIO, start: int, stop: int) -> bytes:
    file.seek(start)
    return file.read(stop - start)


def _rewritten(file: BinaryIO, span: Span, field: int, change: Callable[[Span], bytes | None]) -> bytes:
    """Return the message with each such field's payload changed. `change` gives None to keep one."""
    pieces: list[bytes] = []
    kept = span.start
    for start, payload in _fields(file, span, field):
        if (changed := change(payload)) is not None:
            pieces += (
                _read(file, kept, start),
                _as_varint(8 * field + _LENGTH_DELIMITED),
                _as_varint(len(changed)),
                changed,
            )
            kept = sum(payload)
    return b"".join([*pieces, _read(file, kept, sum(span))])


def without_weights(file: BinaryIO) -> tuple[bytes, list[Span | None]]:
    """Return the rest of the model, and where the lifted data of each main initializer lies, if any."""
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
