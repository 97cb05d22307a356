"""Operators that rearrange values."""

import numpy as np
from onnx_builder import need

from onnx_recipes.parts import (
    FLOATS,
    an_axis,
    computed_length,
    length_of,
    maybe,
    move,
    recipe,
    some,
    some_axes,
    unsqueezed,
    vector,
    weight,
    with_axes,
)


@recipe(4)
def rearrangement(g):
    x, name = some(g), g.pick("Transpose", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Tile", "Size")
    if name == "Squeeze":
        ones = [axis for axis, length in enumerate(x.lengths) if set(length) == {1}]
        with_axes(g, name, x, maybe(g, [g.pick(*ones)], ones), rounds=False)
    elif name == "Unsqueeze":
        unsqueezed(g, x, [an_axis(g, x.ndim + 1)])
    elif name == "Tile":
        move(g, name, x, g.ints(g.rng.integers(1, 3, x.ndim)))
    else:
        order = maybe(g, g.rng.permutation(x.ndim).tolist() or None)
        move(g, name, x, perm=order, axis=g.integer(-x.ndim, x.ndim))


@recipe(2)
def concat(g):
    x = some(g, ranks=range(1, 6))
    axis, lengths = an_axis(g, x.ndim), x.lengths
    lengths[axis] = g.pick(0, 1, 2, *g.free.values())
    parts = [x, g.input(lengths, x.dtype), x][: g.integer(1, 3)]
    move(g, "Concat", *parts[:: g.pick(1, -1)], axis=axis)


@recipe(2)
def split(g):
    x = some(g, ranks=range(1, 7))
    axis = an_axis(g, x.ndim)
    if g.opset >= 13 and g.chance():
        first = g.node("Div", length := length_of(g, x, axis), g.ints(2))
        move(g, "Split", x, vector(g, first, g.node("Sub", length, first)), axis=axis, outputs=2)
    elif g.chance():
        move(g, "Split", x, axis=axis, outputs=(count := g.integer(2, 3)), num_outputs=count)
    else:
        sizes = [first := g.integer(0, x.fixed(axis)), x.fixed(axis) - first]
        move(g, "Split", x, g.ints(sizes) if g.opset >= 13 else None, split=sizes, axis=axis, outputs=2)


@recipe(3)
def constant_slice(g):
    x = some(g, ranks=range(1, 7))
    axes, dtype = some_axes(g, x.ndim), g.pick("int64", "int64", "int32")
    far = np.iinfo(dtype).max
    steps = [g.pick(1, 1, 2, 3, -1, -2, -far) for _ in axes]
    starts = [g.pick(0, 0, 1, -2, -9) if step > 0 else g.pick(-1, -1, 2, far, -9) for step in steps]
    ends = [g.pick(far, far, -1, 3) if step > 0 else g.pick(-far, -far, far, 0, -3) for step in steps]
    move(
        g,
        "Slice",
        x,
        *(g.constant(indices, dtype) for indices in (starts, ends, axes, steps)[: g.pick(2, 3, 4, 4)]),
    )


@recipe(2)
def pad(g):
    x, mode = some(g, ranks=range(1, 5), empty=False), maybe(g, "constant", "edge", "reflect", "wrap")
    need(mode != "wrap" or g.opset >= 19)
    axes = maybe(g, some_axes(g, x.ndim)) if g.opset >= 18 else None
    amounts = []
    for axis in 2 * list(axes or range(x.ndim)):
        least = min(x.lengths[axis])
        most = {"reflect": least - 1, "wrap": least}.get(mode, 2)
        amounts.append(g.integer(-(least > 2 and mode not in ("reflect", "wrap")), min(most, 2)))
    fill = maybe(g, weight(g, [], x.dtype))
    move(g, "Pad", x, g.ints(amounts), fill, axes and g.ints(axes), mode=mode)


@recipe()
def trilu(g):
    x = some(g, ranks=range(2, 5))
    move(g, "Trilu", x, maybe(g, g.ints(g.integer(-2, 2)), computed_length(g)), upper=maybe(g, 0, 1))


@recipe()
def blocks(g):
    x = g.input([g.free["n"], g.pick(4, 8), g.free["h"], g.free["w"]], g.pick(*FLOATS))
    y = move(g, "DepthToSpace", x, blocksize=2, mode=maybe(g, "DCR", "CRD"))
    if g.chance():
        move(g, "SpaceToDepth", y, blocksize=2)
