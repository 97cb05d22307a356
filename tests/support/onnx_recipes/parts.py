"""What recipes are made of."""

import numpy as np
import onnx
from onnx_builder import need

FLOATS = ["float32"] * 4 + ["float64", "float16"]
TYPES = [*FLOATS, "int64", "int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64", "bool"]
RECIPES = []


def recipe(weight=1):
    def register(function):
        RECIPES.extend([function] * weight)
        return function

    return register


def some(g, kinds="fiub", ranks=range(7), exact=False, fixed=(), empty=True):
    """Mostly a recent value, else a new input. The axes in `fixed` are not free."""

    def fits(value):
        return (
            value.dtype.kind in kinds
            and value.ndim in ranks
            and not (exact and value.tolerance)
            and all(len(set(value.lengths[axis])) == 1 for axis in fixed)
            and (empty or all(array.size for array in value.arrays))
        )

    found = list(filter(fits, g.values))[-3:]
    if found and g.chance(0.85):
        return g.pick(*found)
    rank = g.pick(*(rank for rank in ranks if rank <= 4))
    lengths = [g.pick(*g.free.values(), 1, 2, 3, 4) for _ in range(rank)]
    for axis in fixed:
        lengths[axis] = g.pick(1, 2, 3, 4, 4, 6, 8, 18)
    return g.input(lengths, g.pick(*(dtype for dtype in TYPES if np.dtype(dtype).kind in kinds)))


def partner(g, x, dtype=None, exact=False):
    """A value that broadcasts to x's shape."""
    dtype = dtype or x.dtype
    alike = [
        value
        for value in g.values + g.inputs
        if value.dtype == dtype and value.lengths == x.lengths and not (exact and value.tolerance)
    ]
    if alike and g.chance(0.4):
        return g.pick(*alike)
    lengths = [
        length if g.chance(0.7) else (1,) * len(length) for length in x.lengths[g.integer(0, x.ndim) :]
    ]
    if g.chance():
        return g.input(lengths, dtype)
    return weight(g, [length[0] if len(set(length)) == 1 else 1 for length in lengths], dtype, 0)


def weight(g, shape, dtype, as_input=0.15):
    return g.input(shape, dtype) if g.chance(as_input) else g.constant(g.random(shape, dtype))


def maybe(g, *options):
    return g.pick(None, *options)


def an_axis(g, rank):
    need(rank)
    return g.integer(-rank, rank - 1)


def some_axes(g, rank):
    need(rank)
    return [int(axis) - rank * g.chance(0.3) for axis in g.rng.permutation(rank)[: g.integer(1, rank)]]


def move(g, operator, *inputs, **attributes):
    return g.node(operator, *inputs, rounds=False, **attributes)


def with_axes(g, operator, x, axes, **attributes):
    """Axes were an attribute before they became an input."""
    if "axes" in onnx.defs.get_schema(operator, g.opset).attributes:
        return g.node(operator, x, axes=axes, **attributes)
    return g.node(operator, x, axes and g.ints(axes), **attributes)


def unsqueezed(g, x, axes):
    return with_axes(g, "Unsqueeze", x, axes, rounds=False)


def length_of(g, x, axis):
    """As a scalar, in one of the ways that exporters write it."""
    axis, way = axis % x.ndim, g.integer(0, 2)
    if way == 0 or g.opset < 15:
        return g.node("Gather", g.node("Shape", x), g.ints(axis - x.ndim * g.chance(0.3)), axis=0)
    if way == 1:
        return with_axes(g, "Squeeze", g.node("Shape", x, start=axis, end=axis + 1), [0])
    part = g.node("Slice", g.node("Shape", x), g.ints([axis]), g.ints([axis + 1]))
    return g.node("Reshape", part, g.ints([]))


def computed_length(g, x=None, axis=None):
    """A length of at least 1, if the axis has one."""
    x = x or some(g, ranks=range(1, 7), empty=False)
    length, two = length_of(g, x, an_axis(g, x.ndim) if axis is None else axis), g.ints(2)
    return g.pick(
        lambda: length,
        lambda: length,
        lambda: g.node(g.pick("Add", "Mul", "Max", "Min"), length, two),
        lambda: g.node("Div", g.node("Add", length, g.ints(1)), two),
        lambda: g.node("Sub", g.ints(3), g.node("Mod", length, g.ints(3))),
        lambda: g.node("Add", length, length_of(g, x, an_axis(g, x.ndim))),
        lambda: g.node("Where", g.node("Greater", length, two), two, length),
        lambda: g.node(
            "Cast",
            move(g, "Ceil", move(g, "Mul", move(g, "Cast", length, to=1), g.constant(0.75, "f4"))),
            to=7,
        ),
    )()


def vector(g, *parts):
    parts = [g.ints([part]) if isinstance(part, int) else unsqueezed(g, part, [0]) for part in parts]
    return g.node("Concat", *parts, axis=0)


def windows(g, x, dilated):
    count = x.ndim - 2
    sizes, auto_pad = (
        [g.integer(1, 3) for _ in range(count)],
        maybe(g, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
    )
    same = (auto_pad or "").startswith("SAME")
    # See the table of differences in the docs.
    strides = maybe(g, [g.integer(1, size if same else 3) for size in sizes])
    options = {"kernel_shape": sizes, "auto_pad": auto_pad, "strides": strides}
    if auto_pad in (None, "NOTSET"):
        options["pads"] = [g.pick(size // 2, size // 2, size - 1, 0) for size in sizes * 2]
    if dilated and not same:
        options["dilations"] = maybe(g, [g.pick(1, 1, 2) for _ in sizes])
    return options
