"""A large Tensor's padding, taking, slicing, products and tabulated functions."""

import numpy as np
import pytest
from arrays import BFLOAT16, DTYPES, FLOAT16, FLOAT32, FLOAT64, assert_same_bits, each_layout, normal
from cases import each_isa
from scipy import special

import fastnorm as fn
from fastnorm.operators.padding import PAD_AT_ONCE
from fastnorm.operators.shapes import TAKE

SHAPE = (3, 12, 64, 61)
WIDTHS = (0, 0), (2, 0), (0, 3), (5, 4)
MOVES = {
    **{
        mode: (PAD_AT_ONCE, lambda a, mode=mode: np.pad(a, WIDTHS, mode))
        for mode in ("constant", "edge", "reflect", "symmetric", "wrap")
    },
    "take planes": (TAKE, lambda a: np.take(a, np.int8([[2, -1], [0, 2]]), 0)),
    "take rows": (TAKE, lambda a: np.take(a, np.arange(-60, 60, 3)[::-1], 2)),
    "take columns": (TAKE, lambda a: np.take(a, np.arange(-61, 61, dtype=np.int32) // 2, -1)),
    "take elements": (TAKE, lambda a: np.take(a, np.arange(-70000, 70000)[::-2])),
}


@pytest.mark.parametrize("name", MOVES)
@each_layout
def test_moves_and_their_gradients(name, layout):
    operator, move = MOVES[name]
    for dtype in DTYPES:
        x = layout(normal(SHAPE, dtype))
        assert_same_bits(move(fn.Tensor(x)).numpy(), move(x), dtype)
    tensor = fn.Tensor(layout(normal(SHAPE)), requires_grad=True)
    moved = move(tensor)
    assert moved._source[0].operator is operator
    grad, places = normal(moved.shape, seed="grad"), move(np.arange(1, tensor.size + 1).reshape(SHAPE))
    moved.backward(grad)
    expected = np.bincount(places.ravel(), grad.ravel(), tensor.size + 1)[1:].reshape(SHAPE)
    np.testing.assert_allclose(tensor.grad.numpy(), expected, atol=1e-5)


@pytest.mark.parametrize("wrong", [61, -62])
def test_taking_out_of_range(wrong):
    with pytest.raises(IndexError, match=f"index {wrong} is out of bounds for axis 3"):
        np.take(fn.Tensor(normal(SHAPE)), [*range(60), wrong], 3)


@pytest.mark.parametrize("shape", [(4, 5), (300, 700)], ids=str)
def test_gradients_of_slices_add_up_and_spoil_no_other(shape):
    x, y = (fn.Tensor(normal(shape), requires_grad=True) for _ in "xy")
    # The sum hands one array to both as their gradient.
    (x[1:].sum() + x[:, ::2].sum() + x[0, 1] + ((x + y) * 2).sum()).backward()
    expected = np.full(shape, 2.0)
    for key in (np.s_[1:], np.s_[:, ::2], np.s_[0, 1]):
        expected[key] += 1
    assert (x.grad.numpy() == expected).all() and (y.grad.numpy() == 2).all()


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_products(dtype, axis):
    x = 1 + normal((301, 523), dtype) / 100
    x[::7, ::5] *= -1
    # In their own order these stay in range, but every other one would not.
    x[5, :512], x[7, 3] = np.tile([1e30, 1e-30], 256), axis is None
    for _ in each_isa():
        expected = x.astype(np.longdouble).prod(axis)
        np.testing.assert_allclose(fn.Tensor(x).prod(axis), expected, 1e-7 if dtype == FLOAT32 else 1e-12)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("ufunc", [np.sin, np.cos, special.erf], ids=lambda ufunc: ufunc.__name__)
@np.errstate(all="ignore")
def test_a_table_has_the_kernels_results(ufunc, dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)[::-1]
    found = ufunc(fn.Tensor(np.tile(every, (5, 1)).T)).numpy()
    np.testing.assert_array_equal(found[:, 4].astype(float), ufunc(fn.Tensor(every)).numpy().astype(float))


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@np.errstate(all="ignore")
def test_bounds_on_every_half_value(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    for call in (
        lambda a: a.clip(-1, 2),
        lambda a: np.maximum(0.5, a),
        lambda a: np.minimum(a, a[::-1].copy()),
    ):
        np.testing.assert_array_equal(call(fn.Tensor(every)).numpy().astype(float), call(every.astype(float)))
