"""Random ONNX graphs. Each recipe adds a node or a few to a Builder, or raises Unfit."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx_builder import Builder, need, type_code

OPSETS = range(11, 25)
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

    def fits(one):
        return (
            one.dtype.kind in kinds
            and one.ndim in ranks
            and not (exact and one.tolerance)
            and all(len(set(one.lengths[axis])) == 1 for axis in fixed)
            and (empty or all(array.size for array in one.arrays))
        )

    found = list(filter(fits, g.values))[-3:]
    if found and g.chance(0.85):
        return g.pick(*found)
    rank = g.pick(*(one for one in ranks if one <= 4))
    lengths = [g.pick(*g.free.values(), 1, 2, 3, 4) for _ in range(rank)]
    for axis in fixed:
        lengths[axis] = g.pick(1, 2, 3, 4, 4, 6, 8, 18)
    return g.input(lengths, g.pick(*(one for one in TYPES if np.dtype(one).kind in kinds)))


def partner(g, x, dtype=None, exact=False):
    """A value that broadcasts to x's shape."""
    dtype = dtype or x.dtype
    alike = [
        one
        for one in g.values + g.inputs
        if one.dtype == dtype and one.lengths == x.lengths and not (exact and one.tolerance)
    ]
    if alike and g.chance(0.4):
        return g.pick(*alike)
    lengths = [one if g.chance(0.7) else (1,) * len(one) for one in x.lengths[g.integer(0, x.ndim) :]]
    if g.chance():
        return g.input(lengths, dtype)
    return weight(g, [one[0] if len(set(one)) == 1 else 1 for one in lengths], dtype, 0)


def weight(g, shape, dtype, as_input=0.15):
    return g.input(shape, dtype) if g.chance(as_input) else g.constant(g.random(shape, dtype))


def maybe(g, *options):
    return g.pick(None, *options)


def an_axis(g, rank):
    need(rank)
    return g.integer(-rank, rank - 1)


def some_axes(g, rank):
    need(rank)
    return [int(one) - rank * g.chance(0.3) for one in g.rng.permutation(rank)[: g.integer(1, rank)]]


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
    parts = [g.ints([one]) if isinstance(one, int) else unsqueezed(g, one, [0]) for one in parts]
    return g.node("Concat", *parts, axis=0)


@recipe(12)
def smooth(g):
    names = """Exp Log Sqrt Reciprocal Sin Cos Tan Sinh Cosh Tanh Erf Sigmoid Softplus Softsign Mish HardSwish
        LeakyRelu Elu Celu Selu HardSigmoid Gelu"""
    name, x = g.pick(*names.split()), some(g, "f")
    if name in ("Log", "Sqrt", "Reciprocal"):
        x = g.node("Add", move(g, "Abs", x), g.constant(0.5, x.dtype))
    options = {one: maybe(g, 0.25, 1.0, 1.5) for one in ("alpha", "beta", "gamma")}
    g.node(name, x, approximate=maybe(g, "none", "tanh"), **options)


@recipe(4)
def swish(g):
    """Only the last opset has it, so it needs more tries."""
    g.node("Swish", some(g, "f"), alpha=maybe(g, 1.0, 1.5))


@recipe(2)
def piecewise(g):
    name = g.pick("Abs", "Neg", "Relu", "Identity", "Dropout", "Clip", "Clip")
    x = some(g, "fiu")
    bounds = [maybe(g, g.constant(g.random((), x.dtype))) for _ in range(2 * (name == "Clip"))]
    move(g, name, x, *bounds)


@recipe(4)
def stepped(g):
    name = g.pick("Floor", "Ceil", "Round", "Sign", "ThresholdedRelu", "IsNaN", "IsInf")
    x = some(g, "fiu" if name == "Sign" else "f", exact=True)
    move(g, name, x, alpha=maybe(g, 0.5), detect_negative=maybe(g, 0), detect_positive=maybe(g, 0))


@recipe(5)
def arithmetic(g):
    name, x = g.pick(*"Add Add Sub Mul Mul Max Min Sum Mean PRelu".split()), some(g, "fiu")
    count = g.integer(0, 2) if name in ("Max", "Min", "Sum", "Mean") else 1
    terms = [x, *(partner(g, x) for _ in range(count))]
    g.node(name, *(terms[::-1] if g.chance(0.3) and name != "PRelu" else terms))


@recipe(2)
def division(g):
    name = g.pick("Div", "Mod")
    x = some(g, "fiu", exact=name == "Mod")

    def divisors(shape, dtype):
        found = g.random(shape, dtype)
        return np.where(found == 0, 3, found)

    by = (
        g.input(x.lengths[-1:], x.dtype, divisors)
        if g.chance()
        else g.constant(divisors((), x.dtype), x.dtype)
    )
    g.node(name, x, by, fmod=1 if x.dtype.kind == "f" else maybe(g, 0, 1))


