"""The line of text for each step of a plan."""

from collections.abc import Iterator

from fastnorm.graph.buffers import Buffers
from fastnorm.graph.ir import Node, Value
from fastnorm.graph.layouts import Layouts
from fastnorm.graph.patterns import scalar
from fastnorm.graph.trace import describe
from fastnorm.jobs.images import image_order


def in_bytes(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} bytes"


def _options(node: Node) -> Iterator[str]:
    options = node.options
    if geometry := options.get("geometry"):
        sizes, strides, dilations, _ = zip(*geometry.windows)
        yield "{}x{}".format(*sizes)
        yield from (
            f"{name}={one}" for name, one in (("stride", strides), ("dilation", dilations)) if one != (1, 1)
        )
        yield from [f"groups={geometry.groups}"] * (geometry.groups > 1)
        yield from ["residual"] * any(node.inputs[3:])
    names = ["num_groups", "axis", "channel_axis", "activation"] + ["axes"] * ("nhwc" not in options)
    yield from (f"{name}={options[name]}" for name in names if options.get(name) is not None)
    if "eps" in options:
        yield f"eps={options['eps']:g}"


class Labels:
    def __init__(self, input_names: dict[Value, str], layouts: Layouts, buffers: Buffers) -> None:
        # A name from a file could otherwise start a line of its own.
        self._names = {
            value: name if name.isprintable() else repr(name) for value, name in input_names.items()
        }
        self._layouts, self._buffers, self._inputs = layouts, buffers, len(input_names)

    def _name(self, value: Value) -> str:
        if value.data is not None:
            return f"{scalar(value):g}" if value.data.size == 1 else f"const{list(value.shape)}"
        return self._names.setdefault(value, f"%{len(self._names) - self._inputs}")

    def of(self, node: Node) -> str:
        result = node.results[0]
        notes = list(_options(node))
        if result.like.ndim == 4 and self._layouts.order(result) == image_order(planar=False):
            notes.append("channels-last")
        if node in self._layouts.views:
            notes.append("view")
        elif result in self._buffers.overwrites:
            notes.append("in place")
        elif result in self._buffers.within:
            notes.append("written into its concatenation")
        inputs = ", ".join(self._name(value) for value in node.inputs if value)
        results = ", ".join(f"{self._name(value)} {describe(value)}" for value in node.results)
        return "; ".join([f"{node.operator.name} {inputs} -> {results}", *[", ".join(notes)] * bool(notes)])
