"""Writes each module of fastnorm/executor/signatures as a .pxd file, for the build."""

import importlib
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from unittest import mock

PACKAGE = "fastnorm.executor.signatures"
_C_TYPES = {
    "view": "const View*",
    "views": "const View*",
    "number": "Py_ssize_t",
    "numbers": "const Py_ssize_t*",
    "flag": "bint",
    "real": "double",
    "pointer": "const void*",
}
# Each kind of field has an array of the Call that holds it, and an expression that reads it from there.
_SOURCES = {
    "view": ("views", "call.views + {}"),
    "views": ("views", "call.views + {}"),
    "number": ("numbers", "call.numbers[{}]"),
    "numbers": ("numbers", "call.numbers + {}"),
    "flag": ("numbers", "call.numbers[{}] != 0"),
    "real": ("reals", "call.reals[{}]"),
    "pointer": ("numbers", "<const void*>call.numbers[{}]"),
}
_COUNTS = {
    "views": "call.view_count - (call.program.views if call.program else 0)",
    "numbers": "call.number_count",
}


def _fields(record: type) -> Iterator[tuple[str, type, str | tuple[object, ...]]]:
    return zip(record._fields, record.__annotations__.values(), record.kinds)


def _struct(record: type) -> Iterator[str]:
    yield f"cdef struct {record.__name__}:"
    for name, annotation, kind in _fields(record):
        yield f"    {annotation.__name__ if isinstance(kind, tuple) else _C_TYPES[kind]} {name}"
        if kind in _COUNTS:
            yield f"    Py_ssize_t {name}_count"


def _assignments(record: type, path: str, taken: Counter[str]) -> Iterator[str]:
    for name, annotation, kind in _fields(record):
        if isinstance(kind, tuple):
            yield from _assignments(annotation, f"{path}.{name}", taken)
            continue
        source, expression = _SOURCES[kind]
        yield f"    {path}.{name} = {expression.format(taken[source])}"
        if kind in _COUNTS:
            yield f"    {path}.{name}_count = {_COUNTS[kind]} - {taken[source]}"
        taken[source] += 1


def _reader(record: type) -> Iterator[str]:
    name = re.sub(r"(?<=.)(?=[A-Z])", "_", record.__name__).lower()
    yield f"cdef inline {record.__name__} read_{name}(const Call* call) noexcept nogil:"
    yield f"    cdef {record.__name__} found"
    yield from _assignments(record, "found", Counter())
    yield "    return found"


def _lines(module: ModuleType) -> Iterator[str]:
    yield f"# Generated from {module.__name__}.\n"
    yield "from fastnorm._native.runtime.job cimport Call, View"
    records = [
        kind for kind in vars(module).values() if isinstance(kind, type) and getattr(kind, "kinds", ())
    ]
    for record in records:
        if record.__module__ != module.__name__:
            yield f"from {record.__module__} cimport {record.__name__}"
    for record in records:
        if record.__module__ == module.__name__:
            yield from ("", *_struct(record), "", *_reader(record))


def write_pxd_files(include_folder: Path) -> None:
    """A file that is up to date is left alone, so that nothing is compiled again."""
    source = Path(*PACKAGE.split("."))
    (include_folder / source).mkdir(parents=True, exist_ok=True)
    # The real packages would import the kernels, which are not built yet.
    package = ModuleType(PACKAGE)
    package.__path__ = [str(source)]
    with mock.patch.dict(sys.modules, {PACKAGE: package}):
        for path in source.glob("[!_]*.py"):
            text = "\n".join(_lines(importlib.import_module(f"{PACKAGE}.{path.stem}"))) + "\n"
            target = include_folder / path.with_suffix(".pxd")
            if not target.exists() or target.read_text("utf-8") != text:
                target.write_text(text, "utf-8")
