"""The shortcuts for small Tensors give what the operators do."""

import pickle

import numpy as np
import pytest

import fastnorm as fn
from fastnorm.operand.syntax import Operand

EXPRESSIONS = """
x + y; y - x; 2 - x; x * 0.5; 1 / x; x / y[0]; x @ y.T; -x; abs(x); x.sqrt(); x.exp(); x.log();
x.tanh(); x ** 2; x.sum(); x.sum(-1); x.mean(); x.mean(0); x.max(1); x.min(); x[0].sum(0); x.sum().sum();
x[1]; x[1, 2]; x[None, :, 1::2]; x.reshape(-1); x.reshape((5, 3)); x.T; x.T.reshape(15)"""


class General(fn.Tensor):
    """A Tensor that has only Operand's own methods."""

    __slots__ = ()

    def _apply(self, *arguments):
        result = super()._apply(*arguments)
        general = General(result)
        general._source = result._source
        return general


for name in (vars(fn.Tensor).keys() & vars(Operand).keys()) - {"__module__", "__doc__", "__slots__", "copy"}:
    if name not in ("__hash__", "__annotations__"):
        setattr(General, name, vars(Operand)[name])


@pytest.mark.parametrize("expression", [text.strip() for text in EXPRESSIONS.split(";")])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_a_shortcut_gives_the_values_and_gradients_of_its_operator(expression, dtype):
    arrays = np.random.default_rng(0).uniform(0.5, 2, (2, 3, 5)).astype(dtype)
    found = []
    for kind in (fn.Tensor, General):
        x, y = (kind(array, requires_grad=True) for array in arrays)
        result = eval(expression, {"x": x, "y": y})
        result.backward(np.arange(result.size).reshape(result.shape) + 1)
        found.append([result.dtype, result.tolist(), x.grad.tolist(), y.grad is not None and y.grad.tolist()])
        with fn.no_grad():
            assert not eval(expression, {"x": x, "y": y}).requires_grad
    assert found[0] == found[1]


def test_a_function_writes_a_lone_tensor_in_place():
    x = fn.Tensor(np.arange(6, dtype=np.float32).reshape(2, 3)) + 1
    address = x.data_ptr()
    for _ in range(6):
        assert fn.layer_norm(x, out=x).data_ptr() == address


@pytest.mark.parametrize("name", ["gelu", "sum", "exp", "reshape", "__add__"])
def test_a_shortcut_has_its_name_and_pickles(name):
    method = getattr(fn.Tensor, name)
    assert method.__name__ == name and pickle.loads(pickle.dumps(method)) is method
