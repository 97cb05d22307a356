"""The types that a signature's fields may have, and the records that several signatures share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, NewType, TypeVar, get_args, get_origin

if TYPE_CHECKING:
    from fastnorm.executor.queue import Array as View
else:

    class View:
        """An array that a kernel reads or writes: a NumPy array or, in a plan, a Region."""


# The address of a function or a struct in a kernel module. Derive a NewType for each C type.
Pointer = NewType("Pointer", int)
_Signature = TypeVar("_Signature", bound=tuple[object, ...])
_Class = TypeVar("_Class", bound=type)


class Binder(int, Generic[_Signature]):
    """The address of a binder that takes this signature."""


def _kind(annotation: object) -> object:
    if hasattr(annotation, "kinds"):
        return annotation.kinds
    if get_origin(annotation) is Sequence:
        return f"{_kind(*get_args(annotation))}s"
    if View in (annotation, *get_args(annotation)):
        return "view"
    if isinstance(annotation, NewType):
        return "pointer"
    return {int: "number", bool: "flag", float: "real"}[annotation]  # type: ignore[index]


def signature(record: _Class) -> _Class:
    """Marks a NamedTuple as the arguments of a binder, or as a part of them.

    A field is a `View`, which may be optional, an int, a bool, a float, a `Pointer` or another signature. The
    last of its views may be a ``Sequence[View]``, and the last of its numbers a ``Sequence[int]``.
    """
    record.kinds = tuple(map(_kind, record.__annotations__.values()))  # type: ignore[attr-defined]
    return record


@signature
class Window(NamedTuple):
    """A window that slides along one axis."""

    size: int
    stride: int
    dilation: int
    padding: int  # before the first value; the output's size implies the padding after the last


# This window reads each value once, so it stands for an axis that nothing slides along.
POINT = Window(1, 1, 1, 0)


@signature
class FusedActivation(NamedTuple):
    """What a kernel applies to each result as it writes it."""

    kind: int  # its place in ACTIVATIONS
    slope: float  # of leaky ReLU
