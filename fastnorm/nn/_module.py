"""The base of every layer, and containers of layers."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypedDict, TypeVar, cast, overload

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import FLOAT32, FLOAT64, flag, floats, real_array
from fastnorm.operand.numpy_functions import as_operand
from fastnorm.operand.syntax import Operand
from fastnorm.operators.base import Traced
from fastnorm.tensor.dlpack import imported
from fastnorm.tensor.modes import modes
from fastnorm.tensor.tape import Leaf
from fastnorm.tensor.tensor import Tensor
from fastnorm.tensor.watch import CACHES, MISSING, Watched, attributes, is_traced, refusal_to_keep

_Member = TypeVar("_Member")


class KeyReport(NamedTuple):
    """The named tuple that :meth:`Module.load_state_dict` returns."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Fused(TypedDict, total=False):
    """The keywords by which a norm takes in the activation after it."""

    activation: str
    negative_slope: float


class Module(Watched):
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

    training: bool = True

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        """Compute the module's result. A subclass defines this, and users call the module itself."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if modes.learning or Tensor not in map(type, (*arguments, *keywords.values())):
            return self.forward(*arguments, **keywords)
        modes.learning = True
        try:
            return self.forward(*arguments, **keywords)
        finally:
            modes.learning = False

    # Sequential compares these with the layer's methods, so that it never fuses a hook away.
    _original_call = __call__
    _original_forward = forward

    def _changed(self) -> None:
        attributes(self)["_version"] = object()

    def __setattr__(self, name: str, value: object) -> None:
        if modes.watch is not None and is_traced(value):
            raise refusal_to_keep(f"{type(self).__name__}.{name}")
        old = attributes(self).get(name, MISSING)
        if isinstance(old, Tensor) and isinstance(value, np.ndarray):
            value = Tensor(value, old.requires_grad)
        if isinstance(value, Tensor):
            value._own()
        # Before the new version, which a trace in another thread must not pair with the old value.
        super().__setattr__(name, value)
        if value is not old:
            self._changed()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._changed()

    def train(self, mode: bool = True) -> Self:
        """Set the mode of this Module and of all within it.

        Parameters
        ----------
        mode : bool
            Whether they are training. If so, batch norm measures its input and dropout is active.

        Returns
        -------
        Module
            This Module.
        """
        self.training = mode = flag("train", "mode", mode)
        # A child may override this, for instance to keep its batch norms frozen.
        for _, child in self._members(Module):
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Leave training mode, as ``train(False)`` does, and return this Module."""
        return self.train(False)

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call a function on each child, at any depth, and then on this Module.

        Parameters
        ----------
        fn : callable
            It is given one Module at a time, for instance to set its weights.

        Returns
        -------
        Module
            This Module.
        """
        for child in {id(child): child for _, child in self._members(Module)}.values():
            child.apply(fn)
        fn(self)
        return self

    def _members(self, kind: type[_Member]) -> list[tuple[str, _Member]]:
        return [(name, value) for name, value in attributes(self).items() if isinstance(value, kind)]

    def _walk(self, prefix: str, seen: set[int] | None) -> Iterator[tuple[str, Module]]:
        """Without `seen`, a shared child comes under each of its names."""
        if seen is not None:
            if id(self) in seen:
                return
            seen.add(id(self))
        yield prefix, self
        for name, child in self._members(Module):
            yield from child._walk(f"{prefix}.{name}" if prefix else name, seen)

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """Iterate over this Module and all within it. A shared one comes only once.

        Parameters
        ----------
        prefix : str
            The name of this Module, which the others' names start with.

        Returns
        -------
        iterator of (str, Module)
            Each Module with its dotted name.
        """
        return self._walk(prefix, set())

    def modules(self) -> Iterator[Module]:
        """Iterate over this Module and all within it, without their names."""
        return (module for _, module in self.named_modules())

    def _tensors(self) -> dict[str, Tensor]:
        modules = self._walk("", None)
        return {
            f"{path}.{name}" if path else name: tensor
            for path, module in modules
            for name, tensor in module._members(Tensor)
        }

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Iterate over the pairs of a dotted name and a parameter. A shared parameter comes only once."""
        found: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self._tensors().items():
            if tensor.requires_grad:
                found.setdefault(id(tensor), (name, tensor))
        return iter(found.values())

    def parameters(self) -> Iterator[Tensor]:
        """Iterate over the parameters, which is what an optimizer takes."""
        return (tensor for _, tensor in self.named_parameters())

    def zero_grad(self) -> None:
        """Set the `grad` of each parameter to None."""
        for tensor in self.parameters():
            tensor.grad = None

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return the state by PyTorch's keys, as read-only arrays in C order that training leaves alone."""
        return {name: np.asarray(tensor.numpy(), order="C") for name, tensor in self._tensors().items()}

    def load_state_dict(self, state_dict: Mapping[str, ArrayLike], strict: bool = True) -> KeyReport:
        """Copy in a state. If anything is wrong, one ValueError names it all, and nothing is loaded.

        Parameters
        ----------
        state_dict : mapping of str to array_like
            The values by PyTorch's keys. Each is converted to the dtype of the Tensor that takes it.
        strict : bool
            Whether a missing or an unexpected key is an error.

        Returns
        -------
        KeyReport
            The missing keys and the unexpected ones.

        Examples
        --------
        >>> fn.nn.Linear(2, 1).load_state_dict({"weight": [[1, 2]]}, strict=False)
        KeyReport(missing_keys=['bias'], unexpected_keys=[])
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
        arrays = {key: _entry(key, state_dict[key], tensors[key]) for key in tensors if key in state_dict}
        problems += [
            f"{key} must have shape {tensors[key].shape}, not {array.shape}"
            for key, array in arrays.items()
            if array.shape != tensors[key].shape
        ]
        if problems:
            raise ValueError(f"load_state_dict: nothing was loaded; {'; '.join(problems)}")
        copies = {key: array.astype(tensors[key].dtype, order="C") for key, array in arrays.items()}
        for key, copy in copies.items():
            tensors[key]._read()
            tensors[key]._array, tensors[key]._owned = copy, True
        return report

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in CACHES}

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}".replace("\n", "\n  ") for name, child in self._members(Module)]
        if lines:
            return "\n  ".join([f"{type(self).__name__}(", *lines]) + "\n)"
        options = {
            name: vars(self)[name] for name in inspect.signature(type(self)).parameters if name in vars(self)
        }
        shown = (
            f"{name}={isinstance(value, Tensor) if name == 'bias' else value!r}"
            for name, value in options.items()
        )
        return f"{type(self).__name__}({', '.join(shown)})"


def _entry(key: str, value: ArrayLike, tensor: Tensor) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.numpy()
    elif str(getattr(value, "dtype", "")).endswith("bfloat16"):
        value = imported(value)
    array = real_array("load_state_dict", key, value)
    # Old checkpoints, and formats without scalars, give a number the shape (1,). PyTorch loads it.
    return array.reshape(()) if (tensor.shape, array.shape) == ((), (1,)) else array


def layer_input(layer: str, name: str, value: object) -> Traced:
    """A Tensor or a traced value as it is, and anything else as an array of real numbers."""
    return cast(Traced, value) if isinstance(value, Operand) else real_array(layer, name, value)


def float_input(layer: str, x: object) -> Traced:
    """A Tensor or a traced value as it is, and anything else as an array of floats."""
    return cast(Traced, x) if isinstance(x, Operand) else floats(layer, "x", x)


def learning_input(layer: Module, x: object, parameters: tuple[str, ...] = ("weight", "bias")) -> object:
    """The input of a layer with parameters, as a Tensor if the network around the layer was given one.

    An array records nothing, so the layer would be left out while the others learn. Where nothing shows that
    others do, the parameters are flagged, and an optimizer that finds them left out raises an error.
    """
    if not (layer.training or modes.learning) or isinstance(x, Operand) or not modes.recording:
        return x
    own = attributes(layer)
    for name in parameters:
        if isinstance(tensor := own.get(name), Tensor) and tensor._source is not None:
            if modes.learning:
                x = as_operand(type(layer).__name__, x, "x")
                return x if isinstance(x, Operand) else Tensor(x)
            if isinstance(leaf := tensor._source[0], Leaf) and layer.training:
                leaf.was_bypassed = True
    return x


def for_input(x: object, *tensors: Tensor | None) -> list[Any]:
    """A layer's state as it goes with `x`: plain arrays with a plain array, so that the result is one too."""
    if isinstance(x, Operand):
        return x._beside(tensors)
    return [None if tensor is None else tensor._read() for tensor in tensors]


