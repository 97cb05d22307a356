"""Quicker forms of the commonest methods, for small Tensors. Each falls back on Operand's own."""

import numpy as np

from fastnorm.operand.syntax import Operand
from fastnorm.operators import reductions
from fastnorm.operators.elementwise import of_ufunc
from fastnorm.operators.products import MATMUL
from fastnorm.replay import cached
from fastnorm.tensor import _eager

_BINARY: dict[str, np.ufunc] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide}
_FORWARD = {f"__{stem}__": ufunc for stem, ufunc in _BINARY.items()}
_REFLECTED = {f"__r{stem}__": ufunc for stem, ufunc in _BINARY.items()}
_REDUCTIONS = "sum", "mean", "var", "max", "min"
_UNARY: dict[str, np.ufunc] = {"__neg__": np.negative, "__abs__": np.absolute, "abs": np.absolute}
_UNARY |= {"sqrt": np.sqrt, "exp": np.exp, "log": np.log, "tanh": np.tanh}
# These launch kernels, which the call cache can replay.
_CACHED = "relu", "leaky_relu", "silu", "gelu", "sigmoid", "softmax"


def shortcuts() -> dict[str, object]:
    """Returns the methods by name."""
    general = dict(vars(Operand))
    # Past the smallest sizes these launch kernels too.
    general |= {name: cached(general[name]) for name in (*_UNARY, *_REFLECTED, *_FORWARD, *_REDUCTIONS)}
    general["__matmul__"] = cached(general["__matmul__"])
    square = _eager.unary(np.square, of_ufunc(np.square), np.square)
    methods: dict[str, object] = {
        "__matmul__": _eager.binary(general["__matmul__"], MATMUL, np.matmul),
        "__pow__": _eager.squaring(general["__pow__"], square),
        "__getitem__": _eager.indexing(general["__getitem__"]),
        "reshape": _eager.reshaping(general["reshape"]),
        "T": _eager.reversing(general["T"]),
        "sum": _eager.reduction(general["sum"], reductions.SUM, np.add),
        "mean": _eager.reduction(general["mean"], reductions.MEAN, np.add, averages=True),
        "var": _eager.variance(general["var"]),
        "__array_function__": _eager.joining(Operand.__array_function__),
        "max": _eager.reduction(general["max"], reductions.MAX, np.maximum),
        "min": _eager.reduction(general["min"], reductions.MIN, np.minimum),
    }
    for name, ufunc in (_FORWARD | _REFLECTED).items():
        methods[name] = _eager.binary(general[name], of_ufunc(ufunc), ufunc, name in _REFLECTED)
    methods |= {name: _eager.unary(general[name], of_ufunc(ufunc), ufunc) for name, ufunc in _UNARY.items()}
    methods |= {name: cached(general[name]) for name in _CACHED}
    for name, method in methods.items():
        if callable(method):
            # Pickle finds a method by these names.
            names = {"module": "fastnorm.tensor.tensor", "name": name, "qualname": f"Tensor.{name}"}
            for stem, text in names.items():
                setattr(method, f"__{stem}__", text)
    return methods
