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
# The parts of a message, which are joined only once.
_Pieces = list[bytes]


class Span(NamedTuple):
    start: int
    size: int


def _varint_at(data: bytes, at: int) -> tuple[int, int]:
    """Return the varint that starts at `at`, and the offset after it."""
    number = shift = 0
    for byte in data[at : at + 10]:
        at += 1
        if byte < 128:
            return number | byte << shift, at
        number, shift = number | (byte & 127) << shift, shift + 7
    raise DecodeError


def _as_varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _as_varint(number >> 7)


def _fields(file: BinaryIO, span: Span, field: int) -> Iterator[tuple[int, Span]]:
    """Yield the offset and the payload of each field with that number, except those within groups."""
    at, end = span.start, sum(span)
    window, first, groups, wanted = b"", at, 0, 8 * field + _LENGTH_DELIMITED
    while at < end:
        if at + _LONGEST_HEADER > first + len(window):
            window, first = _read(file, at, at + _WINDOW), at
        tag, after = _varint_at(window, at - first)
        if (kind := tag & 7) == _LENGTH_DELIMITED:
            size, after = _varint_at(window, after)
        elif kind == _VARINT:
            size, after = 0, _varint_at(window, after)[1]
        else:
            size = _FIXED_SIZES.get(kind, end)
            groups += (kind == _GROUP_START) - (kind == _GROUP_END)
        start, at = at, first + after + size
        if tag < 8 or at > end or groups < 0:
            raise DecodeError
        if tag == wanted and not groups:
            yield start, Span(at - size, size)


def _read(file: BinaryIO, start: int, stop: int) -> bytes:
    file.seek(start)
    return file.read(stop - start)


def _rewritten(
    file: BinaryIO, span: Span, field: int, change: Callable[[Span], _Pieces | None]
) -> _Pieces | None:
    """Return the message with each such field's payload changed. None stands for no change."""
    pieces: _Pieces = []
    kept = span.start
    for start, payload in _fields(file, span, field):
        if (changed := change(payload)) is not None:
            header = _as_varint(8 * field + _LENGTH_DELIMITED) + _as_varint(sum(map(len, changed)))
            pieces += _read(file, kept, start), header, *changed
            kept = sum(payload)
    return [*pieces, _read(file, kept, sum(span))] if pieces else None


def without_weights(file: BinaryIO) -> tuple[bytes, list[Span | None]]:
    """Return the rest of the model, and where the lifted data of each main initializer lies, if any."""
    lifted: list[Span | None] = []

    def data(span: Span) -> _Pieces | None:
        lifted[-1] = span if span.size >= SMALLEST_LIFTED else None
        return [] if lifted[-1] else None

    def tensor(span: Span) -> _Pieces | None:
        lifted.append(None)
        return None if span.size < SMALLEST_LIFTED else _rewritten(file, span, _RAW_DATA, data)

    def graph(span: Span) -> _Pieces | None:
        return _rewritten(file, span, _INITIALIZER, tensor)

    size = file.seek(0, os.SEEK_END)
    pieces = None if size < 16 * SMALLEST_LIFTED else _rewritten(file, Span(0, size), _GRAPH, graph)
    return b"".join(pieces) if pieces else _read(file, 0, size), lifted
