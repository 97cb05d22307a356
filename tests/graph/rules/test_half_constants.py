"""A constant that a model keeps in a half type stands for the number that it was rounded from."""

import numpy as np
import pytest
from arrays import normal
from onnx_files import load
from plans import assert_close, steps
from scipy.special import erf

GELU = "a = Div(x, root) b = Erf(a) c = Add(b, unit) d = Mul(x, c) y = Mul(d, half)"


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("float", np.float32)])
def test_a_rounded_root_of_two_makes_gelu_only_in_a_half_type(name, dtype):
    constants = {"root": dtype(np.float16(2**0.5)), "unit": dtype(1), "half": dtype(0.5)}
    model, x = load(f"({name}[50] x) => (y)", GELU, **constants), normal((50,)).astype(dtype)
    exact = x.astype(float) * (1 + erf(x.astype(float) / 2**0.5)) / 2
    assert_close(model.run(None, {"x": x})[0], exact.astype(dtype), 1e-3)
    assert ("gelu" in "+".join(steps(model.explain({"x": x})))) == (dtype is np.float16)
