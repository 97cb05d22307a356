"""Terms as the operations that the elementwise machine has; see _native/elementwise/instructions.pxd."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastnorm._native.runtime._launch import element_type
from fastnorm.launch.elementwise.terms import BOOL, INT64, LOGIC, Term

_ON_BOOLS = {
    "add": "bitwise_or",
    "maximum": "bitwise_or",
    "multiply": "bitwise_and",
    "minimum": "bitwise_and",
    "not_equal": "bitwise_xor",
}
_FLIPPED = {"greater": "less", "greater_equal": "less_equal"}
# Their results need no rounding: each is one of the arguments, but for its sign, or a whole number.
_EXACT = {
    "where",
    "maximum",
    "minimum",
    "relu",
    "positive",
    "sign",
    "floor",
    "ceil",
    "trunc",
    "rint",
    "constant",
}
_LARGEST_PRODUCT = 8


@dataclass(frozen=True, eq=False)
class MachineValue:
    """The first argument is in the accumulator. A value without arguments is a "view" or a "constant"."""

    operation: str
    arguments: tuple[MachineValue, ...] = ()
    number: int = 0  # of the view, or the ElementType of a cast
    lane: bytes = b""


class Lowering:
    def __init__(self, compute: np.dtype) -> None:
        self._compute, self._integers = compute, compute == INT64
        self._made: dict[tuple[object, ...], MachineValue] = {}

    def _make(
        self, operation: str, *arguments: MachineValue, number: int = 0, lane: bytes = b""
    ) -> MachineValue:
        key = (operation, arguments, number, lane)
        return self._made.setdefault(key, MachineValue(*key))

    def _constant(self, number: float | np.ndarray) -> MachineValue:
        return self._make("constant", lane=np.asarray(number).astype(self._compute).tobytes())

    def _known(self, value: MachineValue) -> float | None:
        return np.frombuffer(value.lane, self._compute).item() if value.lane else None

    def _not(self, truth: MachineValue) -> MachineValue:
        return self._make("bitwise_xor", truth, self._constant(1))

    def _if_less(self, a: MachineValue, b: MachineValue, yes: MachineValue, no: MachineValue) -> MachineValue:
        return self._make("int_replace_if_less" if self._integers else "replace_if_less", no, a, b, yes)

    def _truth(self, value: MachineValue, dtype: np.dtype) -> MachineValue:
        return value if dtype == BOOL else self._apply("not_equal", value, self._constant(0))

    def _apply(self, name: str, x: MachineValue, *others: MachineValue) -> MachineValue:
        if name in _FLIPPED:
            return self._apply(_FLIPPED[name], others[0], x)
        if name.startswith(("bitwise_", "logical_")):
            return self._make(name.replace("logical", "bitwise"), x, *others)
        if name == "sign":
            zero = self._constant(0)
            rest = self._if_less(x, zero, self._constant(-1), self._apply("add", x, zero))
            return self._if_less(zero, x, self._constant(1), rest)
        if name == "positive":
            return x
        return self._of_integers(name, x, *others) if self._integers else self._of_floats(name, x, *others)

    def _of_integers(self, name: str, x: MachineValue, y: MachineValue | None = None) -> MachineValue:
        make, constant, y = self._make, self._constant, y or x
        match name:
            case "negative":
                return make("int_subtract", constant(0), x)
            case "absolute":
                return self._if_less(x, constant(0), self._apply("negative", x), x)
            case "square":
                return make("int_multiply", x, x)
            case "invert":
                return make("bitwise_xor", x, constant(-1))
            case "maximum":
                return self._if_less(x, y, y, x)
            case "minimum":
                return self._if_less(y, x, y, x)
            case "not_equal":
                return self._not(make("int_equal", x, y))
            case "less_equal":
                return self._not(make("int_less", y, x))
            case "isnan" | "isinf" | "isfinite":
                return constant(name == "isfinite")
            case "floor" | "ceil" | "trunc" | "rint":
                return x
        return make(f"int_{name}", x, y)

    def _of_floats(self, name: str, x: MachineValue, *others: MachineValue) -> MachineValue:
        make, constant, apply = self._make, self._constant, self._apply
        match name:
            case "negative":
                return make("bitwise_xor", x, constant(-0.0))
            case "absolute":
                all_but_sign = np.array(
                    np.iinfo(f"i{self._compute.itemsize}").max, f"i{self._compute.itemsize}"
                )
                return make("bitwise_and", x, make("constant", lane=all_but_sign.tobytes()))
            case "reciprocal":
                return make("divide_into", x, constant(1))
            case "ceil":
                return apply("negative", make("floor", apply("negative", x)))
            case "trunc":
                return make(
                    "bitwise_or", make("floor", apply("absolute", x)), make("bitwise_and", x, constant(-0.0))
                )
            case "isnan":
                return make("not_equal", x, x)
            case "isinf" | "isfinite":
                return make("equal" if name == "isinf" else "less", apply("absolute", x), constant(np.inf))
            case "maximum" | "minimum":
                return self._extreme(name, x, *others)
            case "power":
                return self._power(x, *others)
        return make(name, x, *others)

    def _extreme(self, name: str, x: MachineValue, y: MachineValue) -> MachineValue:
        """Of two zeros, NumPy gives the second."""
        bounded = "at_least" if name == "maximum" else "at_most"
        first, second = self._known(x), self._known(y)
        if first is not None and not np.isnan(first):
            return self._make(bounded, y, x)
        if second and not np.isnan(second):
            return self._make(bounded, x, y)
        return (
            self._make("relu", x) if name == "maximum" and y is self._constant(0) else self._make(name, x, y)
        )

    def _power(self, x: MachineValue, y: MachineValue) -> MachineValue:
        exponent = self._known(y)
        if exponent == 0.5:
            return self._make("sqrt", x)
        if exponent is None or exponent not in range(-2, _LARGEST_PRODUCT + 1):
            return self._make("power", x, y)
        result = base = self._apply("reciprocal", x) if exponent < 0 else x
        for bit in f"{abs(int(exponent)):b}"[1:]:
            result = self._make("square", result)
            result = self._make("multiply", result, base) if bit == "1" else result
        return result if exponent else self._constant(1)

    def _unrounded(
        self, term: Term, values: Sequence[MachineValue], dtypes: Sequence[np.dtype]
    ) -> MachineValue:
        name = term.name
        if name == "constant":
            with np.errstate(all="ignore"):
                return self._constant(np.asarray(term.number).astype(term.dtype))
        if name == "astype":
            return self._truth(values[0], dtypes[0]) if term.dtype == BOOL else values[0]
        if name == "where":
            truth = self._truth(values[0], dtypes[0])
            a, b = truth.arguments if truth.operation in ("less", "int_less") else (self._constant(0), truth)
            return self._if_less(a, b, *values[1:])
        if name == "leaky_relu":
            x = values[0]
            return self._if_less(
                x, self._constant(0), self._make("multiply", x, self._constant(term.number)), x
            )
        if name in LOGIC or (all(dtype == BOOL for dtype in dtypes) and term.dtype == BOOL):
            values = list(map(self._truth, values, dtypes))
            if name in ("logical_not", "invert"):
                return self._not(values[0])
            if name in _ON_BOOLS:
                return self._make(_ON_BOOLS[name], *values)
        return self._apply(name, *values)

    def _needs_rounding(self, term: Term, dtypes: Sequence[np.dtype]) -> bool:
        if term.name in _EXACT or term.dtype in (BOOL, self._compute):
            return False
        if term.name == "astype":
            widens = dtypes[0].itemsize < term.dtype.itemsize and np.can_cast(dtypes[0], term.dtype)
            return dtypes[0] not in (BOOL, term.dtype) and not widens
        return term.dtype.itemsize < self._compute.itemsize

    def result(
        self, terms: Sequence[Term], operand_dtypes: Sequence[np.dtype], first_view: int
    ) -> MachineValue:
        values = [self._make("view", number=first_view + number) for number in range(len(operand_dtypes))]
        dtypes = [*operand_dtypes, *(term.dtype for term in terms)]
        for number, term in enumerate(terms, 1):
            given = [dtypes[argument] for argument in term.arguments]
            value = self._unrounded(term, [values[argument] for argument in term.arguments], given)
            # The store rounds the last term.
            if number < len(terms) and self._needs_rounding(term, given):
                value = self._make("cast", value, number=element_type(term.dtype))
            values.append(value)
        return values[-1]
