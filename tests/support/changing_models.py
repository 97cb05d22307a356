"""Models that take a new shape in each of the ways that there are, and inputs of differing shapes."""

import itertools
from functools import partial

import numpy as np
from arrays import normal
from onnx_files import load

import fastnorm as fn

_WEIGHTS = {
    "filters": normal((2, 2, 3, 3)),
    "gains": normal((2,)),
    "two": 2,
    "ones": np.float32([1, 1]),
    "step": np.float32(1e-3),
    "twice": [2],
}
_BODIES = {
    "one plan": """a = Conv<pads=[1,1,1,1]>(x, filters) b = InstanceNormalization(a, gains, gains)
        t = Transpose<perm=[0,1,3,2]>(b) p = MatMul(b, t) q = Softmax(p) y = MatMul(q, x)""",
    "lengths from data": "a = Relu(x) b = NonZero(a) c = Transpose(b) d = GatherND(x, c) y = Softmax(d)",
    "a growing loop": """y = Loop<body = b (int64 i, bool c, float[] s) => (bool c, float[] t)
        { t = Concat<axis=2>(s, x) }>(two, , x)""",
    "guards that fail": """n = Shape<start=2>(x) m = Concat<axis=0>(twice, twice) k = Mul(n, m)
        y = Resize<axes=[2,3], keep_aspect_ratio_policy="not_larger">(x, , , k)""",
    "constants from data": """n = Shape<start=2>(x) f = Cast<to=1>(n) g = Mul(f, step) h = Add(g, ones)
        y = Resize<axes=[2,3], mode="linear">(x, , h)""",
}
MODELS = {
    name: partial(load, "(float[n, 2, h, w] x) => (float[] y)", body, **_WEIGHTS)
    for name, body in _BODIES.items()
}
MODELS["compiled"] = lambda: fn.compile(lambda x: fn.softmax(fn.conv2d(x, _WEIGHTS["filters"], padding=1)))


def feeds(count):
    """Up to 12,167 batches of images, of which no two have one shape."""
    whole, shapes = normal((2 * 23**3,)), list(itertools.product(range(1, 24), repeat=3))
    for batch, *plane in np.random.default_rng(0).permutation(shapes)[:count]:
        yield whole[: 2 * batch * np.prod(plane)].reshape(batch, 2, *plane)
