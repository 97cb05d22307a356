"""Einsum, as a chain of matrix products."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fastnorm.arrays.arguments import is_float, is_half
from fastnorm.arrays.region import broadcast_shapes, placeholder
from fastnorm.launch.matmul.products import matmul
from fastnorm.operators.base import Gradients, Operator, Traced
from fastnorm.operators.options import EinsumOptions

# The axes of an ellipsis get the characters from here on, which no equation has.
_FIRST_UNNAMED = 0x100
_TERM = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"
# With fewer terms, NumPy's loop is done before the products are set up.
_MANY_TERMS = 1 << 15


def is_equation(equation: str) -> bool:
    """Tells whether an equation is well formed and has no label twice in its output."""
    equation = equation.replace(" ", "")
    is_formed = re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", equation)
    return bool(is_formed) and not re.search(r">.*(\w).*\1", equation)


def _labels(equation: str, inputs: Sequence[Traced]) -> tuple[list[str], str]:
    """Returns a character for each axis of the inputs and of the output."""

    def spelled(term: str, count: int) -> str:
        return term.replace("...", "".join(chr(_FIRST_UNNAMED + axis) for axis in reversed(range(count))))

    left, arrow, output = equation.replace(" ", "").partition("->")
    given, ranks = left.split(","), [x.ndim for x in inputs]
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(given, ranks)]
    if not arrow:
        output = "..." + "".join(
            sorted(label for label in left if label.isalpha() and left.count(label) == 1)
        )
    terms, output = list(map(spelled, given, counts)), spelled(output, max(counts))
    if len(given) != len(ranks) or list(map(len, terms)) != ranks or not set(output) <= set("".join(terms)):
        raise ValueError(f"{equation!r} does not fit inputs with {ranks} axes")
    return terms, output


def _lengths(terms: Sequence[str], inputs: Sequence[Traced]) -> dict[str, int]:
    lengths: dict[str, int] = {}
    for term, x in zip(terms, inputs):
        for label, length in zip(term, x.shape):
            if length != x.shape[term.index(label)]:
                raise ValueError(f"the axes {label!r} of {x.shape} differ in length")
            (lengths[label],) = broadcast_shapes([length], [lengths.get(label, 1)])
    return lengths


def _grouped(x: Traced, labels: str, *groups: str) -> Traced:
    """Gives `x` one axis for each group of labels, and sums it over the labels that are in no group."""
    kept = "".join(groups)
    shape = [math.prod(x.shape[labels.index(label)] for label in group) for group in groups]
    summed = tuple(axis for axis, label in enumerate(labels) if label not in kept)
    if summed:
        # In 16 bits, sums stall.
        x = (x.astype(np.float32) if is_half(x.dtype) else x).sum(summed, keepdims=True)
    return x.transpose([*map(labels.index, kept), *summed]).reshape(shape)


def _diagonal(
    x: Traced, labels: str, lengths: dict[str, int], arange: Callable[[int], Traced]
) -> tuple[Traced, str]:
    """Takes diagonals until each label occurs once, and broadcasts each axis to its full length."""
    for label in dict.fromkeys(name for name in labels if labels.count(name) > 1):
        axes = [axis for axis, name in enumerate(labels) if name == label]
        x = np.moveaxis(x, axes, range(len(axes)))[(arange(x.shape[axes[0]]),) * len(axes)]
        labels = label + labels.replace(label, "")
    return np.broadcast_to(x, [lengths[label] for label in labels]), labels


def _contracted(
    terms: Sequence[str],
    output: str,
    inputs: Sequence[Traced],
    multiply: Callable[[Traced, Traced], Traced],
    arange: Callable[[int], Traced] = np.arange,
) -> Traced:
    lengths = _lengths(terms, inputs)
    (x, labels), *remaining = (
        _diagonal(factor, term, lengths, arange) for factor, term in zip(inputs, terms)
    )
    while remaining:
        # A factor that shares no label would make an outer product, so it waits.
        right, term = remaining.pop(
            next((at for at, (_, later) in enumerate(remaining) if set(later) & set(labels)), 0)
        )
        needed = output + "".join(later for _, later in remaining)
        batch = "".join(label for label in labels if label in term and label in needed)
        inner = "".join(label for label in labels if label in term and label not in needed)
        rows = "".join(label for label in labels if label not in term and label in needed)
        columns = "".join(label for label in term if label not in labels and label in needed)
        product = multiply(
            _grouped(x, labels, batch, rows, inner), _grouped(right, term, batch, inner, columns)
        )
        labels = batch + rows + columns
        x = product.reshape([lengths[label] for label in labels])
    return _grouped(x, labels, *output)


def by_products(
    equation: str, inputs: Sequence[Traced], arange: Callable[[int], Traced] = np.arange
) -> Traced:
    """Computes an einsum of arrays or operands. Sums of half floats give float32."""
    return _contracted(*_labels(equation, inputs), inputs, np.matmul, arange)


def _infer(options: EinsumOptions, *inputs: np.ndarray) -> np.ndarray:
    equation = options.equation
    terms, output = _labels(equation, inputs)
    lengths = _lengths(terms, inputs)
    if "->" in equation and max(lengths, default="") > max(output + "z"):
        raise ValueError(f"einsum: the output of {equation!r} lacks the '...' of its inputs")
    return placeholder([lengths[label] for label in output], np.result_type(*(x.dtype for x in inputs)))


def _in_numpy(options: EinsumOptions, *inputs: np.ndarray) -> np.ndarray:
    result = np.asarray(np.einsum(options.equation, *inputs, optimize=options.optimize))
    return result.copy("K") if any(np.may_share_memory(result, x) for x in inputs) else result


def _run(options: EinsumOptions, *inputs: np.ndarray) -> np.ndarray:
    """Large products of floats go to the kernel, unless they only multiply and sum a few elements each."""
    if len(inputs) > 1 and math.prod(factor.size for factor in inputs) >= _MANY_TERMS:
        result, (terms, output) = _infer(options, *inputs), _labels(options.equation, inputs)
        count = math.prod(_lengths(terms, inputs).values())
        is_product = count >= 16 * result.size or count > max(factor.size for factor in inputs)
        if is_float(result.dtype) and count >= _MANY_TERMS and is_product:
            factors = [factor.astype(result.dtype, copy=False) for factor in inputs]
            return _contracted(terms, output, factors, matmul).astype(result.dtype, copy=False)
    return _in_numpy(options, *inputs)


def _gradient(options: EinsumOptions, grad: np.ndarray, _: object, *inputs: np.ndarray) -> Gradients:
    terms, output = _labels(options.equation, inputs)

    def of_input(place: int) -> np.ndarray:
        x, term, other_terms = inputs[place], terms[place], [*terms[:place], *terms[place + 1 :], output]
        factors = [
            factor.astype(grad.dtype, copy=False) for factor in (*inputs[:place], *inputs[place + 1 :], grad)
        ]
        own = {label: length for label, length in zip(term, x.shape) if length != 1}
        known = _lengths(other_terms, factors)
        found = _contracted(
            other_terms[::-1], "".join(label for label in own if label in known), factors[::-1], matmul
        )
        found = found.reshape([known.get(label, 1) if label in own else 1 for label in dict.fromkeys(term)])
        if len(set(term)) == len(term):
            return np.broadcast_to(found, x.shape)
        dx, numbers = np.zeros(x.shape, found.dtype), [term.index(label) for label in term]
        np.einsum(dx, numbers, list(dict.fromkeys(numbers)))[...] = found
        return dx

    return [partial(of_input, place) for place in range(len(inputs))]


def _expand(options: EinsumOptions, *inputs: Traced) -> Traced:
    dtype = np.result_type(*(x.dtype for x in inputs))
    return by_products(options.equation, [x.astype(dtype, copy=False) for x in inputs]).astype(dtype)


EINSUM = Operator(
    "einsum",
    _run,
    _infer,
    _gradient,
    in_numpy=_in_numpy,
    expand=_expand,
    inputs=("*factors",),
    keeps_inputs=True,
)
