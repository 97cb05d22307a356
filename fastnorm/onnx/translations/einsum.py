"""Einsum, as a chain of matrix products."""

import math
import re
from typing import Any

import numpy as np

from fastnorm.arrays.region import broadcast_shapes
from fastnorm.onnx.translations.table import Context, require, translates, widened

# The axes of an ellipsis get the characters from here on, which no equation has.
_FIRST_UNNAMED = 0x100
_TERM = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"


def _is_supported(equation: str) -> bool:
    """Well formed, and with no label twice in the output."""
    equation = equation.replace(" ", "")
    return bool(re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", equation)) and not re.search(
        r">.*(\w).*\1", equation
    )


def _labels(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """A character for each axis of the inputs, and of the output."""

    def spelled(term: str, count: int) -> str:
        return term.replace("...", "".join(chr(_FIRST_UNNAMED + axis) for axis in reversed(range(count))))

    left, arrow, output = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    if not arrow:
        output = "..." + "".join(sorted(one for one in left if one.isalpha() and left.count(one) == 1))
    inputs, output = list(map(spelled, terms, counts)), spelled(output, max(counts))
    require(
        len(terms) == len(ranks) and list(map(len, inputs)) == ranks and set(output) <= set("".join(inputs)),
        f"{equation!r} does not fit inputs with {ranks} axes",
    )
    return inputs, output


def _grouped(x: Any, labels: str, *groups: str) -> Any:
    """With one axis for each group of labels, and summed over the labels in none."""
    kept = "".join(groups)
    shape = [math.prod(x.shape[labels.index(one)] for one in group) for group in groups]
    others = tuple(axis for axis, one in enumerate(labels) if one not in kept)
    x = widened(x).sum(others, keepdims=True) if others else x
    return x.transpose([*map(labels.index, kept), *others]).reshape(shape)


def _diagonal(context: Context, x: Any, labels: str) -> tuple[Any, str]:
    """With each label once."""
    for label in dict.fromkeys(one for one in labels if labels.count(one) > 1):
        axes = [axis for axis, one in enumerate(labels) if one == label]
        length = x.shape[axes[0]]
        require(
            all(x.shape[axis] == length for axis in axes), f"the axes {label!r} of {x.shape} differ in length"
        )
        x = np.moveaxis(x, axes, range(len(axes)))[(context.arange(length),) * len(axes)]
        labels = label + labels.replace(label, "")
    return x, labels


@translates("Einsum", equation=_is_supported)
def _einsum(context: Context, *inputs: Any, equation: str) -> Any:
    terms, output = _labels(equation, [one.ndim for one in inputs])
    pairs = [_diagonal(context, *one) for one in zip(inputs, terms)]
    inputs, terms = tuple(one for one, _ in pairs), [term for _, term in pairs]
    lengths: dict[str, int] = {}
    for term, one in zip(terms, inputs):
        for label, length in zip(term, one.shape):
            (lengths[label],) = broadcast_shapes([length], [lengths.get(label, 1)])
    x, *others = (
        np.broadcast_to(one, [lengths[label] for label in term]) for term, one in zip(terms, inputs)
    )
    labels = terms.pop(0)
    for other in others:
        term = terms.pop(0)
        needed = output + "".join(terms)
        batch = "".join(one for one in labels if one in term and one in needed)
        inner = "".join(one for one in labels if one in term and one not in needed)
        rows = "".join(one for one in labels if one not in term and one in needed)
        columns = "".join(one for one in term if one not in labels and one in needed)
        product = _grouped(x, labels, batch, rows, inner) @ _grouped(other, term, batch, inner, columns)
        labels = batch + rows + columns
        x = product.reshape([lengths[label] for label in labels])
    return _grouped(x, labels, *output)