class ModuleList(Module):
    """Holds Modules under the keys 0, 1, 2 and so on. It can be indexed and iterated like a list.

    Parameters
    ----------
    modules : iterable of Module
        The Modules that it starts with.

    Examples
    --------
    >>> list(fn.nn.ModuleList(fn.nn.Linear(4, 4, bias=False) for _ in range(2)).state_dict())
    ['0.weight', '1.weight']
    """

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        for module in modules:
            self.append(module)

    def _put(self, name: str, module: object) -> None:
        if not isinstance(module, Module):
            raise TypeError(
                f"{type(self).__name__}: each member must be a Module, not {type(module).__name__}"
            )
        setattr(self, name, module)

    def append(self, module: Module) -> Self:
        """Add `module` at the end, and return this container."""
        # A slice of a Sequential keeps its keys, so the next number may be taken.
        self._put(next(key for key in map(str, itertools.count(len(self))) if key not in vars(self)), module)
        return self

    def __iter__(self) -> Iterator[Module]:
        return (module for _, module in self._members(Module))

    def __len__(self) -> int:
        return len(self._members(Module))

    @overload
    def __getitem__(self, index: slice) -> ModuleList: ...
    @overload
    def __getitem__(self, index: int) -> Any: ...
    def __getitem__(self, index: int | slice) -> Module:
        members = self._members(Module)
        return self._holding(dict(members[index])) if isinstance(index, slice) else members[index][1]

    def __setitem__(self, index: int, module: Module) -> None:
        self._put(self._members(Module)[index][0], module)

    def _holding(self, modules: dict[str, Module]) -> ModuleList:
        return ModuleList(modules.values())


