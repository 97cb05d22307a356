"""The elementwise machine gives NumPy's answers."""

import ctypes
import itertools

import numpy as np
import pytest
from arrays import DTYPES, FLOAT32, FLOAT64, assert_within, last_place
from machines import (
    ELEMENT_TYPES,
    ROUNDS,
    SEED,
    SPECIAL,
    assert_same_values,
    broadcasting_to,
    each_isa,  # noqa: F401
    scattered,
    some_shape,
    values,
)
from scipy import special

import fastnorm as fn
from fastnorm._native.runtime._launch import MOST_AXES, element_type
from fastnorm.executor.queue import NOW
from fastnorm.launch.elementwise.machine import (
    MOST_OPERANDS,
    MOST_TERMS,
    Term,
    assemble,
    compute_type,
    run_program,
)

pytestmark = [pytest.mark.usefixtures("each_isa"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

UNARY = "negative positive absolute square reciprocal sqrt sign floor ceil trunc rint isnan isinf isfinite"
UNARY += " logical_not invert"
BINARY = "add subtract multiply divide maximum minimum equal not_equal less less_equal greater greater_equal"
BINARY += " logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor floor_divide remainder fmod"
BINARY += " left_shift right_shift"
EXACT = {**dict.fromkeys(UNARY.split(), 1), **dict.fromkeys(BINARY.split(), 2), "where": 3}


def run(terms, operands, compute, out=None):
    if out is None:
        out = NOW.empty(np.broadcast_shapes(*(x.shape for x in operands)), terms[-1].dtype)
    run_program(NOW, assemble(terms, [x.dtype for x in operands], compute), [out, *operands])
    return out


def by_numpy(name, *arguments):
    try:
        return np.asarray(getattr(np, name)(*arguments))
    except TypeError:
        return None


def unsigned_zeros(name, x):
    """Which of two zeros is the larger depends on NumPy's loop."""
    return x + x.dtype.type(0) if name in ("maximum", "minimum", "sign") and x.dtype in DTYPES else x


@pytest.mark.parametrize("name", EXACT)
def test_every_promised_term_has_numpys_bits(name):
    rng, promised = np.random.default_rng(SEED), 0
    arrays = [[values(rng, 150, dtype, True) for dtype in ELEMENT_TYPES] for _ in range(EXACT[name])]
    for operands in itertools.product(*arrays):
        expected, dtypes = by_numpy(name, *operands), [x.dtype for x in operands]
        if expected is None or (compute := compute_type(name, dtypes, expected.dtype)) is None:
            continue
        for lanes in (FLOAT32, FLOAT64, np.dtype(np.int64)) if compute.kind == "b" else [compute]:
            actual = run([Term(name, tuple(range(len(dtypes))), expected.dtype)], operands, lanes)
            assert_same_values(unsigned_zeros(name, actual), unsigned_zeros(name, expected), f"{dtypes}")
            promised += 1
    assert promised >= 4


def test_casts_round_and_wrap_inside_a_program():
    rng = np.random.default_rng(SEED)
    for source, to in itertools.product(ELEMENT_TYPES, repeat=2):
        x = values(rng, 300, source, to.kind not in "iu" or source not in DTYPES)
        x = abs(x) if to.kind == "u" and source in DTYPES else x
        compute = compute_type("astype", [source], to)
        terms = [Term("astype", (0,), to)]
        for lanes in (FLOAT32, FLOAT64, np.dtype(np.int64)) if compute.kind == "b" else [compute]:
            assert_same_values(run(terms, [x], lanes), x.astype(to), f"{source} to {to}")
        wide = np.dtype(np.int64) if compute.kind == "b" else compute
        if compute_type("astype", [to], wide) == wide:
            actual = run([*terms, Term("astype", (1,), wide)], [x], wide)
            assert_same_values(actual, x.astype(to).astype(wide), f"{source} to {to} and on")


def gelu_tanh(x):
    return x * special.expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))


FUNCTIONS = {name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")}
FUNCTIONS |= {"erf": special.erf, "expit": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))}
ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x: np.where(x < 0, x * 0.25, x),
    "sigmoid": special.expit,
    "silu": lambda x: x * special.expit(x),
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": gelu_tanh,
}


