"""Elementwise operators that NumPy lacks. One formula is the kernel, the plan's chain and the StableHLO."""

from functools import partial
from typing import Any

import numpy as np

from fastnorm import _imports
from fastnorm.arrays.arguments import COMPUTE_TYPES, float_type
from fastnorm.arrays.region import broadcast_shapes, placeholder
from fastnorm.executor.queue import NOW
from fastnorm.launch.elementwise.copies import deliver
from fastnorm.launch.elementwise.formulas import Formula, evaluate
from fastnorm.operators.base import Gradients, Operator, like
from fastnorm.operators.options import DropoutOptions


def compute_type(x: Any) -> np.dtype:
    return COMPUTE_TYPES[float_type(x.dtype)]


def softplus(x: Any) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def of_formula(name: str, formula: Formula, *rules: Formula, widens: bool = False) -> Operator[None]:
    """A rule gives an input's gradient, from the result's and the inputs. Those past the rules have none.

    The first input decides the result's dtype; if the operator `widens`, half types give float32.
    """

    def result_type(x: Any) -> np.dtype:
        return compute_type(x) if widens else float_type(x.dtype)

    def run(_: None, *inputs: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        if out is inputs[0]:
            return evaluate(formula, out, *inputs)
        return deliver(NOW, evaluate(formula, result_type(inputs[0]), *inputs), out)

    def infer(_: None, *inputs: np.ndarray) -> np.ndarray:
        return placeholder(broadcast_shapes(*(one.shape for one in inputs)), result_type(inputs[0]))

    def gradient(_: None, grad: np.ndarray, result: np.ndarray, *inputs: np.ndarray) -> Gradients:
        return [partial(evaluate, rule, compute_type(grad), grad, *inputs) for rule in rules]

    def expand(_: None, *inputs: Any) -> Any:
        found = formula(*(one.astype(compute_type(inputs[0]), copy=False) for one in inputs))
        return found.astype(result_type(inputs[0]), copy=False)

    names = formula.__code__.co_varnames[: formula.__code__.co_argcount]
    return Operator(name, run, infer, gradient, expand=expand, inputs=names, keeps_inputs=True)


RELU6 = of_formula(
    "relu6", lambda x: np.minimum(np.maximum(x, 0), 6), lambda g, x: np.where((x <= 0) | (x >= 6), 0, g)
)
HARDSWISH = of_formula(
    "hardswish",
    lambda x: x * np.minimum(np.maximum(x + 3, 0), 6) / 6,
    lambda g, x: np.where(x <= -3, 0, np.where(x >= 3, g, g * (x / 3 + 0.5))),
)
PRELU = of_formula(
    "prelu",
    lambda x, slope: np.where(x > 0, x, x * slope),
    lambda g, x, slope: np.where(x > 0, g, g * slope),
    lambda g, x, slope: np.where(x > 0, 0, g * x),
)
DROPOUT = of_formula(
    "dropout", lambda x, kept, gain: x * kept * gain, lambda g, x, kept, gain: g * kept * gain
)


def _draw_kept(options: DropoutOptions, x: np.ndarray) -> np.ndarray:
    # Seeded from NumPy's global generator, which is itself several times slower.
    random = _imports.load("numpy.random")
    bits = random.SFC64(random.randint(2**63, dtype=np.uint64)).random_raw(x.size // 2 + 1)
    return np.asarray(bits.view(np.uint32)[: x.size].reshape(x.shape) >= round(options.rate * 2**32))


# Bools that are false at the given rate.
KEPT = Operator[DropoutOptions]("dropout", _draw_kept, lambda _, x: like(x, bool))
