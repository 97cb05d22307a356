"""What all optimizers share: parameter groups, state, and writing to a parameter."""

import copy
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, finite_number, flag, float_type, is_float, shaped
from fastnorm.launch.elementwise.formulas import Formula, evaluate
from fastnorm.operators.base import Traced
from fastnorm.tensor.dlpack import imported
from fastnorm.tensor.modes import modes, setting
from fastnorm.tensor.tape import Leaf
from fastnorm.tensor.tensor import Tensor

Group = dict[str, Any]
Parameters = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]


def options_among(arguments: dict[str, object]) -> Group:
    """A constructor's options, from its ``locals()``."""
    return {name: value for name, value in arguments.items() if name not in ("self", "params", "__class__")}


def penalized_gradient(p: Traced, grad: Traced, decay: Traced, maximizes: bool, decays: bool) -> Traced:
    """The gradient of what is minimized, with the penalty on the weights."""
    grad = -grad if maximizes else grad
    return grad + decay * p if decays else grad


def state_type(parameter: Tensor) -> np.dtype:
    return COMPUTE_TYPES[float_type(parameter.dtype)]


@lru_cache(64)
def numbers(dtype: np.dtype, *values: float) -> list[np.ndarray]:
    """Return operands that a group's parameters share, so that a new learning rate needs no new program."""
    return [np.array(value, dtype) for value in values]


def move(parameter: Tensor, formula: Formula, *operands: np.ndarray) -> None:
    """``parameter = formula(parameter, *operands)``, in place if nothing else can see its memory."""
    result = parameter._array if parameter._is_writable() else float_type(parameter.dtype)
    parameter._array, parameter._owned = evaluate(formula, result, parameter._array, *operands), True


