"""Operators that read images between their pixels."""

import numpy as np
from onnx_builder import need

from onnx_recipes.parts import computed_length, maybe, move, recipe, some, vector, weight


@recipe(4)
def resize(g):
    x, mode = some(g, "f", [4, 4, 3, 2], empty=False), g.pick("nearest", "linear")
    modes = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
    options = {
        "mode": mode,
        "coordinate_transformation_mode": maybe(g, *modes, *["half_pixel_symmetric"] * (g.opset >= 19)),
        "nearest_mode": maybe(g, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
    }
    # See the table of differences in the docs.
    if options["coordinate_transformation_mode"] == "half_pixel_symmetric":
        options["nearest_mode"] = maybe(g, "round_prefer_ceil")
    nothing = g.constant([], "float32") if g.opset < 13 else None
    if g.chance():
        scales = [g.pick(0.5, 0.75, 1, 1.5, 2), g.pick(1.125, 1.5, 2, 2.5, 3)][:: g.pick(1, -1)]
        g.node("Resize", x, nothing, g.constant([1] * (x.ndim - 2) + scales, "float32"), **options)
    else:
        front = g.node("Slice", g.node("Shape", x), g.ints([0]), g.ints([-2]))
        plane = vector(g, *(g.pick(g.integer(1, 9), computed_length(g, x, axis)) for axis in (-2, -1)))
        g.node("Resize", x, nothing, nothing, g.node("Concat", front, plane, axis=0), **options)


def _places(g, lengths, dtype, low, high):
    """None lies so near a pixel's edge that rounding decides."""
    return g.input(lengths, dtype, lambda shape, _: g.rng.uniform(low, high, shape))


@recipe(3)
def grid_sample(g):
    x = some(g, "f", [4, 4, 5] if g.opset >= 20 else [4], empty=False)
    need(x.dtype != "float16")
    rank, prefix = x.ndim - 2, "bi" * (g.opset < 20)
    grid = _places(
        g, [x.lengths[0], *(g.pick(2, *g.free.values()) for _ in range(rank)), rank], x.dtype, -2, 2
    )
    mode, padding = maybe(g, "nearest", f"{prefix}linear", f"{prefix}cubic"), maybe(g, "border", "reflection")
    g.node("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=maybe(g, 0, 1))


@recipe(2)
def affine_grid(g):
    x = some(g, ranks=[4, 5], empty=False)
    theta = g.input([x.lengths[0], x.ndim - 2, x.ndim - 1], "float32")
    g.node("AffineGrid", theta, g.node("Shape", x), align_corners=g.pick(0, 1))


@recipe(2)
def roi_align(g):
    x, count = some(g, "f", [4], empty=False), g.pick(3, *g.free.values())
    need(x.dtype != "float16")
    corners = _places(g, [count, 2], x.dtype, -2, 5)
    boxes = move(g, "Concat", corners, move(g, "Add", corners, _places(g, [count, 2], x.dtype, 0, 9)), axis=1)
    images = g.input([count], "int64", lambda shape, _: g.rng.integers(min(x.lengths[0]), size=shape))
    options = {
        "coordinate_transformation_mode": maybe(g, "half_pixel", "output_half_pixel"),
        "output_height": maybe(g, 2, 3),
        "output_width": maybe(g, 2),
        "sampling_ratio": maybe(g, 1, 2),
        "spatial_scale": maybe(g, 0.5),
    }
    g.node("RoiAlign", x, boxes, images, **options)


@recipe()
def roi_pool(g):
    x = some(g, "f", [4], empty=False)

    def boxes(shape, _):
        return np.sort(g.rng.integers(0, 7, shape)) * [0, 1, 1, 1, 1]

    move(g, "MaxRoiPool", x, g.input([g.free["n"], 5], x.dtype, boxes), pooled_shape=[g.pick(1, 2), 2])


@recipe(2)
def deformed_convolution(g):
    x, size, sets = some(g, "f", [4], fixed=[1], empty=False), g.pick(1, 3), g.pick(1, 2)
    need(x.dtype != "float16")
    (batch, _, *plane), filters = x.lengths, weight(g, [2, x.fixed(1), size, size], x.dtype)
    offsets = _places(g, [batch, 2 * sets * size**2, *plane], x.dtype, -2, 2)
    optional = weight(g, [2], x.dtype), g.input([batch, sets * size**2, *plane], x.dtype)
    options = {"pads": [size // 2] * 4, "offset_group": sets}
    g.node("DeformConv", x, filters, offsets, *optional[: g.integer(0, 2)], **options)
