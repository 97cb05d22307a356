"""einsum, cumsum, triangles and constant tables in compiled code."""

import numpy as np
import pytest
from arrays import assert_same_bits, assert_within, normal
from plans import steps

import fastnorm as fn

X, IDS = normal((5, 5)) * 9, np.array([[4, 0], [-1, 2]])


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint32, np.float16, np.float32])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.einsum("ij,jk", x, x, optimize=True),
        lambda x: np.einsum("ii", x),
        lambda x: np.einsum("ij->ji", x),
        lambda x: np.einsum("i...,->...", x, 2),
        lambda x: np.einsum(x, [0, 27], x[0], [27], [0]),
        np.cumsum,
        lambda x: x.cumsum(-1, np.float64),
        lambda x: x[0, 0].cumsum(),
        lambda x: np.triu(x[1:], -1),
        lambda x: np.tril(x[0], k=1),
    ],
)
def test_numpys_answers_and_dtypes(function, dtype):
    x = (abs(X) * (X > 0)).astype(dtype)
    expected = np.asarray(function(x))
    for same in (fn.compile(function, True)(x), function(fn.Tensor(x))):
        assert_same_bits(np.asarray(same), expected)
    found = np.asarray(fn.compile(function)(x))
    assert found.dtype == expected.dtype
    assert_within(found, expected.astype(float), (found.dtype.kind == "f") * 4e-3 * expected.astype(float))


def test_einsum_with_constant_weights_is_no_numpy_step():
    text = fn.compile(lambda x: np.cumsum(np.einsum("bi,oi->bo", x, X), 1)).explain(X)
    assert "in NumPy" not in text and steps(text)[-1] == "cumsum"


@pytest.mark.parametrize("equation", ["ij,jk->l", "ij,jk->ii", "i,jk", "ij", "i.j,jk", "i...,jk->j"])
def test_a_wrong_equation(equation):
    with pytest.raises(ValueError, match=r"einsum|does not fit"):
        fn.compile(lambda x: np.einsum(equation, x, x))(X)


def test_a_table_indexed_by_traced_ids_names_the_way_round():
    for function in (lambda ids: X[ids], lambda ids: X[:, ids[0, 0]], lambda ids: np.take(X, ids, 0)):
        with pytest.raises(TypeError, match=r"np.asarray\(table, like=ids\)\[ids\]"):
            fn.compile(function)(IDS)
    assert_same_bits(fn.compile(lambda ids: np.asarray(X, like=ids)[ids])(IDS), X[IDS])


def test_asarray_names_the_way_round():
    with pytest.raises(TypeError, match=r"np.asarray\(x, like=x\)"):
        fn.compile(lambda x: np.asarray(x))(X)
    assert_same_bits(fn.compile(lambda x: np.asarray(x, float, like=x))(X), X.astype(float))


def test_numpy_still_does_a_tensors_complex_sums():
    for function in (lambda x: np.einsum("ij,jk", x, X * 1j), lambda x: np.cumsum(x, dtype=complex)):
        np.testing.assert_array_equal(function(fn.Tensor(X)), function(X))
