"""Elementwise operators that NumPy lacks. One formula is the kernel, the plan's chain and the StableHLO."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fastnorm import _imports
from fastnorm.arrays.arguments import COMPUTE_TYPES, float_type
from fastnorm.arrays.region import broadcast_shapes, placeholder
from fastnorm.executor.queue import NOW
from fastnorm.launch.elementwise.copies import deliver
from fastnorm.launch.elementwise.formulas import Formula, evaluate
from fastnorm.operators.base import Gradients, Operator, Traced, like
from fastnorm.operators.elementwise import gradient_type
from fastnorm.operators.options import DropoutOptions


def compute_type(x: Traced) -> np.dtype:
    return COMPUTE_TYPES[float_type(x.dtype)]


def softplus(x: Traced) -> Traced:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def gradients_by(rules: Sequence[Formula], grad: np.ndarray, inputs: Sequence[np.ndarray]) -> Gradients:
    """Each rule takes one pass. Either `grad` or, if that is a scalar, the first input has the full shape."""
    shape, dtype = (grad if grad.ndim else inputs[0]).shape, float_type(inputs[0].dtype)
    return [
        partial(evaluate, rule, gradient_type(x, shape, dtype), grad, *inputs)
        for rule, x in zip(rules, inputs)
    ]


def of_formula(name: str, formula: Formula, *rules: Formula, widens: bool = False) -> Operator[None]:
    """A rule gives an input's gradient, from the result's and the inputs. Inputs without a rule have none.

    The first input decides the result's dtype; if the operator `widens`, half types give float32.
    """

    def result_type(x: Traced) -> np.dtype:
        return compute_type(x) if widens else float_type(x.dtype)

    def run(_: None, *inputs: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        if out is inputs[0]:
            return evaluate(formula, out, *inputs)
        return deliver(NOW, evaluate(formula, result_type(inputs[0]), *inputs), out)

    def infer(_: None, *inputs: np.ndarray) -> np.ndarray:
        return placeholder(broadcast_shapes(*(operand.shape for operand in inputs)), result_type(inputs[0]))

    def gradient(_: None, grad: np.ndarray, result: np.ndarray, *inputs: np.ndarray) -> Gradients:
        return gradients_by(rules, grad, inputs)

    def expand(_: None, *inputs: Traced) -> Traced:
        found = formula(*(operand.astype(compute_type(inputs[0]), copy=False) for operand in inputs))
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
    # The seed comes from NumPy's global generator, which is itself several times slower.
    random = _imports.load("numpy.random")
    bits = random.SFC64(random.randint(2**63, dtype=np.uint64)).random_raw(x.size // 2 + 1)
    return np.asarray(bits.view(np.uint32)[: x.size].reshape(x.shape) >= round(options.rate * 2**32))


# This operator draws bools that are false at the given rate.
KEPT = Operator[DropoutOptions]("dropout", _draw_kept, lambda _, x: like(x, bool))
