"""The line of text for each step of a plan."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastnorm.arrays.arguments import Shape
from fastnorm.arrays.memory import channels_last, order_of
from fastnorm.executor.queue import Array
from fastnorm.graph.ir import Node, Value
from fastnorm.graph.passes.patterns import scalar
from fastnorm.runtime.budget import in_bytes


def _options(node: Node) -> Iterator[str]:
    options = node.options
    if geometry := options.get("geometry"):
        sizes, strides, dilations, _ = zip(*geometry.windows)
        yield "x".join(map(str, sizes))
        yield from (
            f"{name}={one}" for name, one in (("stride", strides), ("dilation", dilations)) if max(one) > 1
        )
        yield from [f"groups={geometry.groups}"] * (geometry.groups > 1)
    yield from ["residual"] * bool(node.operator.prepare and 3 in node.operator.overwrites and node.inputs[3])
    names = ["num_groups", "axis", "channel_axis", "activation"] + ["axes"] * ("nhwc" not in options)
    yield from (f"{name}={options[name]}" for name in names if options.get(name) is not None)
    if "eps" in options:
        yield f"eps={options['eps']:g}"
    if options.get("on_scores"):
        yield f"{'+'.join(options['on_scores'].names)} on the scores"
    if "epilogue" in options:
        yield f"then {'+'.join(options['epilogue'].names)}"


class Label(NamedTuple):
    """Its lengths may be free, so it becomes text only for a call."""

    head: str
    results: list[tuple[str, np.dtype, Shape]]
    notes: list[str]

    def text(self, length_of: Callable[[Any], int] = int) -> str:
        results = ", ".join(
            f"{name} {dtype}{list(map(length_of, shape))}" for name, dtype, shape in self.results
        )
        return "; ".join([f"{self.head} -> {results}", *[", ".join(self.notes)] * bool(self.notes)])


def explanation(lines: list[str], peak: float, refusals: Sequence[str]) -> str:
    if lines:
        lines[-1] += f"; peak memory of the plan: {in_bytes(peak)}"
    return "\n".join([*lines, *(f"# {refusal}" for refusal in refusals)])


class Labels:
    """A view has the name of what it shows."""

    def __init__(self, input_names: dict[Value, str]) -> None:
        # A name from a file could otherwise start a line of its own.
        self._names = {
            value: name if name.isprintable() else repr(name) for value, name in input_names.items()
        }
        self._numbered: list[Value] = []
        self._indent = ""
        self.labels: list[Label] = []

    def inner(self) -> Labels:
        """For the steps of a body."""
        labels = copy.copy(self)
        labels._indent += "  "
        return labels

    def _name(self, value: Value) -> str:
        if value.data is not None:
            return f"{scalar(value):g}" if value.data.size == 1 else f"const{list(value.shape)}"
        if value not in self._names:
            self._names[value] = "lengths" if value.lengths is not None else f"%{len(self._numbered)}"
            self._numbered += [value] * (value.lengths is None)
        return self._names[value]

    def alias(self, view: Value, value: Value) -> None:
        self._names[view] = self._name(value)

    def count(self) -> int:
        return len(self.labels)

    def note(self, number: int, text: str) -> None:
        self.labels[number].notes.append(text)

    def add(self, node: Node, outs: Sequence[Array], note: str | None = None, name: str | None = None) -> int:
        notes, name = list(_options(node)), name or node.operator.name
        if chain := node.options.get("chain"):
            name = "+".join(chain.names)
        if outs and outs[0].ndim > 3 and order_of(outs[0]) == channels_last(outs[0].ndim):
            notes.append("channels-last")
        head = f"{self._indent}{name} {', '.join(self._name(value) for value in node.inputs if value)}"
        results = [(self._name(value), value.dtype, value.shape) for value in node.results]
        self.labels.append(Label(head, results, notes + [note] * bool(note)))  # type: ignore[list-item]
        return len(self.labels) - 1
