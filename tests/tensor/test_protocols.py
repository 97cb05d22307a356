"""Tensors beside other libraries' types, and gradients that could get lost on the way."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from arrays import BFLOAT16, assert_same_bits, normal

import fastnorm as fn
from fastnorm import nn

X = normal((3, 4))


def test_gradients_from_many_threads_all_add_up():
    w = fn.Tensor(np.ones(200_000, np.float32), requires_grad=True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: w.sum().backward(), range(800)))
    assert np.all(w.grad.numpy() == 800)


def test_the_gradient_of_a_broadcast_number_is_a_whole_tensor():
    w = fn.Tensor(np.float32(2), requires_grad=True)
    (w * np.ones(3, np.float32)).sum().backward()
    assert_same_bits(w.grad.numpy(), np.array(3, np.float32))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "convert",
    [
        scipy.special.logsumexp,
        np.asarray,
        np.from_dlpack,
        lambda t: np.mean([t, t]),
        lambda t: math.exp(t.sum()),
        lambda t: X.copy().__setitem__(..., t),
    ],
)
def test_a_conversion_is_refused_if_it_would_drop_a_gradient(convert):
    t = fn.Tensor(X, requires_grad=True) * 2
    with pytest.raises(TypeError, match="no gradient would pass"):
        convert(t)
    convert(t.detach())
    convert(t.numpy())
    with fn.no_grad():
        convert(t)


@pytest.mark.filterwarnings("error")
def test_what_takes_values_on_purpose_is_quiet():
    layer = nn.Conv2d(1, 1, 1)
    layer.load_state_dict(dict(layer.named_parameters()))
    fn.PreparedConv2d(layer.weight, layer.bias)
    layer.bias.grad = layer.bias
    (layer.bias * 2).backward(layer.bias)
    assert layer.bias.grad.item() == pytest.approx(3 * layer.bias.item())


def test_a_loss_may_be_read_with_float_and_after_backward_in_any_way():
    loss = fn.Tensor(np.float32([1, 2]), requires_grad=True).sum()
    assert float(loss) == 3
    loss.backward()
    assert math.sqrt(loss) == math.sqrt(3) and np.mean([loss, loss]) == 3


def test_bfloat16_passes_through_dlpack():
    t = fn.Tensor(X.astype(BFLOAT16))
    exporter = type("Exporter", (), {"__dlpack__": t.__dlpack__, "__dlpack_device__": t.__dlpack_device__})
    assert_same_bits(fn.Tensor(exporter()).numpy(), t.numpy())


class OptsOut:
    __array_ufunc__ = None

    def __radd__(self, other):
        return "reflected"

    __rmatmul__ = __gt__ = __eq__ = __rpow__ = __radd__


class Overrides:
    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        return ufunc.__name__

    def __array_function__(self, function, types, arguments, keywords):
        return function.__name__


@pytest.mark.parametrize("wrap", [lambda f: lambda x: f(fn.Tensor(x)), fn.compile], ids=["Tensor", "traced"])
class TestLikeAnArray:
    def test_other_types_get_their_turn(self, wrap):
        def function(x):
            out, over = OptsOut(), Overrides()
            reflected = [x + out, x @ out, x < out, x == out, x**out]
            return *reflected, x * over, over - x, np.add(x, over), np.concatenate([x, over])

        assert wrap(function)(X) == function(X)
        with pytest.raises(TypeError):
            wrap(lambda x: (x * 1).__iadd__(OptsOut()))(X)

    @pytest.mark.parametrize(
        "function",
        [
            lambda x: x.clip(0, 256),
            lambda x: np.clip(x, -1, 300),
            lambda x: x.clip(-1, 7.5),
            lambda x: np.take(x, True),
            lambda x: np.take(x, [True, False], 1),
            lambda x: x[type("Index", (), {"__index__": lambda _: 1})()],
            lambda x: x[
                type("Like", (), {"dtype": "long", "__array__": lambda *_, **__: np.array([2, 0])})()
            ],
        ],
    )
    def test_corners_of_numpy(self, wrap, function):
        x = np.arange(12, dtype=np.uint8).reshape(3, 4)
        assert_same_bits(np.asarray(wrap(function)(x)), np.asarray(function(x)))

    def test_pad_takes_a_dict(self, wrap):
        assert_same_bits(np.asarray(wrap(lambda x: np.pad(x, {-1: (1, 2)}))(X)), np.pad(X, [(0, 0), (1, 2)]))


def test_a_sparse_array_gets_its_turn():
    assert np.array_equal(fn.Tensor(X) @ scipy.sparse.csr_array(np.eye(4)), X)
