"""Running products in a precision that multiplies integers, and checking their bound."""

from typing import NamedTuple

import numpy as np
from arrays import assert_within

import fastnorm as fn


class IntegerProducts(NamedTuple):
    precision: str
    mark: str  # of a step on integers, in `explain`
    tolerance: float  # times the norms of the row and the column

    def run(self, function, *arrays):
        compiled = fn.compile(function, precision=self.precision)
        assert self.mark in compiled.explain(*arrays)
        return compiled(*arrays)

    def product(self, x, weight):
        return self.run(lambda x: x @ weight.T, x)

    def check(self, x, weight):
        x64, weight64 = x.astype(float), weight.astype(float)
        bound = self.tolerance * np.outer(np.linalg.norm(x64, axis=1), np.linalg.norm(weight64, axis=1))
        assert_within(self.product(x, weight), x64 @ weight64.T, bound, (x.shape, weight.shape))


def relative_error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)
