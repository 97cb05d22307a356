"""What a benchmark is made of: cases (rows), columns, and the ratios taken between columns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

Arrays = dict[str, np.ndarray]
# "peak" is max|error| / max|exact|; "pointwise" is max(|error| / (1 + |exact|)).
Metric = Literal["peak", "pointwise"]


@dataclass(frozen=True)
class Case:
    """One computation, ``op(**inputs(rng), **options)``, spelled as in fastnorm's public functions."""

    name: str
    op: str
    inputs: Callable[[np.random.Generator], Arrays]
    options: Mapping[str, Any] = field(default_factory=dict)
    tolerance: float = 2e-4  # passes any float32 algorithm, but not one that computes in a half type
    oracle: Callable[..., object] | None = None  # by default, the tests' oracle named `op`
    flops: int = 0


@dataclass(frozen=True)
class Column:
    """One engine in one set-up. Each gets a process of its own."""

    title: str
    engine: str  # a module of benchmarks.engines
    variant: str = ""  # the engine gives it a meaning
    channels_last: bool = False
    env: tuple[tuple[str, str], ...] = ()
    tolerance: float = 0.0  # counts where it is above the case's
    launcher: tuple[str, ...] = ()  # a command that its process runs under


@dataclass(frozen=True)
class Ratio:
    """The time of `rivals` over the time of `ours`: above 1, fastnorm is faster."""

    title: str
    ours: Column
    rivals: tuple[Column, ...]
    combine: Callable[[Iterable[float]], float] = min
    contest: bool = True  # False against a limit, where a ratio under 1 is no lost case
    cost: bool = False  # turned over, ours over theirs: lower is better


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    cases: Sequence[Case]
    columns: Sequence[Column]
    ratios: Sequence[Ratio]  # the first is the suite's figure
    note: str = ""


@dataclass(frozen=True)
class Job:
    """A case with its arrays made, as an engine receives it."""

    op: str
    arrays: Arrays
    options: Mapping[str, Any]
    expected: tuple[np.ndarray, ...]
    flops: int
    column: Column
    threads: int


@dataclass(frozen=True)
class Runner:
    """One way to do a job. Only `call` is timed; `read` turns its result into arrays for the check."""

    call: Callable[[], object]
    # Gives an array or a tuple, with None for a result that is not computed. A limit has no `read`.
    read: Callable[[Any], Any] | None = lambda result: result
    scale: float = 1.0  # multiplies the measured time
