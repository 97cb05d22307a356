"""Stochastic gradient descent."""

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


def _along_velocity(p: Traced, velocity: Traced, rate: Traced) -> Traced:
    return p - rate * velocity


@cache
def _formulas(*kind: bool) -> dict[str, Formula]:
    """All start with the parameter, its gradient and the weight decay."""
    return {
        "plain": lambda p, g, decay, rate: p - rate * penalized_gradient(p, g, decay, *kind),
        "first velocity": lambda p, g, decay: penalized_gradient(p, g, decay, *kind),
        "velocity": lambda p, g, decay, v, momentum, share: (
            momentum * v + share * penalized_gradient(p, g, decay, *kind)
        ),
        "nesterov": lambda p, g, decay, v, momentum, rate: (
            p - rate * (penalized_gradient(p, g, decay, *kind) + momentum * v)
        ),
    }


class SGD(Optimizer):
    """Gradient descent, with or without momentum.

    Parameters
    ----------
    params : iterable
        The Tensors to update, or groups of them; see :class:`Optimizer`.
    lr : float
        The learning rate.
    momentum : float
        The share of the last velocity that a step keeps.
    dampening : float
        The share of each gradient but the first that is left out of the velocity.
    weight_decay : float
        The multiple of each parameter that is added to its gradient.
    nesterov : bool
        Whether to use Nesterov's momentum. It needs a `momentum`, and no `dampening`.
    maximize : bool
        Whether to maximize the loss instead of minimizing it.
    foreach, fused : bool, optional
        They are taken as in PyTorch, and have no effect.
    differentiable : bool
        It must be False.

    Examples
    --------
    >>> w = fn.Tensor(np.float32([1, 2]), requires_grad=True)
    >>> optimizer = fn.optim.SGD([w], lr=0.25)
    >>> (w * w).sum().backward()
    >>> optimizer.step()
    >>> w
    Tensor([0.5, 1. ], dtype=float32, requires_grad=True)
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, options_among(locals()))

    def _check(self, group: Group) -> None:
        super()._check(group)
        self._check_range(group, "momentum")
        dampening = finite_number(self._name, "dampening", group["dampening"])
        if flag(self._name, "nesterov", group["nesterov"]) and (dampening or not group["momentum"]):
            raise ValueError(f"{self._name}: nesterov needs a momentum, and no dampening")

    def _state_keys(self, group: Group) -> set[str]:
        return {"momentum_buffer"}

    def _update(self, parameter: Tensor, grad: np.ndarray, group: Group) -> None:
        formulas = _formulas(bool(group["maximize"]), bool(group["weight_decay"]))
        dtype = state_type(parameter)
        decay, rate = numbers(dtype, float(group["weight_decay"]), float(group["lr"]))
        if not group["momentum"]:
            return move(parameter, formulas["plain"], grad, decay, rate)
        state = self.state[parameter]
        momentum, share = numbers(dtype, float(group["momentum"]), 1 - float(group["dampening"]))
        if (velocity := state.get("momentum_buffer")) is None:
            velocity = evaluate(formulas["first velocity"], dtype, parameter._array, grad, decay)
            state["momentum_buffer"] = velocity
        else:
            evaluate(formulas["velocity"], velocity, parameter._array, grad, decay, velocity, momentum, share)
        if group["nesterov"]:
            return move(parameter, formulas["nesterov"], grad, decay, velocity, momentum, rate)
        return move(parameter, _along_velocity, velocity, rate)
