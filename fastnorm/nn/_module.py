"""The base of every layer, and containers of layers."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.operators.operand import Operand
from fastnorm.arrays.arguments import flag, real_array
from fastnorm.tensor.modes import watched
from fastnorm.tensor.tensor import Tensor


class KeyReport(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """A layer or a network. A subclass defines ``forward``.

    Its attributes that are Modules are its children, and those that are Tensors its state. The
    Tensors marked ``requires_grad`` are its parameters.

    Examples
    --------
    >>> class Block(fn.nn.Module):
    ...     def __init__(self):
    ...         self.norm = fn.nn.LayerNorm(4)
    ...     def forward(self, x):
    ...         return x + self.norm(x)
    >>> list(Block().state_dict())
    ['norm.weight', 'norm.bias']
    """

    # Replaced at every change, for compiled functions to notice.
    _version: object = None

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        watched(self)
        return self.forward(*arguments, **keywords)

    def _state(self) -> object:
        return self._version

    def _plain_state(self) -> dict[str, Any]:
        """The attributes, without caches."""
        return {name: value for name, value in vars(self).items() if name not in ("_version", "_prepared")}

    def _changed(self, old: Any = None) -> None:
        vars(self)["_version"] = object()
        # A trace may have reached the old value without calling this Module.
        if isinstance(old, Module):
            old._changed()
        elif isinstance(old, Tensor):
            old._array = old._array.view()

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        if isinstance(old, Tensor) and isinstance(value, np.ndarray):
            value = Tensor(value, old.requires_grad)
        if isinstance(value, Tensor):
            value._own()
        if value is not old:
            self._changed(old)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._changed(vars(self).get(name))
        super().__delattr__(name)

    @property
    def training(self) -> bool:
        watched(self)
        return vars(self).get("training", True)

    @training.setter
    def training(self, mode: bool) -> None:
        vars(self)["training"] = mode

    def train(self, mode: bool = True) -> Self:
        """Put this Module and all within it in training mode, in which batch norm measures its input."""
        self.training = mode = flag("train", "mode", mode)
        # A child may override this, for instance to keep its batch norms frozen.
        for _, child in self._members(Module):
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def _members(self, kind: type) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, kind)]

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        yield prefix, self
        for name, child in self._members(Module):
            yield from child.named_modules(f"{prefix}.{name}" if prefix else name)

    def modules(self) -> Iterator[Module]:
        return iter({id(module): module for _, module in self.named_modules()}.values())

    def _tensors(self) -> dict[str, Tensor]:
        modules = self.named_modules()
        return {
            f"{path}.{name}" if path else name: one
            for path, module in modules
            for name, one in module._members(Tensor)
        }

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Each parameter once, even if it is shared."""
        found: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self._tensors().items():
            if tensor.requires_grad:
                found.setdefault(id(tensor), (name, tensor))
        return iter(found.values())

    def parameters(self) -> Iterator[Tensor]:
        return (tensor for _, tensor in self.named_parameters())

    def zero_grad(self) -> None:
        for tensor in self.parameters():
            tensor.grad = None

    def state_dict(self) -> dict[str, np.ndarray]:
        """The state by PyTorch's keys, as read-only arrays in C order that later training leaves alone."""
        return {name: np.asarray(tensor.numpy(), order="C") for name, tensor in self._tensors().items()}

    def load_state_dict(self, state_dict: Mapping[str, ArrayLike], strict: bool = True) -> KeyReport:
        """Copy in a state, keeping each Tensor's dtype. If anything is wrong, name it all and load nothing.

        Without `strict`, missing and unexpected keys are returned and are no error.
        """
        tensors = self._tensors()
        # Checkpoints from before PyTorch 0.4.1 have no such counter, and PyTorch loads them.
        missing = [
            key for key in tensors if key not in state_dict and not key.endswith("num_batches_tracked")
        ]
        report = KeyReport(missing, [key for key in state_dict if key not in tensors])
        problems = [
            f"{kind} keys: {', '.join(map(str, keys))}"
            for kind, keys in zip(("missing", "unexpected"), report)
            if keys and strict
        ]
        arrays = {
            key: real_array("load_state_dict", key, state_dict[key]) for key in tensors if key in state_dict
        }
        problems += [
            f"{key} must have shape {tensors[key].shape}, not {array.shape}"
            for key, array in arrays.items()
            if array.shape != tensors[key].shape
        ]
        if problems:
            raise ValueError(f"load_state_dict: nothing was loaded; {'; '.join(problems)}")
        copies = {key: array.astype(tensors[key].dtype, order="C") for key, array in arrays.items()}
        for key, copy in copies.items():
            tensors[key]._array, tensors[key]._owned = copy, True
        return report

    def __getstate__(self) -> dict[str, Any]:
        return self._plain_state()

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}".replace("\n", "\n  ") for name, child in self._members(Module)]
        if lines:
            return "\n  ".join([f"{type(self).__name__}(", *lines]) + "\n)"
        options = {
            name: vars(self)[name] for name in inspect.signature(type(self)).parameters if name in vars(self)
        }
        shown = (
            f"{name}={isinstance(one, Tensor) if name == 'bias' else one!r}" for name, one in options.items()
        )
        return f"{type(self).__name__}({', '.join(shown)})"


def for_input(x: Any, *tensors: Tensor | None) -> list[Any]:
    """A layer's state as it goes with `x`: plain arrays with a plain array, so that the result is one too."""
    if isinstance(x, Operand):
        return list(tensors)
    return [None if tensor is None else tensor._read() for tensor in tensors]


class ModuleList(Module):
    """Modules under the keys 0, 1, 2 and so on."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        for module in modules:
            self.append(module)

    def _put(self, name: str, module: Module) -> None:
        if not isinstance(module, Module):
            raise TypeError(
                f"{type(self).__name__}: each member must be a Module, not {type(module).__name__}"
            )
        setattr(self, name, module)

    def append(self, module: Module) -> Self:
        # A slice of a Sequential keeps its keys, so the next number may be taken.
        self._put(next(key for key in map(str, itertools.count(len(self))) if key not in vars(self)), module)
        return self

    def __iter__(self) -> Iterator[Module]:
        watched(self)
        return (module for _, module in self._members(Module))

    def __len__(self) -> int:
        return len(self._members(Module))

    def __getitem__(self, index: int | slice) -> Any:
        watched(self)
        members = self._members(Module)
        return self._holding(dict(members[index])) if isinstance(index, slice) else members[index][1]

    def __setitem__(self, index: int, module: Module) -> None:
        self._put(self._members(Module)[index][0], module)

    def _holding(self, modules: dict[str, Module]) -> ModuleList:
        return ModuleList(modules.values())


class Sequential(ModuleList):
    """Modules applied in turn. A single dict gives them names in place of numbers."""

    def __init__(self, *modules: Any) -> None:
        named = (
            modules[0] if len(modules) == 1 and isinstance(modules[0], Mapping) else dict(enumerate(modules))
        )
        for name, module in named.items():
            self._put(str(name), module)

    def _holding(self, modules: dict[str, Module]) -> ModuleList:
        return Sequential(modules)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x