@recipe(2)
def power(g):
    x, dtype = some(g, "fi"), g.pick("float32", "float64", "int32", "int64", None)
    if g.chance():
        g.node("Pow", x, g.constant(g.pick(2, 3, 1, 0, 0.5, -1, -2), dtype or x.dtype))
    else:
        g.node(
            "Pow", x, g.input(x.lengths[-1:], dtype or x.dtype, lambda shape, _: g.rng.integers(0, 4, shape))
        )


@recipe(3)
def comparison(g):
    x = some(g, "fiu", exact=True)
    name = g.pick("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
    mask = g.node(name, x, partner(g, x, exact=True))
    if g.chance():
        move(g, "Where", mask, partner(g, x), partner(g, x))


@recipe(2)
def logic(g):
    x, name = some(g, "b"), g.pick("And", "Or", "Xor", "Not")
    g.node(name, x, None if name == "Not" else partner(g, x))


@recipe(2)
def cast(g):
    to = np.dtype(g.pick(*TYPES))
    x = some(g, exact=to.kind != "f")
    # A float that an integer type cannot hold has no defined result.
    if x.dtype.kind == "f" and to.kind in "iu":
        need(all(np.all((one >= 0 if to.kind == "u" else one > -128) & (one < 128)) for one in x.arrays))
    g.node("Cast", x, to=type_code(to)) if g.chance(0.7) else g.node("CastLike", x, g.constant(0, to))


@recipe(8)
def reduction(g):
    name = g.pick(*"Sum Mean Prod Max Min L1 L2 SumSquare LogSum LogSumExp".split())
    x = some(g, "f" if "Log" in name else "fi", empty=name in ("Sum", "L1", "SumSquare", "Prod"))
    if name == "LogSum":
        x = g.node("Exp", x)
    axes = some_axes(g, x.ndim) if g.chance(0.8) else None
    with_axes(g, f"Reduce{name}", x, axes, keepdims=maybe(g, 0, 1), noop_with_empty_axes=maybe(g, 0, 1))


@recipe(3)
def along_an_axis(g):
    name = g.pick("Softmax", "LogSoftmax", "ArgMax", "ArgMin", "CumSum")
    x = some(g, "f" if "max" in name else "fiu", range(1, 7), exact="Arg" in name, empty=False)
    axis, flags = an_axis(g, x.ndim), ("keepdims", "select_last_index", "exclusive", "reverse")
    given = g.constant(axis, g.pick("int32", "int64")) if name == "CumSum" else None
    g.node(name, x, given, axis=axis if g.chance(0.8) else None, **{one: maybe(g, 0, 1) for one in flags})


@recipe(2)
def matmul(g):
    x, columns = some(g, "fi", range(1, 5), empty=False), g.pick(1, 3, 17)
    if g.chance(0.3) and x.ndim > 1:
        g.node("MatMul", x, move(g, "Transpose", x, perm=[*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]))
    elif len(set(x.lengths[-1])) > 1:
        g.node("MatMul", x, g.input([x.lengths[-1], *[g.free["w"]] * g.chance(0.8)], x.dtype))
    else:
        y = g.node("MatMul", x, weight(g, [x.fixed(-1), columns], x.dtype))
        g.node("Add", y, weight(g, [columns], x.dtype))


@recipe()
def gemm(g):
    flip_a, flip_b, columns = g.integer(0, 1), g.integer(0, 1), g.integer(1, 5)
    x = some(g, "f", [2], fixed=[1 - flip_a], empty=False)
    b = weight(g, [x.fixed(1 - flip_a), columns][:: 1 - 2 * flip_b], x.dtype)
    c = maybe(g, weight(g, g.pick([], [columns], [1, columns]), x.dtype))
    g.node("Gemm", x, b, c, transA=flip_a, transB=flip_b, alpha=maybe(g, 0.5), beta=maybe(g, 0.0, 2.0))


@recipe()
def einsum(g):
    x = some(g, "f", [2, 3], empty=False)
    equations = {
        2: ["ij,kj->ik", "ij,ij->i", "ij,ij", "ij,ik->kj", "ij->ji"],
        3: ["bij,bkj->bik", "...ij,...kj->...ki", "bij,bij->j", "b...->b...", "abc->ca"],
    }
    equation = g.pick(*equations[x.ndim])
    g.node("Einsum", x, g.input(x.lengths, x.dtype) if "," in equation else None, equation=equation)


@recipe(4)
def rearrangement(g):
    x, name = some(g), g.pick("Transpose", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Tile", "Size")
    if name == "Squeeze":
        ones = [axis for axis, one in enumerate(x.lengths) if set(one) == {1}]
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
    steps, far = [g.pick(1, 1, 2, 3, -1, -2) for _ in axes], np.iinfo(dtype).max
    starts = [g.pick(0, 0, 1, -2, -9) if step > 0 else g.pick(-1, -1, 2, far, -9) for step in steps]
    ends = [g.pick(far, far, -1, 3) if step > 0 else g.pick(-far, -far, 0, -3) for step in steps]
    move(
        g, "Slice", x, *(g.constant(one, dtype) for one in (starts, ends, axes, steps)[: g.pick(2, 3, 4, 4)])
    )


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
        lengths = [one if g.chance(0.8) else 1 for one in x.lengths]
        lengths[axis] = g.pick(1, 3, g.free["h"])
    if all(isinstance(one, int) for one in lengths) and g.chance(0.7):
        indices = g.constant(g.rng.integers(-least, least, lengths), dtype)
    else:
        indices = g.input(lengths, dtype, lambda shape, _: g.rng.integers(-least, least, shape))
    move(g, name, x, indices, axis=axis)


@recipe(2)
def by_places(g):
    x = some(g, ranks=range(1, 5), empty=False)
    least = np.array([min(one) for one in x.lengths[: g.integer(1, x.ndim)]])

    def places(rows):
        return g.input([*rows, len(least)], "int64", lambda shape, _: g.rng.integers(-least, least, shape))

    if g.chance():
        move(g, "GatherND", x, places(g.pick([], [3], [g.free["n"], 2])))
    else:
        move(g, "ScatterND", x, places([1]), g.input([1, *x.lengths[len(least) :]], x.dtype))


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
    length, zero, one = length_of(g, x, axis), g.ints(0), g.ints(1)
    way = g.pick("gather", "backwards", "mask", "table", "typed")
    if way == "backwards":
        places = g.node("Range", g.node("Sub", length, one), g.ints(-1), g.ints(g.pick(-1, -2)))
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


@recipe(2)
def branch(g):
    x = some(g, "fi", range(1, 5))
    on_length = g.node(g.pick("Equal", "Greater"), length_of(g, x, an_axis(g, x.ndim)), g.ints(g.pick(1, 3)))

    def body(name, operator, *inputs):
        name = f"{on_length.name} {name}"
        output = helper.make_tensor_value_info(name, type_code(x.dtype), None)
        return helper.make_graph([helper.make_node(operator, inputs, [name])], name, [], [output])

    branches = {
        "then_branch": body("then", "Neg", x.name),
        "else_branch": body("else", "Add", x.name, x.name),
    }
    g.node("If", g.pick(on_length, on_length, g.input([], "bool")), reads=[x], **branches)


def _windows(g, x, dilated):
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


@recipe(6)
def convolution(g):
    x, name = some(g, "f", [3, 4, 4], fixed=[1], empty=False), g.pick("Conv", "Conv", "ConvTranspose")
    channels, options = x.fixed(1), _windows(g, x, True)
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
    g.node(name, x, ceil_mode=maybe(g, 0, 1), count_include_pad=maybe(g, 0, 1), **_windows(g, x, False))


@recipe(4)
def resize(g):
    x, mode = some(g, "f", [4, 4, 3, 2], empty=False), g.pick("nearest", "linear")
    modes = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
    options = {
        "mode": mode,
        "coordinate_transformation_mode": maybe(g, *modes, *["half_pixel_symmetric"] * (g.opset >= 19)),
        "nearest_mode": maybe(g, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
    }
    nothing = g.constant([], "float32") if g.opset < 13 else None
    if g.chance():
        # With a scale of 2 or more, the shape changes: ONNX Runtime would otherwise copy.
        scales = [g.pick(0.5, 0.75, 1, 1.5, 2), g.pick(2, 2.5, 3)][:: g.pick(1, -1)]
        g.node("Resize", x, nothing, g.constant([1] * (x.ndim - 2) + scales, "float32"), **options)
    else:
        front = g.node("Slice", g.node("Shape", x), g.ints([0]), g.ints([-2]))
        plane = vector(g, *(g.pick(g.integer(1, 9), computed_length(g, x, axis)) for axis in (-2, -1)))
        g.node("Resize", x, nothing, nothing, g.node("Concat", front, plane, axis=0), **options)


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
    free = any(len(set(one)) > 1 for one in x.lengths[axis:])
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


@recipe()
def lstm(g):
    x, direction = some(g, "f", [3], fixed=[2], empty=False), maybe(g, "forward", "reverse", "bidirectional")
    ways, size, dtype = 1 + (direction == "bidirectional"), g.integer(1, 3), x.dtype
    need(max(x.lengths[0]) <= 13)
    weights = [weight(g, [ways, 4 * size, columns], dtype) for columns in (x.fixed(2), size)]
    longest = min(x.lengths[0])
    optional = [
        lambda: weight(g, [ways, 8 * size], dtype),
        lambda: g.input([x.lengths[1]], "int32", lambda shape, _: g.rng.integers(1, longest + 1, shape)),
        *[lambda: g.input([ways, x.lengths[1], size], dtype)] * 2,
        lambda: weight(g, [ways, 3 * size], dtype),
    ]
    others = [make() if g.chance() else None for make in optional]
    g.node("LSTM", x, *weights, *others, hidden_size=size, direction=direction, outputs=g.integer(1, 3))


def random_graph(seed):
    rng = np.random.default_rng(seed)
    builder = Builder(rng, int(rng.choice([*OPSETS, 23, 24])))
    wanted = builder.integer(2, 7)
    while wanted:
        wanted -= builder.attempt(builder.pick(*RECIPES))
    return builder
