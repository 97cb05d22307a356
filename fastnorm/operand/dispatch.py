"""NumPy's protocols: which operand answers a call, and the hooks by which each kind does."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastnorm.arrays.arguments import Shape, is_float
from fastnorm.launch.elementwise.large_arrays import COMPARISONS
from fastnorm.operand.numpy_functions import FUNCTIONS, as_operand
from fastnorm.operand.trees import leaves_of
from fastnorm.operators.base import Operator, Options
from fastnorm.operators.elementwise import loop_types, of_ufunc
from fastnorm.operators.products import MATMUL

if TYPE_CHECKING:
    from fastnorm.operand.syntax import Operand

# These are the keyword arguments of a call.
Arguments = dict[str, Any]
PLAIN = {int, float, bool, np.ndarray}
# Looking a type up here is quicker than an isinstance that fails.
NEVER_OPERANDS = PLAIN | {type(None), str, tuple}


def _holds(dtype: np.dtype, number: int) -> bool:
    bits = 8 * dtype.itemsize
    return number >> bits == 0 if dtype.kind == "u" else number >> (bits - 1) in (0, -1)


def ufunc_inputs(ufunc: np.ufunc, inputs: Sequence[object]) -> Sequence[object]:
    """Returns arrays and operands, with Python's numbers in the dtype that NumPy would give them."""
    if all(isinstance(value, Dispatcher) or type(value) is np.ndarray for value in inputs):
        return inputs
    inputs = [
        value
        if isinstance(value, Dispatcher) or type(value) in (int, float)
        else as_operand(ufunc.__name__, value)
        for value in inputs
    ]
    dtypes = loop_types(ufunc, tuple(getattr(value, "dtype", type(value)) for value in inputs))
    if ufunc in COMPARISONS and dtypes[0].kind in "iu":
        # An integer beyond the other side's range can still be compared with it.
        dtypes = tuple(
            np.min_scalar_type(value) if type(value) is int and not _holds(dtype, value) else dtype
            for value, dtype in zip(inputs, dtypes)
        )
    return [
        np.array(value, dtype) if type(value) in (int, float) else value
        for value, dtype in zip(inputs, dtypes)
    ]


def overrides(kind: type, protocol: str) -> bool:
    """Tells whether another library's type has its own answer to one of NumPy's protocols."""
    usual = getattr(np.ndarray, protocol)
    return getattr(kind, protocol, usual) is not usual and not issubclass(kind, Dispatcher)


def _foreign_answer(protocol: str, values: Sequence[object], *call: object, **keywords: object) -> object:
    """Asks other libraries' types first. A type that declines may still convert to an array."""
    for value in values:
        if (
            type(value) not in PLAIN
            and not isinstance(value, Dispatcher)
            and overrides(type(value), protocol)
        ):
            answer = getattr(type(value), protocol)(value, *call, **keywords)
            if answer is not NotImplemented:
                return answer
    return NotImplemented


class Dispatcher:
    """This is the half of Operand that NumPy calls."""

    __slots__ = ()
    # This array has the shape and the dtype. Only a Tensor's has values too.
    _array: np.ndarray
    # Where kinds of operand meet, the highest applies the operator.
    _priority = 0

    @property
    def _image_mode(self) -> str | None:
        """Returns the mode of the Pillow image that the operand stands for, if any."""
        return None

    def _apply(
        self, operator: Operator[Options], inputs: Sequence[Any], options: Options, prepared: object = None
    ) -> Any:
        """Applies an operator. `prepared` are packed weights for its `run`; a plan packs its own."""
        raise NotImplementedError

    def _update(
        self, operator: Operator[Options], inputs: Sequence[object], options: Options, prepared: object = None
    ) -> Any:
        """Applies an operator and takes on its result, as ``out=self`` does."""
        raise NotImplementedError

    def _unsupported(
        self, name: str, function: Callable[..., object], arguments: Sequence[object], keywords: Arguments
    ) -> object:
        """Answers a call that no operator stands for."""
        raise NotImplementedError

    def detach(self) -> Dispatcher:
        raise NotImplementedError

    def _lift(self, array: np.ndarray) -> Operand:
        """Returns an array as an operand of this kind."""
        raise NotImplementedError

    def _adopt(self, array: np.ndarray) -> Operand | np.ndarray:
        """Returns what `zeros_like` and similar functions give for their new array."""
        return array

    def _beside(self, tensors: Sequence[Any]) -> list[Any]:
        """Returns a layer's Tensors in the form that goes with this input."""
        return list(tensors)

    def _check_update(self, name: str, result: np.ndarray) -> None:
        if result.shape != self.shape:
            raise ValueError(
                f"{name}: a result of shape {result.shape} cannot be written into shape {self.shape}"
            )
        both_float = is_float(result.dtype) and is_float(self.dtype)
        if not (both_float or np.can_cast(result.dtype, self.dtype, "same_kind")):
            raise TypeError(
                f"{name}: a result of dtype {result.dtype} cannot be written into dtype {self.dtype}"
            )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **keywords: Any) -> Any:
        outs = keywords.get("out", ())
        answer = _foreign_answer("__array_ufunc__", (*inputs, *outs), ufunc, method, *inputs, **keywords)
        if answer is not NotImplemented:
            return answer
        plain = method == "__call__" and ufunc.nout == 1 and keywords.keys() <= {"out"}
        if not (
            plain
            and (ufunc is np.matmul or not ufunc.signature)
            and all(isinstance(out, Dispatcher) for out in outs)
        ):
            name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
            return leader([*inputs, *outs, self])._unsupported(name, getattr(ufunc, method), inputs, keywords)
        operator = MATMUL if ufunc is np.matmul else of_ufunc(ufunc)
        return (outs[0]._update if outs else self._apply)(operator, ufunc_inputs(ufunc, inputs), None)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: Collection[type],
        arguments: Sequence[object],
        keywords: Arguments,
    ) -> Any:
        if any(getattr(kind, "_priority", 0) > self._priority for kind in types):
            return NotImplemented
        if len(types) > 1 and any(overrides(kind, "__array_function__") for kind in types):
            values = leaves_of((arguments, keywords))
            answer = _foreign_answer("__array_function__", values, function, types, arguments, keywords)
            if answer is not NotImplemented:
                return answer
        result = FUNCTIONS[function](self, arguments, keywords) if function in FUNCTIONS else NotImplemented
        if result is NotImplemented:
            return self._unsupported(
                f"{function.__module__}.{function.__name__}", function, arguments, keywords
            )
        return result

    @property
    def shape(self) -> Shape:
        return self._array.shape

    @property
    def dtype(self) -> np.dtype:
        return self._array.dtype

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def size(self) -> int:
        return self._array.size


def leader(values: Iterable[object]) -> Any:
    """Returns the operand that applies an operator to these values, or None if all are plain."""
    found = None
    for value in values:
        if type(value) in NEVER_OPERANDS:
            continue
        if isinstance(value, Dispatcher) and (found is None or value._priority > found._priority):
            found = value
    return found
