"""Operators that take or give indices."""

import numpy as np

from onnx_recipes.parts import an_axis, computed_length, length_of, maybe, move, recipe, some, vector, weight


@recipe()
def non_zero(g):
    g.node("NonZero", some(g, ranks=range(1, 5), exact=True))


@recipe(3)
def gather(g):
    x, name = some(g, ranks=range(1, 5), empty=False), g.pick("Gather", "Gather", "GatherElements")
    axis, dtype = an_axis(g, x.ndim), g.pick("int64", "int32")
    least = min(x.lengths[axis])
    lengths = g.pick([], [], [2], [g.free["n"], 2])
    if name == "GatherElements":
        lengths = [length if g.chance(0.8) else 1 for length in x.lengths]
        lengths[axis] = g.pick(1, 3, g.free["h"])
    if all(isinstance(length, int) for length in lengths) and g.chance(0.7):
        indices = g.constant(g.rng.integers(-least, least, lengths), dtype)
    else:
        indices = g.input(lengths, dtype, lambda shape, _: g.rng.integers(-least, least, shape))
    move(g, name, x, indices, axis=axis)


@recipe(2)
def by_places(g):
    x = some(g, ranks=range(1, 5), empty=False)
    least = np.array([min(length) for length in x.lengths[: g.integer(1, x.ndim)]])

    def places(rows):
        return g.input([*rows, len(least)], "int64", lambda shape, _: g.rng.integers(-least, least, shape))

    if g.chance():
        move(g, "GatherND", x, places(g.pick([], [3], [g.free["n"], 2])))
    else:
        move(g, "ScatterND", x, places([1]), g.input([1, *x.lengths[len(least) :]], x.dtype))


def _below(g, lengths, limit, wraps=False, dtype="int64"):
    return g.input(lengths, dtype, lambda shape, _: g.rng.integers(-limit * wraps, limit, shape))


@recipe(2)
def scatter_elements(g):
    x = some(g, "fi", range(1, 5), empty=False)
    axis, reduction = an_axis(g, x.ndim), maybe(g, "add", "mul", "max", "min") if g.opset >= 18 else None
    lengths = [length if g.chance(0.8) else 1 for length in x.lengths]
    # Only a reduction says what becomes of two updates to one place.
    lengths[axis] = g.pick(1, 3, g.free["h"]) if reduction else 1
    places = _below(g, lengths, min(x.lengths[axis]), True, g.pick("int64", "int32"))
    g.node("ScatterElements", x, places, g.input(lengths, x.dtype), axis=axis, reduction=reduction)


@recipe(4)
def cache_update(g):
    (batch, length, _), count, mode = g.free.values(), g.pick(1, 2), maybe(g, "linear", "circular")
    cache = g.input([batch, 2, tuple(size + 3 for size in length), 3], "float32")
    starts = maybe(g, _below(g, [batch], 30 if mode == "circular" else 3))
    move(g, "TensorScatter", cache, g.input([batch, 2, count, 3], "float32"), starts, mode=mode)


@recipe(3)
def by_values(g):
    x = some(g, "fi", range(1, 5), exact=True, empty=False)
    axis, name = an_axis(g, x.ndim), g.pick("TopK", "TopK", "Hardmax", "Compress", "Unique")
    if name == "TopK":
        count = g.pick(g.ints([1]), vector(g, g.node("Min", length_of(g, x, axis), g.ints(3))))
        move(g, name, x, count, axis=axis, largest=maybe(g, 0, 1), outputs=2)
    elif name == "Compress":
        move(g, name, x, g.input([g.pick(x.lengths[axis], g.free["h"])], "bool"), axis=axis)
    elif name == "Unique":
        move(g, name, x, axis=maybe(g, axis), sorted=maybe(g, 0, 1), outputs=4)
    else:
        move(g, name, x, axis=axis)


@recipe()
def one_hot(g):
    x = some(g, "i", range(4), empty=False)
    depth = g.pick(g.ints(4), computed_length(g))
    move(g, "OneHot", x, depth, g.constant([-1, 2], g.pick("float32", "int64")), axis=an_axis(g, x.ndim + 1))


@recipe()
def reverse_sequence(g):
    x, time = some(g, ranks=range(2, 5), empty=False), g.integer(0, 1)
    lengths = _below(g, [x.lengths[1 - time]], min(x.lengths[time]) + 1)
    move(g, "ReverseSequence", x, lengths, time_axis=time, batch_axis=1 - time)


@recipe(2)
def unpool(g):
    x, size = some(g, "f", [3, 4], exact=True, empty=False), g.pick(1, 2)
    window = {"kernel_shape": [size] * (x.ndim - 2), "strides": [size] * (x.ndim - 2)}
    move(g, "MaxUnpool", *move(g, "MaxPool", x, outputs=2, **window), g.node("Shape", x), **window)


@recipe()
def columns_to_image(g):
    (batch, height, width), block = g.free.values(), g.pick(1, 2, 3)
    x = g.input([batch, 2 * block, tuple(np.multiply(height, width).tolist())], "float32")
    size = g.node("Shape", g.input([height, tuple(size + block - 1 for size in width)], "bool"))
    g.node("Col2Im", x, size, g.ints([1, block]))


@recipe()
def suppression(g):
    (batch, count, classes), limit = g.free.values(), g.ints([g.pick(1, 3, 100)])
    # No two scores are equal, and no overlap is just at the threshold.
    boxes = g.input([batch, count, 4], "float32", lambda shape, _: g.rng.integers(1, 9, shape))
    scores = g.input([batch, classes, count], "float32", lambda shape, _: g.rng.random(shape))
    thresholds = g.constant([0.3141], "float32"), maybe(g, g.constant([0.5], "float32"))
    g.node("NonMaxSuppression", boxes, scores, limit, *thresholds, center_point_box=maybe(g, 0, 1))


@recipe(3)
def rotary(g):
    (batch, tokens, _), pairs = g.free.values(), g.pick(1, 2, 9)
    x = g.input([batch, 2, tokens, 2 * pairs + g.pick(0, 2)], "float32")
    angles = (weight(g, [13, pairs], "float32") for _ in "cs")
    options = {"interleaved": maybe(g, 0, 1), "rotary_embedding_dim": 2 * pairs}
    g.node("RotaryEmbedding", x, *angles, _below(g, [batch, tokens], 13), **options)


@recipe()
def loss(g):
    x = some(g, "f", range(2, 5), fixed=[1], empty=False)
    name = g.pick("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
    labels = _below(g, x.lengths[:1] + x.lengths[2:], x.fixed(1))
    shares = maybe(g, g.constant(g.rng.integers(1, 4, x.fixed(1)), x.dtype))
    g.node(name, x, labels, shares, reduction=maybe(g, "none", "sum"), ignore_index=maybe(g, 0))
