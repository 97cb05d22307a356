"""Matrix products and linear layers, by each method and on any number of threads."""

import itertools
import operator
import weakref

import numpy as np
import pytest
from arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, assert_same_bits, assert_within, last_place, normal
from cases import each_isa

import fastnorm as fn
from fastnorm.executor.queue import NOW
from fastnorm.launch.matmul.packing import pack_weights
from fastnorm.launch.matmul.products import linear, matmul, matmul_job

RELU = (1, 0.0)
# Either side of the few rows, a vector, a panel, a block of rows and a slab of terms.
SIZES = [
    *itertools.product((1, 2, 3, 4, 5, 13), (1, 7, 40), (1, 3, 17, 150)),
    (1, 2100, 70),
    (3, 2100, 9),
    (1, 300, 4200),
    (4, 20, 1100),
    (197, 512, 300),
    (251, 259, 33),
    (300, 33, 1),
]


def laid_out(x):
    yield x
    yield np.ascontiguousarray(x.mT).mT
    yield np.repeat(x[..., ::-1, :], 2, -1)[..., ::-1, ::2]


def assert_product(found, a, b, label="", finish=lambda exact: exact):
    a, b = a.astype(float), b.astype(float)
    exact, epsilon = finish(a @ b), 2.0**-52 if found.dtype == FLOAT64 else 2.0**-23
    assert found.shape == exact.shape
    assert_within(
        found, exact, 8 * epsilon * (np.abs(a) @ np.abs(b) + 2) + last_place(exact, found.dtype), label
    )


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_any_strides(dtype):
    for rows, depth, columns in SIZES:
        a, b = normal((rows, depth), dtype), normal((depth, columns), dtype, "b")
        outs = laid_out(np.empty((rows, columns), dtype))
        pairs = list(itertools.product(laid_out(a), laid_out(b)))
        for name, left, right in ((name, *pair) for name in each_isa() for pair in pairs):
            assert_product(matmul(left, right), a, b, (name, a.shape, left.strides, b.shape, right.strides))
        for out in outs:
            assert_product(matmul(a, b, out), a, b, out.strides)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((9,), (9,)),
        ((9,), (2, 9, 5)),
        ((2, 3, 9), (9,)),
        ((2, 1, 6, 9), (3, 9, 5)),
        ((2, 3, 4, 1, 9), (2, 3, 1, 9, 20)),
        ((7, 1, 9), (9, 20)),
        ((6, 9), (2, 1, 2, 1, 3, 9, 5)),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16], ids=str)
def test_batch_axes_broadcast(left, right, dtype):
    a, b = normal(left, dtype), normal(right, dtype, "b")
    shape = np.matmul(np.zeros(left), np.zeros(right)).shape
    for order in itertools.islice(itertools.permutations(range(len(shape))), 24):
        out = NOW.empty(shape, dtype, order)
        matmul_job(NOW, a, b, out)
        assert_product(out, a, b, order)


def test_out_may_be_a_factor():
    a = normal((70, 70))
    out = a.copy()
    assert_product(matmul(out, out, out), a, a)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64, FLOAT16], ids=str)
def test_linear_with_bias_residual_and_activation(dtype):
    for rows, depth, columns in SIZES:
        x, weight = normal((rows, depth), dtype), normal((columns, depth), dtype, "weight")
        bias, residual = normal((columns,), dtype, "bias"), normal((rows, columns), dtype, "residual")
        added = residual.astype(float) + bias
        for name in each_isa():
            for given in (weight, *(pack_weights(view, bias, dtype) for view in laid_out(weight))):
                out = residual.copy()
                linear(NOW, x, given, bias, out, RELU, out)
                assert_product(out, x, weight.T, (name, x.shape), lambda y, z=added: np.maximum(y + z, 0))


def test_packed_weights_let_go_of_their_source():
    weight, bias = normal((8, 8)), normal((8,))
    packed, sources = pack_weights(weight, bias, FLOAT32), [weakref.ref(weight), weakref.ref(bias)]
    del weight, bias
    assert packed and [source() for source in sources] == [None, None]


