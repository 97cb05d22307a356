"""Seeded random shapes, strides and arguments give the oracle's answer or a clear error."""

import numpy as np
import pytest
from arrays import DTYPES, normal
from cases import EVERYTHING, Case

import fastnorm as fn

NONSENSE = [
    None,
    -1,
    0,
    2**63,
    -(2**63),
    0.5,
    float("nan"),
    float("inf"),
    "text",
    (),
    (1, 2, 3),
    [[1]],
    {},
    True,
    1j,
    np.zeros((2, 0)),
    np.ones(3),
]


def strided(rng, shape, dtype):
    """Any order of axes, with gaps, reversals and broadcasting."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 1, 2, -1, -2], len(shape))
    whole = normal(tuple(int(shape[axis] * abs(steps[axis])) for axis in order), dtype).transpose(
        np.argsort(order)
    )
    view = whole[tuple(slice(None, None, step) for step in steps)]
    return np.broadcast_to(view[:1], shape) if rng.random() < 0.1 else view


def random_case(rng):
    def pair(low, high):
        return tuple(rng.integers(low, high, 2).tolist())

    shape = (int(rng.integers(1, 4)), 2 * int(rng.integers(1, 20)), *pair(5, 40))
    case = EVERYTHING[rng.integers(len(EVERYTHING))]
    if case.function == "conv2d" and rng.random() < 0.7:
        groups = int(rng.choice([1, 2, shape[1]]))
        outputs = groups * int(rng.integers(1, 80 // groups + 1) if rng.random() < 0.5 else 1)
        case = Case(
            "conv2d",
            kernel=pair(1, 4),
            outputs=outputs,
            groups=groups,
            stride=pair(1, 4),
            padding=pair(0, 5),
            dilation=pair(1, 3),
        )
    elif case.function == "resize":
        case = Case(
            "resize", size=pair(1, 70), **[{}, {"align_corners": True}, {"mode": "nearest"}][rng.integers(3)]
        )
    elif case.function.endswith("pool2d"):
        size = pair(1, 6)
        case = case.but(
            kernel_size=size,
            stride=pair(1, 5),
            padding=int(rng.integers(min(size) // 2 + 1)),
            ceil_mode=bool(rng.integers(2)),
        )
    elif case.is_over_axes:
        case = case.but(axis=tuple({int(rng.integers(2, 4)), *rng.choice(4, rng.integers(3)).tolist()}))
    if case.takes_activation:
        case = case.but(activation=[None, "relu", "leaky_relu", "silu", "gelu", "sigmoid"][rng.integers(6)])
    return case, strided(rng, shape, DTYPES[rng.integers(len(DTYPES))])


@pytest.mark.parametrize("seed", range(10))
def test_a_random_call_gives_the_oracles_answer(seed):
    rng = np.random.default_rng(seed)
    for _ in range(50):
        fn.set_num_threads(int(rng.integers(1, 4)))
        case, x = random_case(rng)
        case.check(x, plain=rng.random() < 0.2 and case.function != "conv2d")


@pytest.mark.parametrize(
    "wrap", [np.asarray, lambda x: fn.Tensor(x, requires_grad=True)], ids=["array", "Tensor"]
)
def test_a_nonsensical_argument_is_named_or_understood(wrap):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(1500):
        case, x = random_case(rng)
        arguments = case.arguments(x[:, :, :6, :6]) | (
            {} if case.function in ("conv2d", "resize") or "pool" in case.function else {"eps": 1e-5}
        )
        arguments["x"] = wrap(arguments["x"])
        arguments[str(rng.choice(list(arguments)))] = NONSENSE[rng.integers(len(NONSENSE))]
        try:
            case.run(arguments)
        except (ValueError, TypeError) as error:
            refused += 1
            assert case.function in str(error), (case, error)
    assert refused > 1000
