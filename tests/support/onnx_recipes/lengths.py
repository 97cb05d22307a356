"""Arithmetic on shapes, as exporters write it."""

import numpy as np
from onnx import numpy_helper
from onnx_builder import need, type_code

from onnx_recipes.parts import (
    an_axis,
    computed_length,
    length_of,
    maybe,
    move,
    recipe,
    some,
    unsqueezed,
    vector,
    weight,
)


@recipe(5)
def reshape_by_lengths(g):
    x = some(g, ranks=range(1, 5), empty=False)
    parts, at = [length_of(g, x, axis) for axis in range(x.ndim)], g.integer(0, x.ndim - 1)
    way = g.pick("merge", "merge", "heads", "reverse", "insert", "copy")
    if way == "merge" and at:
        parts[at - 1 : at + 1] = [g.node("Mul", parts[at - 1], parts[at])]
    elif way == "heads":
        parts[at : at + 1] = [2, g.node("Div", parts[at], g.ints(2))]
    elif way == "reverse":
        parts.reverse()
    elif way == "copy":
        parts[at:] = [0, -1]
    else:
        parts.insert(at, 1)
    if way != "copy" and g.chance():
        parts[g.integer(0, len(parts) - 1)] = -1
    move(g, "Reshape", x, vector(g, *parts), allowzero=None if way == "copy" else maybe(g, 0, 1))


@recipe(2)
def flatten_and_restore(g):
    x = some(g, "f", range(2, 6), empty=False)
    shape = g.node("Shape", x)
    front = g.node("Slice", shape, g.ints([0]), g.ints([-1]))
    rows = g.node("Concat", g.node("ReduceProd", front, keepdims=1), g.ints([-1]), axis=0)
    move(g, "Reshape", g.node(g.pick("Tanh", "Softmax"), move(g, "Reshape", x, rows)), shape)


@recipe(3)
def expand_by_lengths(g):
    x = some(g, ranks=range(4))
    x = unsqueezed(g, x, [at := g.integer(0, x.ndim)])
    parts = [g.pick(-1, length_of(g, x, axis)) for axis in range(x.ndim)]
    parts[at] = computed_length(g)
    # PyTorch's way to turn each -1 into a 1.
    shape = vector(g, *parts)
    ones = g.node("ConstantOfShape", g.node("Shape", shape), value=numpy_helper.from_array(np.int64([1])))
    shape = g.node("Where", g.node("Equal", shape, g.node("Mul", ones, g.ints(-1))), ones, shape)
    move(g, g.pick("Expand", "Expand", "Tile"), x, shape)


@recipe(3)
def range_by_lengths(g):
    x = some(g, ranks=range(1, 5), empty=False)
    axis = an_axis(g, x.ndim)
    length, zero, unit = length_of(g, x, axis), g.ints(0), g.ints(1)
    way = g.pick("gather", "backwards", "mask", "table", "typed")
    if way == "backwards":
        places = g.node("Range", g.node("Sub", length, unit), g.ints(-1), g.ints(g.pick(-1, -2)))
    elif way == "typed":
        dtype = g.pick("float32", "float64", "int32", "int16")
        limit = move(g, "Cast", computed_length(g, x), to=type_code(dtype))
        places = g.node("Range", g.constant(g.pick(0, 2), dtype), limit, g.constant(g.pick(1, 1.5, 2), dtype))
    else:
        places = g.node("Range", zero, length, g.ints(g.pick(1, 1, 2)))
    if way in ("gather", "backwards"):
        move(g, "Gather", x, places, axis=axis)
    elif way == "table":
        move(g, "Gather", weight(g, [64, 4], "float32"), places)
    elif way == "mask":
        mask = g.node("Less", unsqueezed(g, places, [1]), unsqueezed(g, places, [0]))
        move(g, "Where", mask, g.constant(-9, "float32"), g.constant(0, "float32"))


@recipe(3)
def slice_by_lengths(g):
    x = some(g, ranks=range(1, 5), empty=False)
    axis = an_axis(g, x.ndim)
    length = computed_length(g, x, axis)
    start, end = g.pick((0, length), (g.node("Neg", length), 2**63 - 1), (1, length), (length, 99))
    table = g.pick(x, x, weight(g, [5] * x.ndim, "float32"))
    move(g, "Slice", table, vector(g, start), vector(g, end), g.ints([axis]), maybe(g, g.ints([2])))


@recipe(2)
def fill_by_lengths(g):
    x = some(g, ranks=range(1, 5), empty=False)
    way = g.pick("like", "new", "pad", "scale")
    if way == "like":
        fill = numpy_helper.from_array(g.random([1], x.dtype))
        g.node("Add", x, move(g, "ConstantOfShape", g.node("Shape", x), value=fill))
    elif way == "new":
        move(g, "ConstantOfShape", vector(g, computed_length(g, x), 2, computed_length(g)))
    elif way == "pad":
        move(g, "Pad", x, vector(g, *[0] * (2 * x.ndim - 1), computed_length(g, x, -1)))
    else:
        need(x.dtype.kind == "f")
        g.node("Div", x, g.node("Sqrt", g.node("Cast", length_of(g, x, -1), to=type_code(x.dtype))))
