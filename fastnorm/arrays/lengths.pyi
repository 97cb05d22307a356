from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

# Each product of atoms, with its coefficient.
Polynomial: TypeAlias = tuple[tuple[tuple[int, ...], int], ...]
_Tree = TypeVar("_Tree")
LONGEST: int

class _Symbol(NamedTuple):
    kind: Literal["axis", "element"]
    operands: tuple[int, int]
    low: int
    high: int

class _Quotient(NamedTuple):
    kind: Literal["quotient"]
    operands: tuple[Polynomial, Polynomial]
    low: int
    high: int

class _Scaled(NamedTuple):
    kind: Literal["scaled"]
    operands: tuple[Polynomial, float]
    low: int
    high: int

class Scope:
    atoms: list[_Symbol | _Quotient | _Scaled]
    hints: list[int]
    guards: dict[tuple[str, Polynomial], None]
    def forget(self) -> None: ...
    def cautious(self) -> AbstractContextManager[None]: ...
    def symbol(
        self, kind: str, place: tuple[int, int], hint: int, nominal: int, may_be_empty: bool = False
    ) -> int: ...
    def at(self, arrays: Sequence[np.ndarray]) -> Scope: ...
    def adopted(self, length: Length) -> int: ...
    def value(self, length: int) -> int: ...

# It is no subclass of int at run time, but it goes wherever an int does.
class Length(int):
    scope: Scope
    def frozen(self) -> Polynomial: ...

def is_free(*lengths: object) -> bool: ...
def is_modest(length: object) -> bool: ...
def map_lengths(function: Callable[[Length], object], tree: _Tree) -> _Tree: ...
def lengths_in(tree: object) -> list[Length]: ...
def key_of(tree: object) -> Hashable: ...
def as_objects(lengths: Sequence[object]) -> np.ndarray: ...
def same(a: int, b: int) -> bool: ...
def nominal(length: int) -> int: ...
def scaled(length: int, scale: float) -> int: ...
