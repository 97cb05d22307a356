"""Data like users', on which fast algorithms go wrong, and the bound that a plain float32 sum keeps on it."""

import numpy as np
from arrays import FLOAT32, assert_within

MARKS = [np.nan, np.inf, -9999.0, 65535.0, -3.4e38]


def _along(rng, shape, axis, draw):
    return draw(shape[axis]).reshape([-1 if index == axis % len(shape) else 1 for index in range(len(shape))])


def _marked(rng, shape, axis):
    x = 1 + 0.1 * rng.standard_normal(shape)
    if x.size:
        x.flat[rng.integers(x.size, size=1 + x.size // 5000)] = rng.choice(MARKS)
    return x


def _region(rng, shape, axis):
    """True in one corner, through all the features."""
    inside = np.ones(shape, bool)
    for cut_axis in set(range(len(shape))) - {axis % len(shape)}:
        inside &= _along(
            rng, shape, cut_axis, lambda length: np.arange(length) >= rng.integers(length + 1) // 2
        )
    return inside


def _by_place(rng, shape, axis):
    return rng.random([1 if index == axis % len(shape) else length for index, length in enumerate(shape)])


# Each makes inputs of a shape, whose features lie along `axis`.
INPUTS = {
    "normal": lambda rng, shape, axis: rng.standard_normal(shape),
    "spectra": lambda rng, shape, axis: (
        rng.standard_normal(shape) ** 2 * _along(rng, shape, axis, lambda length: np.logspace(0, -10, length))
    ),
    "integers": lambda rng, shape, axis: rng.integers(0, 3000, shape),
    "one-hot": lambda rng, shape, axis: (
        (draw := rng.random(shape)) == draw.max(axis, keepdims=True, initial=0)
    ),
    "marks": _marked,
    "no data in a region": lambda rng, shape, axis: np.where(
        _region(rng, shape, axis), rng.choice(MARKS), 1 + 0.1 * rng.standard_normal(shape)
    ),
    "masked": lambda rng, shape, axis: rng.standard_normal(shape) * _region(rng, shape, axis),
    "points": lambda rng, shape, axis: rng.standard_normal(shape) * (_by_place(rng, shape, axis) < 0.03),
    "HDR": lambda rng, shape, axis: (
        rng.random(shape) * np.where(_by_place(rng, shape, axis) < 0.01, 5e4, 0.01)
    ),
}


def _filter_bank(rng, shape):
    """Triangles along the features."""
    centres = np.linspace(0, shape[1] - 1, shape[0])[:, None]
    bank = np.maximum(1 - abs(np.arange(shape[1]) - centres) / (1 + 2 * shape[1] / shape[0]), 0)
    return np.broadcast_to(bank.reshape(*shape[:2], *[1] * (len(shape) - 2)), shape)


def _identity(rng, shape):
    weight = np.zeros(shape)
    weight[(slice(None), slice(None), *(length // 2 for length in shape[2:]))] = np.eye(*shape[:2])
    return weight


# Each makes weights with the axes (output, feature, ...).
WEIGHTS = {
    "trained": lambda rng, shape: rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:])),
    "outputs in unlike units": lambda rng, shape: (
        rng.standard_normal(shape) * _along(rng, shape, 0, lambda length: 10 ** rng.uniform(-3, 3, length))
    ),
    "positive": lambda rng, shape: rng.random(shape),
    "pruned": lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < 0.1),
    "integers": lambda rng, shape: rng.integers(1, 100, shape) * rng.choice([-1, 1], shape),
    "filter bank": _filter_bank,
    "identity": _identity,
}


def inputs(rng, shape, axis=1, kind=None):
    return np.asarray(INPUTS[kind or rng.choice(list(INPUTS))](rng, shape, axis), FLOAT32)


def weights(rng, shape, kind=None):
    return np.ascontiguousarray(WEIGHTS[kind or rng.choice(list(WEIGHTS))](rng, shape), FLOAT32)


def in_unlike_units(rng, x, weight, axis=1, decades=3):
    """The same products, but each feature has a unit of its own, which its weights undo."""
    units = 10 ** rng.uniform(-decades, decades, x.shape[axis])
    with np.errstate(over="ignore"):
        x = (x * _along(rng, x.shape, axis, lambda _: units)).astype(FLOAT32)
    return x, (weight / _along(rng, weight.shape, 1, lambda _: units)).astype(FLOAT32)


def assert_as_right_as_float32(found, oracle, *factors, slack=1.0, sizes=None, label=""):
    """Judge each output against its own terms. `oracle` sums products of the factors, in float64.

    A plain float32 sum errs by a few times 2**-24 of the sum of its terms' sizes, and `slack` says how many
    times that `found` may err. Where the terms overflow float32 and only there, the answer is left open.
    The terms' sizes come from `sizes` in place of the factors, if that is given.
    """
    with np.errstate(all="ignore"):
        exact = oracle(*(np.asarray(factor, np.float64) for factor in factors))
        terms = oracle(
            *(np.where(np.isfinite(factor), abs(factor), 0).astype(float) for factor in sizes or factors)
        )
    overflows = terms > 3e38
    found, exact = np.where(overflows, 0, found), np.where(overflows, 0, exact)
    assert_within(found, exact, slack * 1e-6 * terms + 1e-37, label)


def mixed_taps(weight):
    """Winograd's method mixes a filter's taps, so one that is small by chance errs as the others do."""
    typical = abs(weight).mean(tuple(range(2, weight.ndim)), keepdims=True)
    return np.where(weight == 0, 0, np.maximum(abs(weight), typical))


def assert_filters_gradient(found, oracle, x, grad):
    """Winograd's method mixes a filter's taps, so each is judged by the largest terms of any of them.

    The guard lets sums cancel to 1/256, and some dozen roundings of 2**-24 came before that.
    """
    with np.errstate(all="ignore"):
        exact = oracle(x, grad)
        sizes = [np.where(np.isfinite(factor), abs(factor), 0).astype(float) for factor in (x, grad)]
        terms = oracle(*sizes)
    terms = np.broadcast_to(terms.max(tuple(range(2, x.ndim)), keepdims=True), terms.shape)
    fits = terms < 3e38
    assert_within(found[fits], exact[fits], 2e-4 * terms[fits] + 1e-37)


def exact_in_bytes(x):
    """Round each 32 terms of a row to 127ths of their largest, so that bytes hold them exactly."""
    groups = np.pad(x.astype(float), [(0, 0), (0, -x.shape[1] % 32)]).reshape(len(x), -1, 32)
    steps = abs(groups).max(-1, keepdims=True) / 127 + 1e-300
    return (np.rint(groups / steps) * steps).reshape(len(x), -1)[:, : x.shape[1]].astype(FLOAT32)
