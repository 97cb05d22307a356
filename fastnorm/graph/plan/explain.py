"""Writes the line of text for each step of a plan."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import Shape
from fastnorm.arrays.memory import channels_last, order_of
from fastnorm.executor.queue import Array
from fastnorm.graph.ir import Node, Value
from fastnorm.graph.ir.origins import Origin, origin_of
from fastnorm.graph.passes.patterns import scalar
from fastnorm.launch.conv.geometry import Geometry
from fastnorm.operators.blocks import BlockOptions, Rescaled
from fastnorm.operators.chains import Chain
from fastnorm.operators.fused_attention import AttentionOptions
from fastnorm.operators.norms import NORMS
from fastnorm.operators.norms.description import Span
from fastnorm.operators.options import (
    Activated,
    AxisOptions,
    BytePoolOptions,
    ConvOptions,
    ImageResizeOptions,
    IntegerProductOptions,
    NormOptions,
    ReduceOptions,
    TransposeOptions,
)
from fastnorm.runtime.budget import in_bytes


def _geometry_notes(geometry: Geometry) -> Iterator[str]:
    sizes, strides, dilations, _ = zip(*geometry.windows)
    yield "x".join(map(str, sizes))
    yield from (
        f"{name}={steps}" for name, steps in (("stride", strides), ("dilation", dilations)) if max(steps) > 1
    )
    yield from [f"groups={geometry.groups}"] * (geometry.groups > 1)


def _layer_note(layer: Rescaled) -> str:
    steps = layer.conv.activation, "multiply" * (layer.gain != 1), "add" * (layer.shift != 0)
    return " ".join([*_geometry_notes(layer.conv.geometry), *filter(None, steps)])


def _notes(node: Node) -> Iterator[str]:
    options: object = node.options
    norm = NORMS.get(node.operator)
    if isinstance(options, ConvOptions | IntegerProductOptions) and options.geometry:
        yield from _geometry_notes(options.geometry)
    if node.operator.overwrites == "residual" and node.optional("residual"):
        yield "residual"
    if norm and isinstance(options, NormOptions):
        yield from [f"num_groups={options.num_groups}"] * (norm.span is Span.GROUP)
        yield f"axis={options.axis}" if norm.span is Span.AXES else f"channel_axis={options.channel_axis}"
    if isinstance(options, Activated) and options.activation:
        yield f"activation={options.activation}"
    match options:
        case AxisOptions():
            yield f"axis={options.axis}"
        case ReduceOptions() | TransposeOptions() | BytePoolOptions() | ImageResizeOptions():
            yield f"axes={options.axes}"
        case NormOptions() if norm and norm.has_eps:
            yield f"eps={options.eps:g}"
        case BlockOptions():
            yield " then ".join(map(_layer_note, options.layers))
        case AttentionOptions() if options.on_scores:
            yield f"{'+'.join(options.on_scores.names)} on the scores"
    if node.epilogue:
        yield f"then {'+'.join(node.epilogue.names)}"


class Label(NamedTuple):
    """A step's lengths may be free, so its label becomes text only for a call."""

    head: str
    results: list[tuple[str, np.dtype, Shape]]
    notes: list[str]
    operator: str
    origin: Origin | None  # None in a body, whose places are those of another graph

    def text(self, length_of: Callable[[int], int] = int) -> str:
        results = ", ".join(
            f"{name} {dtype}{list(map(length_of, shape))}" for name, dtype, shape in self.results
        )
        return "; ".join([f"{self.head} -> {results}", *[", ".join(self.notes)] * bool(self.notes)])


def explanation(lines: list[str], peak: float, near_misses: Sequence[str]) -> str:
    if lines:
        lines[-1] += f"; peak memory of the plan: {in_bytes(peak)}"
    return "\n".join([*lines, *(f"# {report}" for report in near_misses)])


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
        """Return the labels for the steps of a body."""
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
        notes, name = list(_notes(node)), name or node.operator.name
        operator = name
        if isinstance(node.options, Chain):
            name, operator = "+".join(node.options.names), "elementwise"
        if outs and outs[0].ndim > 3 and order_of(outs[0]) == channels_last(outs[0].ndim):
            notes.append("channels-last")
        head = f"{self._indent}{name} {', '.join(self._name(value) for value in node.inputs if value)}"
        results = [(self._name(value), value.dtype, value.shape) for value in node.results]
        origin = None if self._indent else origin_of(node)
        self.labels.append(Label(head, results, [*notes, note] if note else notes, operator, origin))
        return len(self.labels) - 1