def _are_one_pass(first: Module, second: Module, x: Any) -> bool:
    """Whether they are a norm and a ReLU as fastnorm has them, and one kernel gives the bits of the two."""
    return (
        hasattr(first, "_normalized")
        and hasattr(second, "_as_activation")
        and type(x) in (np.ndarray, Tensor)
        and x.dtype in (FLOAT32, FLOAT64)
        and modes.watch is None
        and all(
            # A subclass or a hook, on the layer or on its class, must be called.
            type(layer).__module__ == "fastnorm.nn"
            and (layer.forward, layer.__call__) == (layer._original_forward, layer._original_call)
            for layer in (first, second)
        )
    )


class Sequential(ModuleList):
    """Applies its Modules in turn.

    Parameters
    ----------
    *modules : Module
        The Modules, in order. Give a single dict to name them instead of numbering them.

    Examples
    --------
    >>> fn.nn.Sequential(fn.nn.Linear(4, 2), fn.nn.ReLU())(np.ones((3, 4), np.float32)).shape
    (3, 2)
    """

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        named = (
            modules[0] if len(modules) == 1 and isinstance(modules[0], Mapping) else dict(enumerate(modules))
        )
        for name, module in named.items():
            self._put(str(name), module)

    def _holding(self, modules: dict[str, Module]) -> ModuleList:
        return Sequential(modules)

    def forward(self, x: Any) -> Any:
        waiting: list[Any] = list(self)[::-1]
        while waiting:
            module = waiting.pop()
            if waiting and _are_one_pass(module, waiting[-1], x):
                x = module._normalized(x, **waiting.pop()._as_activation())
            else:
                x = module(x)
        return x
