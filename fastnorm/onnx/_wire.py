"""Lifts the large weights out of a model's file before it is parsed.

Protobuf would copy them into its message and out again, and hold both copies until the end.
"""

import os
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError

# The field numbers of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_SMALLEST_LIFTED = 1 << 16


class Span(NamedTuple):
    start: int
    size: int


def _read_number(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return number
    raise DecodeError


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encoded(number >> 7)


def _fields(file: BinaryIO, span: Span) -> Iterator[tuple[int, int, Span]]:
    """For each field that has a size: its number, where it starts, and its contents."""
    at, end = span.start, sum(span)
    while at < end:
        file.seek(at)
        number, kind = divmod(_read_number(file), 8)
        if not number or kind not in (_VARINT, _SIZED, *_FIXED_SIZES):
            raise DecodeError
        size = _FIXED_SIZES.get(kind) or _read_number(file) * (kind == _SIZED)
        start, contents = at, Span(file.tell(), size)
        if (at := sum(contents)) > end:
            raise DecodeError
        if kind == _SIZED:
            yield number, start, contents


def _read(file: BinaryIO, start: int, stop: int) -> bytes:
    file.seek(start)
    return file.read(stop - start)


def _rewritten(file: BinaryIO, span: Span, field: int, change: Callable[[Span], bytes]) -> bytes:
    pieces: list[bytes] = []
    kept = span.start
    for number, start, contents in _fields(file, span):
        if number == field:
            changed = change(contents)
            pieces += _read(file, kept, start), _encoded(8 * field + _SIZED), _encoded(len(changed)), changed
            kept = sum(contents)
    return b"".join([*pieces, _read(file, kept, sum(span))])


def without_weights(file: BinaryIO) -> tuple[bytes, list[Span | None]]:
    """The rest of the model and, for each initializer of its main graph, where any lifted data lies."""
    lifted: list[Span | None] = []

    def data(span: Span) -> bytes:
        lifted[-1] = span if span.size >= _SMALLEST_LIFTED else None
        return b"" if lifted[-1] else _read(file, span.start, sum(span))

    def tensor(span: Span) -> bytes:
        lifted.append(None)
        if span.size < _SMALLEST_LIFTED:
            return _read(file, span.start, sum(span))
        return _rewritten(file, span, _RAW_DATA, data)

    size = file.seek(0, os.SEEK_END)
    if size < 16 * _SMALLEST_LIFTED:
        return _read(file, 0, size), []
    return _rewritten(
        file, Span(0, size), _GRAPH, lambda span: _rewritten(file, span, _INITIALIZER, tensor)
    ), lifted
