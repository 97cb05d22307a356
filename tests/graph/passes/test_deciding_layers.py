"""Under precision "fast", the layers that decide a length or an index keep the default precision."""

import pickle

import numpy as np
import pytest
from arrays import assert_same_bits, normal
from onnx_files import model_of

import fastnorm as fn
from fastnorm.launch.matmul.integer_weights import quantizing_pays

pytestmark = pytest.mark.skipif(
    not quantizing_pays(96, 96, np.dtype("f")), reason='"fast" is the default here'
)
X, FIRST, SECOND = normal((40, 96)), normal((96, 96), seed="first"), normal((96, 96), seed="second")
TABLE = normal((9, 96), seed="table")


def whole(y):
    return np.clip(y, 0, 8).astype(np.int64)


@pytest.mark.parametrize(
    ("ending", "decides"),
    [
        (lambda y: np.asarray(TABLE, like=y)[whole(y)], True),
        (lambda y: np.asarray(TABLE, like=y)[np.clip(y, 0, 8).astype(np.uint8)], True),
        (lambda y: whole(y).sum(), True),
        (lambda y: np.maximum(np.rint(y), 0), True),
        (lambda y: np.arange(50) < np.ceil(y).cumsum(1)[..., None], True),
        (lambda y: y.argmax(1), False),
        (lambda y: np.asarray(FIRST, like=y)[y.argmax(1).astype("f").astype(int)], False),
        (lambda y: (y > 0).sum(), False),
        (lambda y: np.rint(y).clip(0, 255).astype(np.uint8), False),
    ],
)
def test_compiled_functions(ending, decides):
    def function(x):
        y = np.tanh(x @ FIRST)
        return y, ending(y * 9), y @ SECOND

    fast = fn.compile(function, precision="fast")
    assert fast.explain(X).count("int16") == (1 if decides else 2)
    assert np.array_equal(fast(X)[0], fn.compile(function)(X)[0]) == decides


def test_a_convolution_that_decides():
    x, weight = normal((1, 96, 8, 8)), FIRST.reshape(96, 96, 1, 1)
    for ending, decides in ((whole, True), (np.tanh, False)):
        fast = fn.compile(lambda x, ending=ending: ending(fn.conv2d(x, weight)), precision="fast")
        assert ("int16" not in fast.explain(x)) == decides


LENGTH = "a = Abs(v)  c = Ceil(a)  t = ReduceMax<keepdims=0>(c)  n = Cast<to=7>(t)"
RANGE = "r = Range(zero, n, one)  z = Cast<to=1>(r)"
# The layer is in the first stage, and all that follows it in later ones.
CUT = "b = Greater(x, half)  i = NonZero(b)  f = Cast<to=1>(i)  m = ReduceMin(f)  v = Add(y, m)"
LOOP = """v = Loop(one, "", x) <body = g (int64 k, bool go, float[p, q] s) => (bool on, float[p, q] o) {
    on = Identity(go)  u = MatMul(s, first)  o = Concat<axis=0>(u, u) }>"""


@pytest.mark.parametrize(
    ("ending", "decides"),
    [
        (f"v = Identity(y) {LENGTH} {RANGE}", True),
        (f"{CUT} {LENGTH} {RANGE}", True),
        ("c = Clip(y, half, half)  i = Cast<to=7>(c)  z = Gather(second, i)", True),
        ("i = ArgMax<axis=1>(y)  z = Gather(second, i)", False),
        ("v, i = TopK(y, ones)  j = Cast<to=7>(i)  z = Gather(second, j)", False),
        ("b = Greater(y, half)  i = NonZero(b)  z = Gather(second, i)", False),
        ("s = Shape(y)  f = Cast<to=1>(s)  g = Floor(f)  n = Cast<to=7>(g)  z = Expand(half, n)", False),
        ("r = Round(y)  b = Cast<to=2>(r)  z = Cast<to=1>(b)", False),
    ],
)
def test_models(ending, decides):
    source = source_of(f"y = MatMul(x, first)  {ending}  other = MatMul(y, second)")
    fast = pickle.loads(pickle.dumps(fn.onnx.load(source, precision="fast")))
    assert fast.explain({"x": X}).count("int16") == (1 if decides else 2)
    assert np.array_equal(fast(X)[0], fn.onnx.load(source)(X)[0]) == decides


def test_a_loop_between_stages_that_decides():
    source = source_of(f"{LOOP}  y = Identity(v)  {LENGTH} {RANGE}  other = Identity(x)")
    assert_same_bits(fn.onnx.load(source, precision="fast")(X)[0], fn.onnx.load(source)(X)[0])


def source_of(body):
    numbers = {"zero": np.int64(0), "one": np.int64(1), "ones": np.int64([1]), "half": np.float32(0.5)}
    signature = "(float[rows, 96] x) => (float y, float z, float other)"
    return model_of(signature, body, first=FIRST, second=SECOND, **numbers).SerializeToString()