def whole_range(rng, dtype):
    bits = rng.integers(256, size=60_000 * dtype.itemsize, dtype=np.uint8).view(dtype)
    near = [rng.uniform(-reach, reach, 20_000) for reach in (1, 4, 110, 2e5)]
    return np.concatenate([bits, np.concatenate([*near, np.arange(5000) * np.pi / 2, SPECIAL]).astype(dtype)])


def assert_ulps(actual, exact, ulps):
    rounded = exact.astype(actual.dtype)
    exact = np.where(np.isinf(rounded), rounded.astype(float), exact)
    assert_within(
        actual,
        exact,
        ulps
        * np.spacing(np.minimum(abs(rounded), np.finfo(actual.dtype).max / 2))
        * (1 + (abs(exact) > 1e38)),
    )
    zero = (exact == 0) & (actual == 0)
    assert (np.signbit(actual[zero]) == np.signbit(exact[zero])).all()


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_within_a_few_ulps_everywhere(name, dtype):
    x = whole_range(np.random.default_rng(SEED), dtype)
    assert compute_type(name, [dtype], dtype) == dtype
    assert_ulps(run([Term(name, (0,), dtype)], [x], dtype), FUNCTIONS[name](x.astype(float)), 4)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_power(dtype):
    rng = np.random.default_rng(SEED)
    x = whole_range(rng, dtype) * 1  # libraries differ on a signalling NaN to the power 0
    corners = np.array(SPECIAL, dtype)
    cases = [
        (x, rng.permutation(x)),
        (abs(x), (rng.uniform(-100, 88, x.size) / np.log(abs(x))).astype(dtype)),
    ]
    for base, exponent in [*cases, (x, np.rint(x[::-1] % 9 - 4)), np.meshgrid(corners, corners)]:
        actual = run([Term("power", (0, 1), dtype)], [base, exponent], dtype)
        assert_ulps(actual, base.astype(float) ** exponent.astype(float), 3)
    for number in (-3, -2, -1, 0, 0.5, 1, 2, 3, 4, 7, 8, 2.5):
        actual = run([Term("constant", (), dtype, number), Term("power", (0, 1), dtype)], [x], dtype)
        assert_ulps(actual, x.astype(float) ** number, 7)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name, dtype):
    x = values(np.random.default_rng(SEED), 999, dtype)
    exact = ACTIVATIONS[name](x.astype(float))
    actual = run([Term(name, (0,), dtype, 0.25)], [x], compute_type(name, [dtype], dtype))
    assert_within(
        actual, exact, (1e-14 if dtype == FLOAT64 else 1e-6) * (1 + abs(exact)) + last_place(exact, dtype)
    )


def some_program(rng, operands, compute, length):
    """Terms of one compute type, and NumPy's result."""
    known, terms = list(operands), []
    names = [name for name in EXACT if name not in ("maximum", "minimum")] + ["constant"] * 3 + ["where"] * 3
    while len(terms) < length:
        name, number = rng.choice(names).item(), rng.integers(3).item()
        places = [len(known) - 1, *rng.integers(len(known), size=2).tolist()][: EXACT.get(name, 0)]
        places = tuple(rng.permutation(places).tolist())
        arguments = [known[place] for place in places]
        value = by_numpy(name, *arguments) if places else np.array(number, compute)
        lanes = None if value is None else compute_type(name, [x.dtype for x in arguments], value.dtype)
        if (
            lanes is not None
            and lanes in (compute, np.dtype(bool))
            and (value.dtype.kind != "b" or number == 0)
        ):
            known.append(value + value.dtype.type(0) if name == "sign" else value)
            terms.append(Term(name, places, value.dtype, number))
    return terms, known[-1]


