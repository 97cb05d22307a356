"""Every operator and dtype on XLA, against the uncompiled answers, with hostile values.

XLA takes long to start on a module, so each test lowers many calls into one.
"""

import os
import re

import jax
import jax.extend
import ml_dtypes
import numpy as np
import oracles
import pytest
import scipy.special
from arrays import DTYPES, FLOAT32, FLOAT64, compute_type, each_dtype
from expressions import EXPRESSIONS, expression

import fastnorm as fn
from fastnorm import nn

SEED, ROUNDS = (int(os.environ.get(f"FASTNORM_TEST_{name}", 1)) for name in ("SEED", "ROUNDS"))
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
EVERY_DTYPE = [np.dtype(bool), *INTEGERS, *DTYPES]
every_dtype = pytest.mark.parametrize("dtype", EVERY_DTYPE, ids=str)

UNARY = """positive negative absolute sign floor ceil rint square reciprocal sqrt exp expm1 log log1p sin cos
tanh isnan isfinite invert logical_not"""
COMPARISONS = "equal not_equal less less_equal greater greater_equal"
BINARY = f"""add subtract multiply divide floor_divide remainder fmod power maximum minimum bitwise_and
bitwise_or bitwise_xor logical_and logical_or logical_xor {COMPARISONS}"""
SIGNED_ZEROS = "negative absolute floor ceil rint floor_divide remainder fmod"


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


@pytest.fixture(params=range(SEED, SEED + ROUNDS))
def rng(request):
    return np.random.default_rng(request.param)


def on_xla(function, *arrays):
    text = fn.compile(function).stablehlo(*arrays)
    with jax.enable_x64():
        backend = jax.extend.backend.get_backend("cpu")
        options = jax.extend.backend.get_compile_options(1, 1)
        options.executable_build_options.debug_options.xla_backend_optimization_level = 0
        executable = backend.compile_and_load(text, backend.devices()[:1], options)
        return list(map(np.asarray, executable.execute(list(map(jax.device_put, arrays)))))


