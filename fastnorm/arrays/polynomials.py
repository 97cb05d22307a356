"""Polynomials with integer coefficients, in numbered atoms."""

import itertools
import math
from collections.abc import Callable

# From each product of atoms, which are numbered, to its coefficient.
Terms = dict[tuple[int, ...], int]
Frozen = tuple[tuple[tuple[int, ...], int], ...]


def plus(a: Terms, b: Terms, factor: int = 1) -> Terms:
    total = dict(a)
    for product, coefficient in b.items():
        if found := total.pop(product, 0) + factor * coefficient:
            total[product] = found
    return total


def times(a: Terms, b: Terms) -> Terms:
    total: Terms = {}
    for (left, one), (right, other) in itertools.product(a.items(), b.items()):
        key = tuple(sorted(left + right))
        total[key] = total.get(key, 0) + one * other
    return {key: one for key, one in total.items() if one}


def degree(terms: Terms) -> int:
    return max(map(len, terms), default=0)


def exact_quotient(a: Terms, b: Terms) -> Terms | None:
    def leading(terms: Terms) -> tuple[int, ...]:
        return max(terms, key=lambda product: (len(product), product[::-1]))

    quotient, lead = {}, leading(b)
    while a:
        rest = list(top := leading(a))
        if a[top] % b[lead] or any(rest.count(atom) < lead.count(atom) for atom in lead):
            return None
        for atom in lead:
            rest.remove(atom)
        quotient[tuple(rest)] = factor = a[top] // b[lead]
        a = plus(a, times({tuple(rest): factor}, b), -1)
    return quotient


def frozen(terms: Terms) -> Frozen:
    return tuple(sorted(terms.items()))


def equation(terms: Terms) -> Frozen:
    """The same for both signs."""
    return min(frozen(terms), frozen(plus({}, terms, -1)))


def evaluated(terms: Terms, value_of: Callable[[int], int]) -> int:
    return sum(factor * math.prod(map(value_of, product)) for product, factor in terms.items())
