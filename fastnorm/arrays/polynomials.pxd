"""Polynomials with integer coefficients, in numbered atoms.

Their terms are a dict from each product of atoms, a sorted tuple, to its coefficient, which is never 0.
"""


cdef inline dict constant(number):
    return {(): number} if number else {}


cdef inline bint is_constant(dict terms) except -1:
    return len(terms) == (() in terms)


cdef inline dict plus(dict a, dict b, factor):
    """Return ``a + factor * b``."""
    cdef dict total = a.copy()
    for product, coefficient in b.items():
        found = total.pop(product, 0) + factor * coefficient
        if found:
            total[product] = found
    return total


cdef inline dict times(dict a, dict b):
    cdef dict total = {}
    for left, left_factor in a.items():
        for right, right_factor in b.items():
            key = tuple(sorted(left + right)) if left and right else left or right
            found = total.pop(key, 0) + left_factor * right_factor
            if found:
                total[key] = found
    return total


cdef inline Py_ssize_t degree(dict terms) except -1:
    cdef Py_ssize_t highest = 0
    for product in terms:
        highest = max(highest, len(product))
    return highest


cdef inline tuple leading(dict terms):
    return max([(len(product), product[::-1], product) for product in terms])[2]


cdef inline dict exact_quotient(dict a, dict b):
    """Return None if there is a remainder."""
    cdef dict quotient = {}
    cdef tuple lead = leading(b), top
    cdef list rest
    while a:
        top = leading(a)
        if a[top] % b[lead]:
            return None
        rest = list(top)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        quotient[tuple(rest)] = factor = a[top] // b[lead]
        a = plus(a, times({tuple(rest): factor}, b), -1)
    return quotient


cdef inline tuple frozen(dict terms):
    return tuple(sorted(terms.items()))


cdef inline tuple equation(dict terms):
    """Return a key that a polynomial shares with its negative."""
    return min(frozen(terms), frozen(plus({}, terms, -1)))


cdef inline evaluated(dict terms, list values):
    total = 0
    for product, term in terms.items():
        for atom in <tuple>product:
            term = term * values[atom]
        total += term
    return total
