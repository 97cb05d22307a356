"""Convolutions, pools, norms and attention."""

from onnx_builder import need

from onnx_recipes.parts import an_axis, maybe, partner, recipe, some, some_axes, weight, windows, with_axes


@recipe(6)
def convolution(g):
    x, name = some(g, "f", [3, 4, 4], fixed=[1], empty=False), g.pick("Conv", "Conv", "ConvTranspose")
    channels, options = x.fixed(1), windows(g, x, True)
    group = g.pick(1, 1, channels, 2 - channels % 2)
    outputs = group * g.pick(1, 2, 5)
    shape = [outputs, channels // group] if name == "Conv" else [channels, outputs // group]
    if options["strides"] and "pads" in options:
        options["output_padding"] = maybe(g, [g.integer(0, step - 1) for step in options["strides"]])
    filters = weight(g, shape + options["kernel_shape"], x.dtype)
    y = g.node(name, x, filters, maybe(g, weight(g, [outputs], x.dtype)), group=group, **options)
    if g.chance(0.4):
        y = _batch_norm(g, y, 0)
    if g.chance(0.3):
        y = g.node("Add", y, partner(g, y))
    if g.chance():
        g.node(g.pick("Relu", "LeakyRelu", "Sigmoid"), y)


@recipe(4)
def pool(g):
    x = some(g, "f", [3, 4, 4], empty=False)
    name = g.pick("MaxPool", "MaxPool", "AveragePool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
    options = windows(g, x, False)
    g.node(name, x, ceil_mode=maybe(g, 0, 1), count_include_pad=maybe(g, 0, 1), **options)


def _batch_norm(g, x, training):
    channels = [x.fixed(1) if x.ndim > 1 else 1]
    spread = g.constant(abs(g.random(channels, x.dtype)) + 0.5, x.dtype)
    options = {"epsilon": maybe(g, 0.0, 0.1), "training_mode": training, "momentum": maybe(g, 0.5)}
    parameters = [weight(g, channels, x.dtype) for _ in range(3)]
    return g.node("BatchNormalization", x, *parameters, spread, outputs=1 + 2 * training, **options)


@recipe(2)
def batch_norm(g):
    x = some(g, "f", [1], empty=False) if g.chance(0.1) else some(g, "f", range(2, 6), fixed=[1], empty=False)
    _batch_norm(g, x, int(g.opset >= 14 and g.chance(0.3)))


@recipe(2)
def channel_norm(g):
    x = some(g, "f", range(3, 6), fixed=[1], empty=False)
    name, groups = g.pick("InstanceNormalization", "GroupNormalization"), g.pick(1, 2, x.fixed(1))
    shape = [groups if name.startswith("Group") and g.opset < 21 else x.fixed(1)]
    g.node(name, x, *(weight(g, shape, x.dtype) for _ in "sb"), num_groups=groups, epsilon=g.pick(0.01, 0.1))


@recipe(3)
def layer_norm(g):
    x, name = some(g, "f", range(1, 5), empty=False), g.pick("LayerNormalization", "RMSNormalization")
    axis, layer = g.pick(-1, an_axis(g, x.ndim)), name.startswith("Layer")
    free = any(len(set(length)) > 1 for length in x.lengths[axis:])
    scale, bias = (
        g.input(x.lengths[axis:], x.dtype) if free else weight(g, x.arrays[0].shape[axis:], x.dtype)
        for _ in "sb"
    )
    outputs = g.pick(1, 1, 3) if layer else 1
    g.node(name, x, scale, maybe(g, bias) if layer else None, axis=axis, epsilon=0.01, outputs=outputs)


@recipe(3)
def written_out(g):
    """The forms that the rules fuse."""
    x, way = some(g, "f", range(1, 5), empty=False), g.pick("layer", "rms", "gelu", "silu", "softmax")
    axes = g.pick([-1], some_axes(g, x.ndim))

    def number(value):
        return g.constant(value, x.dtype)

    if way == "gelu":
        half = g.node("Add", g.node("Erf", g.node("Div", x, number(2**0.5))), number(1))
        g.node("Mul", g.node("Mul", x, half), number(0.5))
    elif way == "silu":
        g.node("Mul", x, g.node("Sigmoid", x))
    elif way == "softmax":
        powers = g.node("Exp", g.node("Sub", x, with_axes(g, "ReduceMax", x, axes)))
        g.node("Div", powers, with_axes(g, "ReduceSum", powers, axes))
    else:
        x = g.node("Sub", x, with_axes(g, "ReduceMean", x, axes)) if way == "layer" else x
        spread = with_axes(g, "ReduceMean", g.node("Pow", x, number(2)), axes)
        y = g.node("Div", x, g.node("Sqrt", g.node("Add", spread, number(0.1))))
        g.node("Add", g.node("Mul", y, partner(g, y)), partner(g, y))


@recipe(2)
def attention(g):
    need(g.opset >= 23)
    (batch, queries, keys), shared, dtype = g.free.values(), g.pick(1, 2), g.pick("float32", "float16")
    options = {"is_causal": maybe(g, 0, 1), "scale": maybe(g, 0.25)}
    if g.chance():
        shapes = [batch, 2, queries, 4], [batch, shared, keys, 4], [batch, shared, keys, 3]
    else:
        shapes = [batch, queries, 8], [batch, keys, 4 * shared], [batch, keys, 3 * shared]
        options |= {"q_num_heads": 2, "kv_num_heads": shared}
    mask = g.input([queries, keys], g.pick(dtype, "bool")) if g.chance() else None
    g.node("Attention", *(g.input(shape, dtype) for shape in shapes), mask, **options)
