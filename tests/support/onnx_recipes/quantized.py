"""Quantized operators. Scales are powers of two, so every runtime rounds to the same levels."""

import numpy as np

from onnx_recipes.parts import move, recipe, some, windows


def _levels(g, shape, dtype):
    """Their products cannot saturate ONNX Runtime's 16-bit sums."""
    return g.rng.integers(-30, 31, shape) + 30 * (dtype == "uint8")


def _grid(g, dtype, shape=(), power=-3):
    """A scale and a zero point."""
    scale = g.constant(2.0 ** (power + g.rng.integers(0, 2, shape)), "float32")
    return scale, g.constant(_levels(g, shape, dtype) * g.chance(), dtype)


def _bytes(g, lengths, dtype):
    return g.input(lengths, dtype, lambda shape, _: _levels(g, shape, dtype))


def _through_bytes(g, x, grid, **options):
    return move(g, "DequantizeLinear", g.node("QuantizeLinear", x, *grid, **options), *grid, **options)


@recipe(3)
def round_trip(g):
    x = some(g, "f", range(2, 5), exact=True, fixed=[1], empty=False)
    shape, blocks = g.pick((), [x.fixed(1)]), None
    if g.opset >= 21 and all(len(set(length)) == 1 for length in x.lengths):
        shape, blocks = list(x.arrays[0].shape), g.pick(2, 3)
        shape[1] = -(-shape[1] // blocks)
    _through_bytes(g, x, _grid(g, g.pick("uint8", "int8", "int16"), shape, -2), axis=1, block_size=blocks)


@recipe()
def dynamic_levels(g):
    x = g.input([g.free["n"], g.free["w"]], "float32", lambda shape, _: g.rng.standard_normal(shape))
    g.node("DynamicQuantizeLinear", x, outputs=3)


def _layer(g, names, x, filters, axis, **options):
    """In one of the three forms that quantized files have."""
    outputs, way = (
        filters.shape[axis],
        g.pick("sums", "one node", "between conversions", "between conversions"),
    )
    each = g.pick((), [outputs] if g.opset >= 13 else ())
    grid, (scales, zeros), result = _grid(g, x.dtype), _grid(g, filters.dtype, each), _grid(g, x.dtype, (), 0)
    filters = g.constant(filters)
    if way == "sums":
        g.node(names[0], x, filters, grid[1], None if each else zeros, **options)
    elif way == "one node":
        zeros = g.constant(np.zeros(each), filters.dtype) if each else zeros
        g.node(names[1], x, *grid, filters, scales, zeros, *result, **options)
    else:
        factors = (
            move(g, "DequantizeLinear", x, *grid),
            move(g, "DequantizeLinear", filters, scales, zeros, axis=axis),
        )
        y = move(g, names[2], *factors, **options)
        y = _through_bytes(g, move(g, "Relu", y) if g.chance() else y, result)
        if g.chance():
            addend = move(g, "DequantizeLinear", _bytes(g, y.lengths, x.dtype), *grid)
            _through_bytes(g, move(g, "Add", y, addend), _grid(g, x.dtype, (), 0))


def _types(g):
    return g.pick(("uint8", "int8"), ("uint8", "uint8"), ("int8", "int8"))


@recipe(4)
def integer_product(g):
    (of_x, of_filters), depth = _types(g), g.pick(1, 3, 8, 21)
    x = _bytes(g, [*list(g.free.values())[: g.integer(1, 2)], depth], of_x)
    filters = _levels(g, [depth, g.pick(1, 5, 17, 70)], of_filters).astype(of_filters)
    _layer(g, ("MatMulInteger", "QLinearMatMul", "MatMul"), x, filters, 1)


@recipe(6)
def integer_convolution(g):
    (of_x, of_filters), channels, (batch, *plane) = _types(g), g.pick(1, 3, 4, 18), g.free.values()
    x, group = _bytes(g, [batch, channels, *plane[g.integer(0, 1) :]], of_x), g.pick(1, 1, channels)
    options = windows(g, x, True)
    shape = [group if group > 1 else g.pick(1, 5, 17), channels // group, *options["kernel_shape"]]
    filters = _levels(g, shape, of_filters).astype(of_filters)
    _layer(g, ("ConvInteger", "QLinearConv", "Conv"), x, filters, 0, group=group, **options)