def difference(found, expected, places, floor):
    """How a result is wrong, if it is. Floats get some units in the last place of `floor` + |expected|."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"{found.dtype}{found.shape} is not {expected.dtype}{expected.shape}"
    right = found == expected
    if expected.dtype in DTYPES:
        info, a, b = ml_dtypes.finfo(expected.dtype), found.astype(float), expected.astype(float)
        units = places if info.bits > 16 else max(1, places / 8)
        # XLA takes subnormal numbers as zero.
        bound = units * float(info.eps) * (floor + abs(b)) + float(info.tiny)
        right |= (np.isnan(a) & np.isnan(b)) | (np.isfinite(b) & (abs(a - b) <= bound))
    if not right.all():
        at = tuple(np.argwhere(~right)[0].tolist())
        return f"{(~right).sum()} of {right.size} wrong; at {at}, {found[at]} is not {expected[at]}"
    return None


def check(calls, places=8, floor=0):
    """`calls` has a function and its arrays for each name. Those that NumPy has no loop for are left out."""
    expected = {}
    for name, (function, *arrays) in calls.items():
        try:
            expected[name] = np.asarray(function(*arrays))
        except TypeError as error:
            if not re.search("not supported|did not contain a loop", str(error)):
                raise
    distinct = {id(array): array for name in expected for array in calls[name][1:]}

    def together(*traced):
        by_id = dict(zip(distinct, traced))
        return [calls[name][0](*(by_id[id(array)] for array in calls[name][1:])) for name in expected]

    found = on_xla(together, *distinct.values())
    problems = [
        f"{name}: {problem}"
        for name, result in zip(expected, found, strict=True)
        if (problem := difference(result, expected[name], places, floor))
    ]
    assert expected and not problems, "\n".join(problems)


def hostile(dtype, rng):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        chosen = [
            number
            for number in (0, 1, 2, 3, 7, 64, 65, -1, -2, -7, low, low + 1, high - 1, high)
            if number >= low
        ]
        return np.concatenate([np.array(chosen, dtype), rng.integers(low, high, 4, dtype)])
    info = ml_dtypes.finfo(dtype)
    sizes = [0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 100, float(info.tiny) ** 0.5, float(info.max), np.inf]
    return np.array([*sizes, *np.negative(sizes), np.nan, *rng.normal(0, 5, 4)]).astype(dtype)


def pairs(a, b):
    return np.repeat(a, len(b)), np.tile(b, len(a))


def sign_of_zeros(x):
    return np.where(x == 0, 1 / x, 0)


def modest(dtype, rng, shape):
    values = rng.normal(0, 2, shape)
    return values > 0 if dtype.kind == "b" else (abs(values) if dtype.kind == "u" else values).astype(dtype)


@every_dtype
def test_ufuncs(dtype, rng):
    x = hostile(dtype, rng)
    a, b = pairs(x, x)
    calls = {name: (getattr(np, name), x) for name in UNARY.split()}
    calls |= {name: (getattr(np, name), a, b) for name in BINARY.split()}
    calls |= {name: (getattr(scipy.special, name), x) for name in ("erf", "expit")}
    calls["where"] = np.where, a, b, a[::-1].copy()
    calls["clip"] = lambda *arrays: np.clip(*arrays).astype(dtype), a[::-1].copy(), a, b
    if dtype in DTYPES:
        for name in SIGNED_ZEROS.split():
            function, *arrays = calls[name]
            calls[f"zeros of {name}"] = lambda *arrays, f=function: sign_of_zeros(f(*arrays)), *arrays
    else:
        # NumPy refuses negative exponents, and its integer 1 / 0 depends on the processor.
        calls["power"], calls["reciprocal"] = (np.power, a[b >= 0], b[b >= 0]), (np.reciprocal, x[x != 0])
    for number in (0, 2, 3, 1.5, -1.0):
        calls |= {
            f"{name} {number}": (lambda x, name=name, number=number: getattr(np, name)(x, number), x)
            for name in ("power", "floor_divide", "remainder", "less")
        }
    check(calls)


@every_dtype
def test_casts_and_mixed_dtypes(dtype, rng):
    x, calls = hostile(dtype, rng), {}
    for target_type in EVERY_DTYPE:
        source = x
        if dtype in DTYPES and target_type.kind in "iu":
            # A float beyond the integer's range has no defined value.
            source = x[
                (x.astype(float) > np.iinfo(target_type).min - 1)
                & (x.astype(float) < np.iinfo(target_type).max)
            ]
        calls[f"as {target_type}"] = lambda x, to=target_type: x.astype(to), source
        a, b = pairs(x, hostile(target_type, rng))
        names = (
            COMPARISONS.split()
            if {dtype.kind, target_type.kind} == {"i", "u"} and target_type.itemsize == 8
            else ["less"]
        )
        calls |= {f"{name} {target_type}": (getattr(np, name), a, b) for name in [*names, "add"]}
    if dtype.kind in "iu":
        calls["beyond the range"] = lambda x: (x < -1) | (x >= 2**63), x
    check(calls)


@every_dtype
@pytest.mark.filterwarnings("ignore:Mean of empty", "ignore:Degrees of freedom")
def test_reductions_and_products(dtype, rng):
    x = hostile(dtype, rng)
    extreme, plain, empty = np.stack(pairs(x, x), 1), modest(dtype, rng, (2, 3, 4)), np.zeros((3, 0), dtype)
    calls = {}
    for name in "sum prod max min any all argmax argmin".split():
        calls[name] = lambda x, name=name: getattr(x, name)(1), extreme
    for name in "sum prod mean var std any all".split():
        calls[f"plain {name}"] = lambda x, name=name: getattr(x, name)((0, 2)), plain
        calls[f"empty {name}"] = lambda x, name=name: getattr(x, name)(1), empty
    calls["ddof beyond the count"] = lambda x: x.var(1, ddof=4), plain
    calls["0-d"] = lambda x: x.sum() + x.max(), np.asarray(x[1])
    factors = plain if dtype in DTYPES else rng.choice(x, plain.shape)
    calls["matmul"] = lambda a: a @ a.mT, factors
    calls["vectors"] = lambda a: a[0, 0] @ a[1, 1], factors
    calls["matrix and batch"] = lambda a: a[0] @ a.mT, factors
    calls["empty matmul"] = lambda a: a @ a.T, empty
    calls["hostile matmul"] = lambda a: a[:, :1, None] @ a[:, 1:, None], extreme
    check(calls, 32, 1)


def _assigned(x):
    x = x.copy()
    x[1, ::2], x[[0, 0], [1, 3]] = x[0, :2], 1
    return x


@every_dtype
def test_moving_values(dtype, rng):
    values = hostile(dtype, rng)
    x, empty = rng.choice(values, (3, 4)), np.zeros((0, 3), dtype)
    calls = {
        "constant": (lambda x: np.concatenate([x.ravel(), values]), x),
        "constant result": (lambda x: np.broadcast_to(values[:, None], (len(values), 2)), x),
        "views": (lambda x: x.T[::-2, None, 1:].reshape(-1), x),
        "empty slice": (lambda x: x[2:1], x),
        "pad": (lambda x: np.pad(np.pad(x, 1), 2, "reflect"), x),
        "tile": (lambda x: np.tile(x, (2, 2)), x),
        "assign": (_assigned, x),
        "no indices": (lambda x, index: x[index], x, np.zeros(0, int)),
        "gather of nothing": (lambda x, index: x.T[index], empty, np.array([2, -1])),
        "nothing from nothing": (lambda x, index: x[index], empty, np.zeros(0, int)),
        "empty parts": (lambda x, empty: np.concatenate([empty, x.T, np.zeros((0, 3), dtype)]), x, empty),
    }
    for kind in INTEGERS:
        index = np.array([2, 0, -3 if kind.kind == "i" else 1], kind)
        calls[f"{kind} index"] = lambda x, index: x[index, index[:, None]], x, index
    check(calls, 0)


IMAGE_CALLS = {
    "max_pool2d": lambda x: fn.max_pool2d(x, 3, stride=2, padding=1, ceil_mode=True),
    "avg_pool2d": lambda x: fn.avg_pool2d(x, 2, padding=1, count_include_pad=False),
    "nearest": lambda x: fn.resize(x, scale=1.5, mode="nearest"),
    "bilinear": lambda x: fn.resize(x, (7, 9), align_corners=True),
    "same size": lambda x: fn.resize(x, x.shape[2:]),
    "same height": lambda x: fn.resize(x, (x.shape[2], 3)),
    "conv2d": lambda x: fn.conv2d(x, np.ones((3, 2, 2, 3)), padding=1, algorithm="direct"),
    "layer_norm": fn.layer_norm,
    "rms_norm": fn.rms_norm,
    "add_layer_norm": lambda x: fn.add_layer_norm(x, x)[0],
    "group_norm": lambda x: fn.group_norm(x, 2),
    "instance_norm": fn.instance_norm,
    "batch_norm": lambda x: fn.batch_norm(x, [1, 2], [0, 3]),
    "channel_norm": lambda x: fn.channel_norm(x, [1, 2], [0, 3], [1, 2], [3, 4]),
}
ACTIVATIONS = [nn.ReLU(), nn.LeakyReLU(), nn.SiLU(), nn.GELU(), nn.GELU("tanh"), nn.Sigmoid()]


@pytest.mark.parametrize("dtype", [*DTYPES, *map(np.dtype, ("bool", "uint8", "int64"))], ids=str)
def test_kernels(dtype, rng):
    x, values = modest(dtype, rng, (3, 2, 4, 5)), hostile(dtype, rng)
    if dtype in DTYPES:
        x[0, 0, 1, 1], x[1, 0, 0, 0], x[1, 1, 3, 2] = np.nan, np.inf, -np.inf
    calls = {name: (function, x) for name, function in IMAGE_CALLS.items()}
    calls |= {f"empty {name}": (function, x[:0]) for name, function in IMAGE_CALLS.items()}
    calls |= {repr(layer): (layer, values) for layer in ACTIVATIONS}
    calls["softmax"] = (
        lambda x: (x if hasattr(x, "softmax") else fn.Tensor(x)).softmax(),
        np.stack(pairs(values, values), 1),
    )
    check(calls, 32, 1)


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype != FLOAT32], ids=str)
def test_the_shared_expressions(dtype):
    calls = {
        name: (function, *arrays) for name in EXPRESSIONS for function, arrays in [expression(name, dtype)]
    }
    check(calls, 256, 1)


@each_dtype
@pytest.mark.parametrize("eps", [1e-5, 1e-40])
def test_norms_of_any_finite_values(dtype, eps, rng):
    info, z = ml_dtypes.finfo(dtype), rng.uniform(-1, 1, 300)
    big, step, first = float(info.max), float(info.eps), np.arange(300) == 0
    rows = [
        z,
        z * 1e-3,
        z * big**0.6,
        z * big,
        z * 4 + 1 / step,
        big / 2 * (1 + 8 * step * z),
        z * 0 + big / 3,
    ]
    rows += [z * 0 + 1000.1, np.where(first, big, -big), np.where(first, 1e4, z), z * float(info.tiny) ** 0.6]
    x = np.array(rows).astype(dtype)

    def norms(x, package=fn):
        return [
            package.layer_norm(x, eps=eps),
            package.rms_norm(x, eps=eps),
            package.instance_norm(x[None], eps=eps)[0],
            package.group_norm(x[None], len(x), eps=eps)[0],
            *package.batch_norm_train(x, eps=eps, channel_axis=0),
        ]

    floors = [1, 1, 1, 1, 1, abs(x.astype(float)).max(1), 0]
    for place, (found, exact) in enumerate(zip(on_xla(norms, x), norms(x, oracles), strict=True)):
        expected = exact.astype(dtype if place < 5 else compute_type(dtype))
        assert not difference(found, expected, 64 if found.itemsize > 2 else 8, floors[place]), place


def test_a_written_out_batch_norm_far_from_zero():
    def function(x):
        return (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)

    x = np.float32([[1000], [1000.1], [1000.2]])
    assert "stablehlo.batch_norm_training" in fn.compile(function).stablehlo(x)
    np.testing.assert_allclose(on_xla(function, x)[0], function(x.astype(FLOAT64)), atol=1e-5)


def test_a_constant_group_without_eps_gives_the_bias():
    check({"layer_norm": (lambda x: fn.layer_norm(x, bias=[1, 2, 3], eps=0), np.full((2, 3), 0.1))}, 0)


@each_dtype
def test_products_ask_for_full_precision(dtype):
    model = nn.Sequential(nn.Conv2d(2, 2, 3), nn.Linear(2, 2))
    text = fn.compile(lambda x: model(x) @ x[..., :2, :]).stablehlo(np.ones((1, 2, 4, 4), dtype))
    products = [
        line for line in text.splitlines() if re.search(r"stablehlo\.(convolution|dot_general)", line)
    ]
    assert [line.count("precision HIGHEST") for line in products] == [2, 2, 2]


@pytest.mark.parametrize("function", [np.max, np.min, np.argmax, np.argmin, lambda x: x**-1])
def test_what_numpy_refuses_is_refused(function):
    x = np.zeros(1 if function.__name__ == "<lambda>" else 0, int)
    for call in (function, fn.compile(function).stablehlo):
        with pytest.raises(ValueError, match=r"empty|zero-size|negative integer powers"):
            call(x)


def test_an_integers_reciprocal_is_numpys_also_of_zero():
    arrays = [np.array([0, 1, -1, 2, -2, np.iinfo(dtype).min]).astype(dtype) for dtype in INTEGERS]
    found = on_xla(lambda *given: list(map(np.reciprocal, given)), *arrays)
    for result, x in zip(found, arrays, strict=True):
        np.testing.assert_array_equal(result, np.reciprocal(x), strict=True)