class Optimizer:
    """The base class of the optimizers. A subclass passes its options as `defaults`, and defines ``step``.

    Parameters
    ----------
    params : iterable
        Tensors, pairs of a name and a Tensor, or groups. A group is a dict with the key ``"params"`` and
        any options of its own.
    defaults : dict
        The options for each group that does not set them.

    Attributes
    ----------
    param_groups : list of dict
        The options of each group. A change, such as a new ``"lr"``, holds from the next step.
    state : dict
        A dict of arrays for each parameter. The arrays are float32 if the parameter has a half type.

    Examples
    --------
    >>> model = fn.nn.Linear(4, 2)
    >>> optimizer = fn.optim.SGD([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.5}], lr=0.1)
    >>> [group["lr"] for group in optimizer.param_groups]
    [0.1, 0.5]
    """

    def __init__(self, params: Parameters, defaults: Group) -> None:
        self.defaults = defaults
        self._checked: list[object] = []  # the options as of the last step
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        groups: list[Any] = self._listed(params)
        if not groups:
            raise ValueError(f"{self._name}: params is empty")
        for group in groups if isinstance(groups[0], dict) else [{"params": groups}]:
            self.add_param_group(group)

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _listed(self, params: object) -> list[Any]:
        # A set's order changes from run to run, and a state dict knows parameters by their places.
        if isinstance(params, Tensor | set | Mapping) or not isinstance(params, Iterable):
            raise TypeError(
                f"{self._name}: params must be a sequence of Tensors, not {type(params).__name__}"
            )
        return list(params)

    def _check_range(self, group: Group, *names: str) -> None:
        for name in names:
            if finite_number(self._name, name, group[name]) < 0:
                raise ValueError(f"{self._name}: {name} must not be negative, and is {group[name]}")

    def _check(self, group: Group) -> None:
        self._check_range(group, *group.keys() & {"lr", "weight_decay"})
        flag(self._name, "maximize", group.get("maximize", False))
        if group.get("differentiable"):
            raise ValueError(f"{self._name}: differentiable=True is not supported")

    def _update(self, parameter: Tensor, grad: np.ndarray, group: Group) -> None:
        raise NotImplementedError

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters.

        Parameters
        ----------
        param_group : dict
            The Tensors, under ``"params"``, and any options that differ from the constructor's.
        """
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise TypeError(f"{self._name}: a parameter group must be a dict with the key 'params'")
        group, given = self.defaults | param_group, param_group["params"]
        params = [given] if isinstance(given, Tensor) else self._listed(given)
        if params and all(isinstance(entry, tuple) for entry in params):
            group["param_names"], params = map(list, zip(*params))
        for parameter in params:
            if not isinstance(parameter, Tensor) or not is_float(parameter.dtype):
                found = (
                    f"a Tensor of {parameter.dtype}"
                    if isinstance(parameter, Tensor)
                    else type(parameter).__name__
                )
                raise TypeError(f"{self._name}: each parameter must be a Tensor of floats, not {found}")
            if not parameter._is_leaf():
                raise ValueError(f"{self._name}: a parameter must not be computed from marked Tensors")
        if len(set(every := self._parameters() + params)) < len(every):
            raise ValueError(f"{self._name}: a parameter appears more than once")
        self._check(group)
        self.param_groups.append(group | {"params": params})

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients of the parameters.

        Parameters
        ----------
        set_to_none : bool
            Whether they become None. Otherwise those that exist are filled with zeros.
        """
        for parameter in self._parameters():
            parameter.grad = None if set_to_none or parameter.grad is None else np.zeros_like(parameter.grad)

    def _check_none_is_left_out(self) -> None:
        left_out = None
        for parameter in self._parameters():
            if parameter._source and isinstance(leaf := parameter._source[0], Leaf) and leaf.was_bypassed:
                leaf.was_bypassed = False
                left_out = parameter if leaf.grad is None else left_out
        if left_out is not None and any(parameter.grad is not None for parameter in self._parameters()):
            raise RuntimeError(
                f"{self._name}: a parameter of shape {left_out.shape} has no gradient, because its layer was "
                "given a plain array; pass the layer a Tensor, or call it under no_grad() to freeze it"
            )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient.

        Parameters
        ----------
        closure : callable, optional
            A function that computes the loss and its gradients. It is called first.

        Returns
        -------
        object
            The closure's result, or None if there is no closure.
        """
        if modes.watch is not None:
            raise TypeError(f"compile: {self._name}.step cannot be traced; call it outside the function")
        loss = None
        if closure is not None:
            with setting("recording", True):
                loss = closure()
        options = [value for group in self.param_groups for value in group.values()]
        if len(options) != len(self._checked) or any(map(operator.is_not, options, self._checked)):
            for group in self.param_groups:
                self._check(group)
            self._checked = options
        self._check_none_is_left_out()
        for group in self.param_groups:
            for parameter in group["params"]:
                if (grad := parameter.grad) is not None:
                    self._update(parameter, grad._array, group)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Return a dict with a copy of the state and the options, in PyTorch's form."""
        places = {parameter: place for place, parameter in enumerate(self._parameters())}
        groups = [
            group | {"params": [places[parameter] for parameter in group["params"]]}
            for group in self.param_groups
        ]
        state = {
            place: self.state[parameter] for parameter, place in places.items() if self.state.get(parameter)
        }
        return copy.deepcopy({"state": state, "param_groups": groups})

    def _loaded(self, parameter: Tensor, group: Group, key: str, value: object) -> object:
        if key not in self._state_keys(group):
            # A subclass's own, which may be anything.
            return copy.deepcopy(value if isinstance(value, Tensor) else imported(value))
        array = value.numpy() if isinstance(value, Tensor) else imported(value)
        if key == "step":
            return shaped("load_state_dict", key, array, ()).astype(float)
        return shaped("load_state_dict", key, array, parameter.shape).astype(state_type(parameter))

    def _state_keys(self, group: Group) -> set[str]:
        """What a parameter's state has, once it has any."""
        return set()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy in a state and its options. If anything is wrong, nothing is loaded.

        Parameters
        ----------
        state_dict : mapping
            What :meth:`state_dict` returned, here or in PyTorch.
        """
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
            raise ValueError("load_state_dict: an optimizer's state dict has 'state' and 'param_groups'")
        saved = state_dict["param_groups"]
        sizes, found = ([len(group["params"]) for group in groups] for groups in (self.param_groups, saved))
        if sizes != found:
            raise ValueError(f"load_state_dict: the groups must have {sizes} parameters, not {found}")
        groups: list[Group] = []
        state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        for ours, theirs in zip(self.param_groups, saved):
            groups.append(group := ours | copy.deepcopy(theirs) | {"params": ours["params"]})
            self._check(group)
            for parameter, number in zip(ours["params"], theirs["params"]):
                entries = {
                    key: value
                    for key, value in state_dict["state"].get(number, {}).items()
                    if value is not None
                }
                if entries and (missing := self._state_keys(group) - entries.keys()):
                    raise ValueError(
                        f"load_state_dict: parameter {number} lacks {', '.join(sorted(missing))}"
                    )
                if entries:
                    state[parameter] = {
                        key: self._loaded(parameter, group, key, value) for key, value in entries.items()
                    }
        self.param_groups, self.state = groups, state

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.defaults.items())
        return f"{self._name}({len(self._parameters())} parameters, {options})"