def test_random_programs_in_random_layouts():
    rng = np.random.default_rng(SEED)
    for turn in range(400 * ROUNDS):
        fn.set_num_threads(rng.choice([1, 1, 1, 7]).item())
        shape, compute = (
            some_shape(rng, 300_000 if turn % 20 == 0 else 20_000),
            np.dtype(rng.choice(list("fdq"))),
        )
        count, length = (MOST_OPERANDS, MOST_TERMS) if turn % 10 == 0 else rng.integers(1, 5, 2)
        dtypes = [
            compute,
            *(ELEMENT_TYPES[rng.integers(13)] if rng.random() < 0.4 else compute for _ in range(count - 1)),
        ]
        operands = [scattered(rng, values(rng, broadcasting_to(rng, shape), dtype)) for dtype in dtypes]
        terms, expected = some_program(rng, operands, compute, length)
        expected = np.broadcast_to(expected, shape).copy()
        out = scattered(rng, np.ones(shape, expected.dtype))
        if (operands[0].shape, operands[0].dtype) == (shape, out.dtype) and turn % 2:
            out = operands[0]
        assert_same_values(run(terms, operands, compute, out), expected, f"turn {turn}: {terms}")


@pytest.mark.parametrize("name", ["maximum", "minimum"])
@pytest.mark.parametrize("number", [0.0, 6, np.nan])
def test_constant_bounds_keep_nan(name, number):
    x = np.float32(SPECIAL)
    for places in ((0, 1), (1, 0)):
        actual = run([Term("constant", (), FLOAT32, number), Term(name, places, FLOAT32)], [x], FLOAT32)
        np.testing.assert_array_equal(actual, getattr(np, name)(x, np.float32(number)))


def test_the_most_values_can_be_alive_at_once():
    operands = [np.arange(200, dtype=np.float32) + number for number in range(MOST_OPERANDS)]
    terms = [Term("square", (number,), FLOAT32) for number in range(MOST_OPERANDS)]
    for number in range(MOST_OPERANDS - 1):
        terms.append(Term("subtract", (MOST_OPERANDS + len(terms) - 1, MOST_OPERANDS + number), FLOAT32))
    assert_same_values(run(terms, operands, FLOAT32), operands[-1] ** 2 - sum(x**2 for x in operands[:-1]))


Lengths = ctypes.c_ssize_t * MOST_AXES


class View(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("itemsize", ctypes.c_ssize_t),
        ("shape", Lengths),
        ("steps", Lengths),
    )


def view_of(x):
    steps = Lengths(*(stride // x.itemsize for stride in x.strides))
    return View(x.ctypes.data, element_type(x.dtype), x.ndim, x.itemsize, Lengths(*x.shape), steps)


def test_an_epilogue_changes_its_piece_and_no_more():
    rng = np.random.default_rng(SEED)
    terms = [Term("multiply", (0, 1), FLOAT32), Term("subtract", (3, 2), FLOAT32)]
    program = assemble(terms, [FLOAT32] * 3, FLOAT32, epilogue=True)
    addresses = program[:16].view(np.uintp).tolist()
    over_box, over_range = map(ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4), addresses)
    for turn in range(300 * ROUNDS):
        shape = some_shape(rng)
        order = rng.permutation(len(shape))
        memory = values(rng, [shape[axis] for axis in order], FLOAT32)
        x, inside = memory.transpose(np.argsort(order)), np.zeros(memory.shape, bool)
        a, b = (
            np.broadcast_to(scattered(rng, values(rng, broadcasting_to(rng, shape), FLOAT32)), shape)
            for _ in "ab"
        )
        before, views = x.copy(), (View * 3)(*map(view_of, (x, a, b)))
        if turn % 2:
            first, last = sorted(rng.integers(x.size, size=2).tolist())
            over_range(program.ctypes.data, views, first, last + 1 - first)
            inside.reshape(-1)[first : last + 1] = True
        else:
            first, last = (
                np.sort(rng.integers(shape, size=(2, len(shape))), axis=0) if shape else np.zeros((2, 0), int)
            )
            over_box(program.ctypes.data, views, Lengths(*first), Lengths(*(last + 1 - first)))
            inside.transpose(np.argsort(order))[tuple(map(slice, first, last + 1))] = True
        assert_same_values(x, np.where(inside.transpose(np.argsort(order)), before * a - b, before), turn)


def test_a_result_larger_than_the_cache():
    x = np.arange(9_000_001, dtype=np.float32)
    for out in (NOW.empty(x.shape, FLOAT32), NOW.empty((x.size + 1,), FLOAT32)[1:]):
        assert np.array_equal(run([Term("negative", (0,), FLOAT32)], [x], FLOAT32, out), -x)
