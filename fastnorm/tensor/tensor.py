"""An array with value semantics and gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastnorm._platform.forks import fork_safe_lock
from fastnorm.arrays.arguments import is_float, is_real, real_array, shaped
from fastnorm.arrays.memory import owner_of
from fastnorm.launch.elementwise.large_arrays import cast, of_elements
from fastnorm.operand.dispatch import Arguments
from fastnorm.operand.in_place import Normalizable
from fastnorm.operand.syntax import Operand
from fastnorm.operand.trees import leaves_of, map_leaves
from fastnorm.operators.base import Operator, Options
from fastnorm.operators.elementwise import CAST
from fastnorm.operators.options import CastOptions
from fastnorm.operators.shapes import ASSIGN
from fastnorm.tensor import _eager, callers, dlpack, tape
from fastnorm.tensor._eager import TapeEntry, fresh
from fastnorm.tensor.backward import backward
from fastnorm.tensor.modes import modes
from fastnorm.tensor.shortcuts import shortcuts
from fastnorm.tensor.storage import is_alone, read_only, root

_grad_lock = fork_safe_lock()


class Tensor(Normalizable):
    """An array with gradients, whose copies and views cost nothing and never change one another.

    A write to a Tensor happens in place only if nothing else can see its memory, and otherwise goes into
    new memory.

    Parameters
    ----------
    array : array_like
        The values. An array, or anything with DLPack, is borrowed without a copy and is never written.
    requires_grad : bool
        Whether :meth:`backward` gives this Tensor a :attr:`grad`. That needs a dtype of floats.

    Examples
    --------
    >>> x = fn.Tensor(np.float32([-1, 2]), requires_grad=True)
    >>> (x.relu() * x).sum().backward()
    >>> x.grad
    Tensor([0., 4.], dtype=float32)
    """

    __slots__ = ("__weakref__", "_array", "_origin", "_owned", "_source")
    __hash__ = object.__hash__
    _is_eager = True
    _owned: bool  # fastnorm allocated the memory
    _source: tape.Source | None
    _origin: callers.Origin | None  # of a view

    def __init__(self, array: ArrayLike, requires_grad: bool = False) -> None:
        if isinstance(array, Tensor):
            self._array, self._owned = array._read(), array._owned
        else:
            data = real_array("Tensor", "array", dlpack.imported(array))
            # A view of its own, whose shape the caller cannot change.
            self._array, self._owned = data.view(), False
        self._source = self._origin = None
        if modes.watch is not None:
            modes.watch.made(self)
        self.requires_grad = requires_grad

    def _read(self) -> np.ndarray:
        if modes.watch is not None:
            modes.watch.add_tensor(self)
        return self._array

    def _would_lose_gradient(self) -> bool:
        """A result that `backward` has passed has no gradient left to lose."""
        if not (modes.recording and self.requires_grad and self._source):
            return False
        return isinstance(owner := self._source[0], tape.Leaf) or owner.result is not None

    def _check_conversion(self, instead: str) -> None:
        if self._would_lose_gradient():
            raise TypeError(
                "a Tensor that requires a gradient cannot be converted, since no gradient would pass "
                f"through the result; if that is meant, call {instead} first"
            )

    def _as_view_of(self, whole: Tensor) -> Tensor:
        self._origin = _eager.origin_of_view(whole, whole._origin)
        return self

    def _own(self) -> None:
        """Stop borrowing."""
        if not self._owned:
            self._array, self._owned = self._array.copy("K"), True

    def _lift(self, array: np.ndarray) -> Tensor:
        return Tensor(array)

    def _adopt(self, array: np.ndarray) -> Tensor | np.ndarray:
        # An array would take the values that are assigned to it, and drop their gradients.
        return fresh(array) if is_real(array.dtype) else array

    def _is_leaf(self) -> bool:
        return self._source is None or isinstance(self._source[0], tape.Leaf)

    def _is_writable(self) -> bool:
        """Ask before putting the array anywhere, since that counts as sharing it."""
        return self._owned and modes.watch is None and is_alone(self)

    _apply = _eager.apply

    def _update(
        self, operator: Operator[Options], inputs: Sequence[Any], options: Options, prepared: object = None
    ) -> Tensor:
        if self._origin:
            callers.check_write(operator.name, self._origin)
        writable, dtype, alike = self._is_writable(), self._array.dtype, True
        arrays, sources = [], []
        if not writable:
            self._read()
        for value in inputs:
            is_tensor = isinstance(value, Tensor)
            if not is_tensor and isinstance(value, Operand):
                raise TypeError(f"compile: {operator.name} cannot write a traced value into a Tensor")
            arrays.append(value._array if is_tensor else value)
            sources.append(value._source if is_tensor else None)
            alike = alike and (value is None or arrays[-1].dtype is dtype)
        if (
            writable
            and alike
            and 0 in operator.overwritable
            and operator is not ASSIGN
            and inputs[0] is self
            and dtype.kind == "f"
            and not any(sources)
        ):
            # The operator's own checks are enough.
            operator.run(options, *arrays, out=self._array)
            return self
        if modes.recording and self._source is not None and isinstance(self._source[0], tape.Leaf):
            raise RuntimeError(
                f"{operator.name}: a Tensor marked requires_grad can change only under no_grad()"
            )
        result = operator.infer(options, *arrays)
        self._check_update(operator.name, result)
        records = modes.recording and any(sources) and is_float(self.dtype)
        # An input is overwritten only if no gradient needs it, and if the rest can still be read.
        if records and (operator.keeps_inputs or operator.gradient is None or result.dtype != self.dtype):
            writable = False
        if operator is ASSIGN and inputs[-1] is self:
            writable = False
        casts = operator.casts and result.dtype != dtype and np.can_cast(result.dtype, dtype, "same_kind")
        casts = casts and not records and modes.watch is None
        if casts or (writable and result.dtype == dtype):
            out = self._array if writable else np.empty_like(self._array)
            run = operator.run if prepared is None else partial(operator.run, prepared=prepared)
            run(options, *arrays, out=out)
            source = (TapeEntry(operator, options, arrays, sources, out), 0) if records else None
            self._array, self._owned = out, True
        else:
            made = self._apply(operator, inputs, options, prepared)
            made = made if made.dtype == self.dtype else made._apply(CAST, (made,), CastOptions(self.dtype))
            self._array, self._owned, source = made._array, True, made._source
        if modes.recording:
            self._source = source
        return self

    def _unsupported(
        self, name: str, function: Callable[..., object], arguments: Sequence[object], keywords: Arguments
    ) -> object:
        """NumPy answers the call, on read-only views."""
        values = leaves_of((arguments, keywords))
        if name.endswith(".at") or any(isinstance(out, Tensor) for out in leaves_of(keywords.get("out"))):
            raise TypeError(f"{name} cannot write into a Tensor this way; assign its result instead")
        loses = modes.recording and any(isinstance(value, Tensor) and value.requires_grad for value in values)
        if loses and keywords.get("out") is not None:
            raise _eager.no_gradient(name)
        arguments, keywords = map_leaves(
            lambda value: value.numpy() if isinstance(value, Tensor) else value, (arguments, keywords)
        )
        result = function(*arguments, **keywords)
        dtypes = [leaf.dtype for leaf in leaves_of(result) if isinstance(leaf, np.ndarray | np.generic)]
        if loses and (result is None or any(dtype.kind == "c" or is_float(dtype) for dtype in dtypes)):
            raise _eager.no_gradient(name)

        def wrap(leaf: object) -> object:
            if not isinstance(leaf, np.ndarray) or not is_real(leaf.dtype):
                return leaf
            made = fresh(leaf, leaf.base is None and not any(leaf is value for value in values))
            return made._as_view_of(self) if root(leaf) is root(self._array) else made

        return result if keywords.get("out") is not None else map_leaves(wrap, result)

    @property
    def requires_grad(self) -> bool:
        """Whether gradients pass back to this Tensor."""
        self._read()
        return self._source is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self._read()
        if wanted and not is_float(self.dtype):
            raise TypeError(f"Tensor: requires_grad needs floats, not {self.dtype}")
        self._source = (self._source or (tape.Leaf(), 0)) if wanted else None

    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients that have reached a Tensor marked `requires_grad`. None clears it."""
        self._read()
        if not (self._source and isinstance(leaf := self._source[0], tape.Leaf)):
            return None
        if modes.watch is not None:
            modes.watch.add(leaf, "grad", leaf.grad)
        return leaf.grad

    @grad.setter
    def grad(self, grad: ArrayLike | None) -> None:
        if self._source and isinstance(self._source[0], tape.Leaf):
            if grad is not None:
                grad = grad if isinstance(grad, Tensor) else Tensor(grad)
                shaped("Tensor", "grad", grad._array, self.shape)
            with _grad_lock:
                if grad is not self.grad:
                    self._source[0].grad = grad
        elif grad is not None:
            raise RuntimeError("Tensor: only a Tensor marked requires_grad keeps a grad")

    def backward(self, grad: ArrayLike | None = None) -> None:
        """Add to the `grad` of each Tensor marked `requires_grad` that this one depends on.

        It frees the values that were saved for it, so it runs only once for each result.

        Parameters
        ----------
        grad : array_like, optional
            The gradient of this Tensor itself, with its shape. For a single element it defaults to 1.

        Examples
        --------
        >>> x = fn.Tensor(np.float32([1, 2]), requires_grad=True)
        >>> (x * x).backward([1, 10])
        >>> x.grad
        Tensor([ 2., 40.], dtype=float32)
        """
        if self._source is None:
            raise RuntimeError("backward: this Tensor depends on none that is marked requires_grad")
        if grad is None and self.size != 1:
            raise ValueError(f"backward: grad must be given for a Tensor of shape {self.shape}")
        grad = grad._read() if isinstance(grad, Tensor) else grad
        seed = np.ones(self.shape) if grad is None else shaped("backward", "grad", grad, self.shape)
        seed = read_only(seed.astype(self.dtype, copy=False))
        for leaf, found in backward(self._source, seed).items():
            # NumPy adds without the GIL, so another thread's sum could be overwritten.
            with _grad_lock:
                if modes.watch is not None:
                    modes.watch.add(leaf, "grad", leaf.grad)
                if leaf.grad is not None:
                    found = np.asarray(of_elements(np.add, leaf.grad._array, found))
                # A part of a larger array would keep it all alive, and the caller's own is read-only here.
                is_whole = found.flags.writeable and owner_of(found).nbytes == found.nbytes
                leaf.grad = fresh(found if is_whole else cast(found, found.dtype))

    def detach(self) -> Tensor:
        """Return a Tensor with the same values, through which no gradient passes."""
        return fresh(self._read(), self._owned)._as_view_of(self)

    def clone(self) -> Tensor:
        """Return an independent Tensor, which shares memory until either is written. Gradients pass."""
        made = self.reshape(self.shape)
        made._origin = None
        return made

    copy = __copy__ = clone

    def numpy(self) -> np.ndarray:
        """Return a read-only array without a copy. No later write to the Tensor shows in it."""
        return read_only(self._read())

    def data_ptr(self) -> int:
        """Return the address of the first element, as an int."""
        return self._array.__array_interface__["data"][0]

    def item(self) -> Any:
        return self._read().item()

    def tolist(self) -> Any:
        return self._read().tolist()

    def __bool__(self) -> bool:
        return bool(self._read())

    def __float__(self) -> float:
        # Like item(), float(t) asks for the value alone. math.exp(t) and its kin do not.
        if self._source is not None and not callers.wants_value_alone():
            self._check_conversion("item()")
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return self._read().__index__()

    def __contains__(self, value: object) -> bool:
        return value in self._read()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        self._check_conversion("numpy() or detach()")
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        # PyTorch ignores DLPack's read-only flag, and its writes would reach clones and saved values.
        if options.get("copy") is False:
            raise BufferError("Tensor: DLPack exports a copy, so copy=False cannot be honoured")
        self._check_conversion("detach()")
        return dlpack.exported(
            self._read().copy("K"), **options | ({"copy": None} if "copy" in options else {})
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __getstate__(self) -> dict[str, object]:
        return {"array": self.numpy(), "requires_grad": self.requires_grad}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Tensor.__init__(self, **state)
        self._own()

    def __format__(self, specification: str) -> str:
        return format(self._read(), specification) if specification else repr(self)

    def __repr__(self) -> str:
        values = np.array2string(self._array, separator=", ", prefix="Tensor(")
        hides_shape = not self.size or self.size > np.get_printoptions()["threshold"]
        details = (
            [f"shape={self.shape}"] * hides_shape
            + [f"dtype={self.dtype}"]
            + ["requires_grad=True"] * self.requires_grad
        )
        return f"Tensor({values}, {', '.join(details)})"


_eager.set_tensor_type(Tensor)
for _name, _method in shortcuts().items():
    setattr(Tensor, _name, _method)
