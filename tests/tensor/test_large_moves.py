"""A large Tensor's padding, taking, slicing, products and tabulated functions."""

import numpy as np
import pytest
from arrays import BFLOAT16, DTYPES, FLOAT16, FLOAT32, FLOAT64, assert_same_bits, each_layout, normal
from cases import each_isa
from scipy import special

import fastnorm as fn
from fastnorm.operators.padding import PAD_AT_ONCE, keeps_order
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
    is_at_once = operator is TAKE or keeps_order(tensor.numpy(), name)
    assert (moved._source[0].operator is operator) == is_at_once
    assert is_at_once or not tensor.numpy().flags.c_contiguous
    grad, places = normal(moved.shape, seed="grad"), move(np.arange(1, tensor.size + 1).reshape(SHAPE))
    moved.backward(grad)
    expected = np.bincount(places.ravel(), grad.ravel(), tensor.size + 1)[1:].reshape(SHAPE)
    np.testing.assert_allclose(tensor.grad.numpy(), expected, atol=1e-5)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("widths", [2, ((0, 0), (1, 1), (0, 1))], ids=str)
def test_a_sum_of_padding_has_its_bits_when_compiled(mode, widths):
    def total(a):
        return np.pad(a, widths, mode).sum((0, 2))

    x = normal((20, 60, 61))
    for view in (x, x.T, x.transpose(1, 2, 0), x.swapaxes(0, 1), np.broadcast_to(x[:1], x.shape)):
        tensor = fn.Tensor(view)
        assert_same_bits(total(tensor).numpy(), fn.compile(total, exact=True)(tensor).numpy())


@pytest.mark.parametrize("dtype", [*DTYPES, np.dtype(np.int16), np.dtype(np.uint8)], ids=str)
@pytest.mark.parametrize("width", [1, 3, 8, 9])
def test_narrow_margins(dtype, width):
    x, widths = (normal((70, 71, 14)) * 20 % 100).astype(dtype), ((0, 0), (1, 0), (width, 2))
    for _ in each_isa():
        for mode in ("constant", "edge", "reflect", "wrap"):
            assert np.array_equal(np.pad(fn.Tensor(x), widths, mode).numpy(), np.pad(x, widths, mode))


def _extreme_terms(count):
    """Yields terms whose product stays in range in their own order, though that of some of them does not."""
    x = np.full(count, 2.0)
    x[0] = 0
    yield x
    x = np.full(count, 0.5)
    x[0] = -np.inf
    yield x
    for first, second in ((1e-300, 1e300), (1e300, 1e-300), (1e-300, 1e-20)):
        x = np.ones(count)
        x[0], x[-200], x[-100] = first, second, second if first * second > 0.5 else 1
        yield x
    # Every sixteenth term takes a lane through the subnormals, and back.
    x = np.ones(count)
    x[0:64:16], x[1:64:16] = [1e-161, 1e-161, 1e161, 1e161], [1e161, 1e161, 1e-161, 1e-161]
    yield x


@pytest.mark.parametrize("columns", [1, 3, 21])
@np.errstate(all="ignore")
def test_products_of_extreme_terms(columns):
    for terms in _extreme_terms(1 << 15):
        x, expected = np.repeat(terms[:, None], columns, 1), np.full(columns, terms.prod())
        for _ in each_isa():
            for view in (x, np.asfortranarray(x)):
                np.testing.assert_allclose(fn.Tensor(view).prod(0), expected, 1e-12, 1e-323)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_a_product_returns_from_beyond_the_range(dtype):
    x = np.repeat(np.array([2.0**-100, -(2.0**100)], dtype), 1 << 15)
    assert fn.Tensor(x).prod().item() == fn.Tensor(x[::-1]).prod().item() == 1
    assert (fn.Tensor(np.repeat(x[:, None], 19, 1)).prod(0).numpy() == 1).all()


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
