"""Elementwise operators, reductions and products."""

import numpy as np
from onnx_builder import need, type_code

from onnx_recipes.parts import (
    TYPES,
    an_axis,
    maybe,
    move,
    partner,
    recipe,
    some,
    some_axes,
    weight,
    with_axes,
)


@recipe(12)
def smooth(g):
    names = """Exp Log Sqrt Reciprocal Sin Cos Tan Sinh Cosh Tanh Erf Sigmoid Softplus Softsign Mish HardSwish
        LeakyRelu Elu Celu Selu HardSigmoid Gelu"""
    name, x = g.pick(*names.split()), some(g, "f")
    if name in ("Log", "Sqrt", "Reciprocal"):
        x = g.node("Add", move(g, "Abs", x), g.constant(0.5, x.dtype))
    options = {attribute: maybe(g, 0.25, 1.0, 1.5) for attribute in ("alpha", "beta", "gamma")}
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
        need(
            all(
                np.all((array >= 0 if to.kind == "u" else array > -128) & (array < 128)) for array in x.arrays
            )
        )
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
    g.node(name, x, given, axis=axis if g.chance(0.8) else None, **{flag: maybe(g, 0, 1) for flag in flags})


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
