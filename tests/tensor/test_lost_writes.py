"""A write that was meant for a Tensor is made, or refused."""

import math
import operator

import numpy as np
import pytest

import fastnorm as fn
from fastnorm import nn

VALUES = [[-1.0, 2.0], [-3.0, 4.0]]


def first_row(t):
    return t[0]


def run(statement, t):
    """As the body of a function, where variables are of another kind than at the top level."""
    exec(f"def function(t):\n    {statement}\n    return t", variables := dict(globals(), operator=operator))
    return variables["function"](t)


@pytest.mark.parametrize(
    "statement",
    [
        "t[0][1] = 5",
        "t[0][:1] = 5",
        "t.T[0] = 1",
        "t.T[0][1] = 1",
        "t[0][1] += 1",
        "t[0][len(t[1]) - 1] = t[1].sum()",
        "t[0].relu_()",
        "t[:1].layer_norm_()",
        "t.reshape(-1)[3] = 0",
        "np.flip(t)[0] = 0",
        "np.add(t[1], 1, out=t[0])",
        "fn.layer_norm(t[1:], out=t[:1])",
        "first_row(t)[1] = 5",
        "operator.setitem(t[0], 1, 5)",
        "(lambda: t[0].relu_())()",
    ],
)
def test_a_write_to_a_nameless_view_is_refused(statement):
    t = fn.Tensor(VALUES) * 1
    for function in (lambda x: run(statement, x), fn.compile(lambda x: run(statement, x * 1))):
        with pytest.raises(TypeError, match="this write would be lost"):
            function(t)
    with pytest.raises(TypeError, match="this write would be lost"):
        exec(statement, globals() | {"t": t})
    assert t.tolist() == VALUES


def test_so_is_one_to_a_weight_however_often_the_line_runs():
    layer = nn.Linear(2, 2)
    for _ in range(100):
        with fn.no_grad(), pytest.raises(TypeError, match="would be lost"):
            layer.weight[0][1] = 5
        with pytest.raises(TypeError, match="would be lost"):
            layer.weight.detach().relu_()


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("t[0] += 1", [[0, 3], [-3, 4]]),
        ("t[0] = t[0].relu_()", [[0, 2], [-3, 4]]),
        ("skip = t[1:]; skip[0] = 5", VALUES),
        ("skip = t[1:]; t.relu_(); t = skip", [[-3, 4]]),
        ("rows = list(t); rows[0][1] = 5; t = rows[0]", [-1, 5]),
        ("rows = [t[0]]; rows[0].relu_(); t = rows[0]", [0, 2]),
        ("t = t.reshape(-1).relu_()", [0, 2, 0, 4]),
        ("(t + 1)[0].relu_(); t.clone().relu_()", VALUES),
        ("t = (lambda: nn.ReLU(inplace=True)(t[0]))()", [0, 2]),
    ],
)
def test_writes_that_are_not_lost_are_made(statement, expected):
    assert run(statement, fn.Tensor(VALUES) * 1).tolist() == expected


def test_dlpack_gives_memory_of_its_own():
    t = fn.Tensor(VALUES) * 1
    assert not np.shares_memory(np.from_dlpack(t), t.numpy())
    with pytest.raises(BufferError, match="exports a copy"):
        t.__dlpack__(max_version=(1, 0), copy=False)


def test_a_loss_can_be_tested_and_formatted_before_its_backward_pass():
    loss = fn.Tensor(VALUES, requires_grad=True).sum()
    finite, text = math.isfinite(loss), "%.1f" % loss  # noqa: UP031
    assert finite and text == "2.0"
    with pytest.raises(TypeError, match="gradient"):
        math.isfinite(math.exp(loss))
