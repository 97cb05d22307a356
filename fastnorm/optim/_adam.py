"""Adam (Kingma and Ba, 2015), and its form with decoupled weight decay (Loshchilov and Hutter, 2019)."""

import math
from functools import cache

import numpy as np

from fastnorm.arrays.arguments import finite_number, flag
from fastnorm.launch.elementwise.formulas import Formula, evaluate
from fastnorm.operators.base import Traced
from fastnorm.optim._optimizer import (
    Group,
    Optimizer,
    Parameters,
    move,
    numbers,
    options_among,
    penalized_gradient,
    state_type,
)
from fastnorm.tensor.tensor import Tensor


@cache
def _averages(*kind: bool) -> tuple[Formula, Formula]:
    """Return the formulas of the moving averages of the gradient and of its square."""
    return (
        lambda old, share, *given: old + share * (penalized_gradient(*given, *kind) - old),
        lambda old, beta, share, *given: beta * old + share * np.square(penalized_gradient(*given, *kind)),
    )


def _descent(p: Traced, mean: Traced, square: Traced, shrink: Traced, rate: Traced, eps: Traced) -> Traced:
    return p * shrink - rate * mean / (np.sqrt(square) + eps)


class Adam(Optimizer):
    """Adam steps along the average gradient, divided by the root of its average square.

    Parameters
    ----------
    params : iterable
        The Tensors to update, or groups of them; see :class:`Optimizer`.
    lr : float
        The learning rate.
    betas : (float, float)
        The decay rates of the averages of the gradient and of its square, each from 0 to below 1.
    eps : float
        What is added to the root, so that the step never divides by zero.
    weight_decay : float
        The multiple of each parameter that is added to its gradient.
    amsgrad : bool
        Whether to divide by the root of the largest average square so far.
    maximize : bool
        Whether to maximize the loss instead of minimizing it.
    foreach, capturable, fused : bool, optional
        They are taken as in PyTorch, and have no effect.
    differentiable : bool
        It must be False.
    decoupled_weight_decay : bool
        Whether the weight decay is that of :class:`AdamW`.

    Examples
    --------
    >>> w = fn.Tensor(np.float32([1, 2]), requires_grad=True)
    >>> optimizer = fn.optim.Adam([w], lr=0.1)
    >>> (w * w).sum().backward()
    >>> optimizer.step()
    >>> w.numpy().round(4)
    array([0.9, 1.9], dtype=float32)
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(params, options_among(locals()))

    def _check(self, group: Group) -> None:
        super()._check(group)
        self._check_range(group, "eps")
        flag(self._name, "amsgrad", group["amsgrad"])
        betas = group["betas"]
        if np.shape(betas) != (2,) or not all(
            0 <= finite_number(self._name, "betas", beta) < 1 for beta in betas
        ):
            raise ValueError(f"{self._name}: betas must be two numbers from 0 to below 1, not {betas}")

    def _state_keys(self, group: Group) -> set[str]:
        return {"step", "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]}

    def _decouples(self, group: Group) -> bool:
        return group["decoupled_weight_decay"]

    def _update(self, parameter: Tensor, grad: np.ndarray, group: Group) -> None:
        state, (first, second) = self.state[parameter], map(float, group["betas"])
        dtype = state_type(parameter)
        for key in sorted(self._state_keys(group) - state.keys()):
            state[key] = np.zeros(()) if key == "step" else np.zeros_like(parameter._array, dtype)
        state["step"] += 1
        steps, rate, decay = state["step"].item(), float(group["lr"]), float(group["weight_decay"])
        shrink, decay = (1 - rate * decay, 0.0) if self._decouples(group) else (1.0, decay)
        of_mean, of_square = _averages(bool(group["maximize"]), bool(decay))
        penalty, share, *blend = numbers(dtype, decay, 1 - first, second, 1 - second)
        mean, square = state["exp_avg"], state["exp_avg_sq"]
        evaluate(of_mean, mean, mean, share, parameter._array, grad, penalty)
        evaluate(of_square, square, square, *blend, parameter._array, grad, penalty)
        if group["amsgrad"]:
            square = evaluate(np.maximum, state["max_exp_avg_sq"], state["max_exp_avg_sq"], square)
        # The averages started at zero. Correcting the numbers for that saves a division of each element.
        root = math.sqrt(1 - second**steps)
        corrected = numbers(dtype, shrink, rate * root / (1 - first**steps), float(group["eps"]) * root)
        move(parameter, _descent, mean, square, *corrected)


class AdamW(Adam):
    """An Adam whose weight decay shrinks the parameters directly, and not through the averages.

    It takes the parameters of :class:`Adam`, without `decoupled_weight_decay`.
    Only the parameter that differs is listed here.

    Parameters
    ----------
    weight_decay : float
        Each step first multiplies the parameters by ``1 - lr * weight_decay``.

    Examples
    --------
    >>> w = fn.Tensor(np.float32([1, 2]), requires_grad=True)
    >>> optimizer = fn.optim.AdamW([w], lr=0.1, weight_decay=1)
    >>> (w * w).sum().backward()
    >>> optimizer.step()
    >>> w.numpy().round(4)
    array([0.8, 1.7], dtype=float32)
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, **options_among(locals()), decoupled_weight_decay=True)

    def _decouples(self, group: Group) -> bool:
        return True
