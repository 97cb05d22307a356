"""Reading plans, and comparing compiled functions with the functions themselves."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from arrays import assert_same_bits, assert_within

import fastnorm as fn

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def steps(text):
    """The operators of an explanation."""
    return [line.split()[0] for line in text.splitlines() if not line.startswith("#")]


def refusals(text):
    return "\n".join(line for line in text.splitlines() if line.startswith("#"))


def as_tuple(result):
    with fn.no_grad():
        return tuple(map(np.asarray, result if isinstance(result, tuple | list) else [result]))


def assert_close(found, expected, tolerance=2e-5, label=""):
    for result, reference in zip(as_tuple(found), as_tuple(expected), strict=True):
        assert result.dtype == reference.dtype, label
        exact = reference.astype(float)
        assert_within(result, exact, tolerance * (1 + np.abs(exact)), label)


def checked_plan(function, *arrays, tolerance=2e-5):
    """The explanation of a function that agrees compiled and not, and that exact=True leaves as it is."""
    copies, expected = [array.copy() for array in arrays], function(*arrays)
    compiled = fn.compile(function)
    text = compiled.explain(*arrays)
    assert_close(compiled(*arrays), expected, tolerance, text)
    for result, reference in zip(
        as_tuple(fn.compile(function, exact=True)(*arrays)), as_tuple(expected), strict=True
    ):
        assert_same_bits(result, reference, "exact")
    for array, copy in zip(arrays, copies):
        assert_same_bits(array, copy, "an argument")
    return text