@pytest.mark.parametrize("sizes", [(1, 700, 2000), (3, 700, 2000), (197, 512, 330), (50, 300, 40)], ids=str)
def test_the_same_bits_on_any_number_of_threads(sizes):
    rows, depth, columns = sizes
    x, weight = normal((rows, depth)), normal((columns, depth), seed="weight")

    def results(threads):
        fn.set_num_threads(threads)
        out = NOW.empty((rows, columns), FLOAT32)
        linear(NOW, x, pack_weights(weight, None, FLOAT32), None, None, RELU, out)
        return np.array([out, *(matmul(x, right) for right in laid_out(weight.T.copy()))])

    for threads in (2, 7, 16, 64):
        assert_same_bits(results(threads), results(1), threads)


@pytest.mark.parametrize(
    "types", [(FLOAT16, FLOAT16), (BFLOAT16, BFLOAT16), (FLOAT32, FLOAT16), (BFLOAT16, FLOAT32)], ids=str
)
def test_half_types_are_widened_as_they_are_read(types):
    for rows, depth, columns in [*SIZES[::5], (2, 2100, 40), (70, 300, 90)]:
        a, b = normal((rows, depth), types[0]), normal((depth, columns), types[1], "b")
        for name, left, right in (
            (name, *pair) for name in each_isa() for pair in zip(laid_out(a), laid_out(b))
        ):
            for dtype in set(types):
                out = NOW.empty((rows, columns), dtype)
                assert_product(matmul(left, right, out), a, b, (name, a.shape, left.strides, dtype))


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_every_half_value_passes_through_a_product(dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype).reshape(1, -1)
    with np.errstate(all="ignore"):
        expected = (values.astype(FLOAT32) * np.float32(0.75)).astype(dtype).astype(FLOAT32)
    for _ in each_isa():
        found = matmul(np.full((1, 1), 0.75, dtype), values, NOW.empty(values.shape, dtype))
        np.testing.assert_array_equal(found.astype(FLOAT32), expected)


PRODUCTS = {"@": operator.matmul, "dot": np.dot, "einsum": lambda a, b: np.einsum("ik,kj->ij", a, b)}


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64, FLOAT16], ids=str)
def test_a_large_tensor_product_is_the_kernels_and_an_arrays_is_numpys(product, dtype):
    a, b = normal((40, 700), dtype), normal((700, 50), dtype, "b")
    exact = fn.compile(product, exact=True)
    for function in (product, exact):
        assert_same_bits(function(a, b), product(a, b))
        for factors in ((fn.Tensor(a), fn.Tensor(b)), (a, fn.Tensor(b))):
            assert_same_bits(function(*factors).numpy(), matmul(a, b))


def test_a_large_tensor_product_in_place():
    a, b = normal((90, 700)), normal((700, 700), seed="b")

    def update(x):
        x = x + 0
        x @= b
        return x

    for function in (update, fn.compile(update, exact=True)):
        assert_same_bits(function(fn.Tensor(a)).numpy(), matmul(a, b))


@pytest.mark.parametrize("shapes", [((300, 200), (201, 300)), ((2, 300, 200), (3, 200, 300))], ids=str)
def test_large_tensors_that_do_not_fit_together(shapes):
    with pytest.raises(ValueError, match=r"mismatch|broadcast"):
        fn.Tensor(normal(shapes[0])) @ fn.Tensor(normal(shapes[1]))


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64, FLOAT16], ids=str)
@pytest.mark.parametrize("sizes", [(600, 270, 256), (701, 40, 203), (130, 300, 640)], ids=str)
def test_many_rows_share_their_packing_and_are_summed_in_the_result(sizes, dtype):
    rows, depth, columns = sizes
    x, weight = normal((rows, depth), dtype), normal((columns, depth), dtype, "weight")
    bias, room = normal((columns,), dtype, "bias"), np.full((rows + 1, columns + 5), 7, dtype)
    for name in each_isa():
        for left, right in ((x, weight), (x.T.copy().T, weight.T.copy().T)):
            out = room[:rows, :columns]
            linear(NOW, left, right, bias, None, RELU, out)
            assert_product(out, x, weight.T, name, lambda y: np.maximum(y + bias, 0))
            assert (room[rows] == 7).all() and (room[:, columns:] == 7).all()
            # Few rows go neither way.
            assert_same_bits(matmul(left, right.T)[:40], matmul(left[:40], right.T), name)
