"""One list of NumPy expressions, which Tensors, gradients, plans and StableHLO are all tested on."""

import numpy as np
import pytest
from arrays import normal
from scipy.special import erf, expit, log_softmax, softmax

import fastnorm as fn

ROWS, IMAGE, CHANNELS = (4, 6), (2, 4, 7, 6), (4,)
VOLUME = (2, 2, 4, 3, 5)
INDEX, MASK = np.array([2, 0, 2, -1]), np.array([True, False, True, True])
LABELS = np.arange(2 * 7 * 6).reshape(2, 7, 6) % 4


def _layer(layer):
    return lambda x: layer(x)


def _assigned(a, b):
    a = a * 2
    a[1:3, ::2] = b[0, :3]
    a[0] += b[1]
    a *= b
    return a


def _masked(a):
    a = a + 0
    a[a < 0] = 0.5
    return a


def _einsum(equation, *arrays):
    """NumPy's takes no bfloat16."""
    return np.einsum(
        equation, *(array.astype(np.float32) if array.dtype.itemsize == 2 else array for array in arrays)
    )


def _positive(x):
    return x * x + 0.5


def _binary_entropy(p, target, weight, boost=1):
    return -weight * (boost * target * np.log(p) + (1 - target) * np.log(1 - p))


# By name: the function, its oracle if it has one here, and the shape of each argument. NumPy's functions are
# their own oracles, and those of the norms, convolutions, pools and resizing are in cases.py.
EXPRESSIONS = {
    "arithmetic": (lambda a, b: (a + b) * a - 2 / _positive(b) + -a / 3, ROWS, (6,)),
    "outer broadcast": (lambda a, b: a - b, (4, 1), (2, 1, 6)),
    "scalar": (lambda a, b: a * b + b, ROWS, ()),
    "powers": (lambda a, b: _positive(a) ** b + a**2 + a**3 + _positive(a) ** -1 + 2.0**a, ROWS, ROWS),
    "roots and logs": (lambda a: np.sqrt(_positive(a)) + np.log(_positive(a)) + np.log1p(a * a), ROWS),
    "exponentials": (lambda a: np.exp(a) + np.expm1(a) * np.tanh(a) + np.sin(a) * np.cos(a), ROWS),
    "special": (lambda a: erf(a) * expit(a * 2), ROWS),
    "steps": (
        lambda a, b: a % _positive(b) + a // _positive(b) + np.floor(a) * np.sign(a) + abs(a),
        ROWS,
        ROWS,
    ),
    "extremes": (lambda a, b: np.maximum(a, b) * np.minimum(a, 0.25) + np.clip(a, -0.5, 0.7), ROWS, (6,)),
    "where": (lambda a, b: np.where((a > b) | ~(a <= 1), a, b * 2), ROWS, (6,)),
    "sums": (lambda a: a.sum() + a.sum(1, keepdims=True) * np.mean(a, axis=(0, 2))[:, None], (3, 4, 5)),
    "spreads": (lambda a: a.var(0) + np.std(a, axis=1, ddof=1, keepdims=True), ROWS),
    "max and min": (lambda a: a.max(0) - np.min(a, 1)[:, None], ROWS),
    "matmul": (lambda a, b: a @ b, ROWS, (6, 3)),
    "batched matmul": (lambda a, b: a @ b.mT, (2, 1, 4, 6), (3, 5, 6)),
    "rows by a matrix": (lambda a, b: np.dot(a, b), (2, 4, 6), (6, 3)),
    "vector products": (lambda a, b: (a @ b) * (b @ b) + (b @ a.T), ROWS, (6,)),
    "constant weights": (lambda a: np.tanh(a @ normal((6, 20)).astype(a.dtype) + normal(20)), (2, 4, 6)),
    "views": (lambda a: a.transpose(2, 0, 1).reshape(5, -1)[::-2, 1:, None].swapaxes(0, 1), (3, 4, 5)),
    "axes": (lambda a: np.moveaxis(np.expand_dims(np.flip(a, 1), 0), 0, -1).squeeze().T.ravel(), ROWS),
    "integer index": (lambda a: a[-1, ..., 2] * a[1], (3, 4, 4)),
    "gather": (lambda a: a[INDEX] + a[:, INDEX, 1].sum() + a[INDEX, :, INDEX][..., None], (3, 4, 5)),
    "mask": (lambda a: a[MASK] * np.take(a, [0, 0, 3], 0), ROWS),
    "concatenate": (lambda a, b: np.concatenate([a * 2, b, np.exp(a), a], 1), ROWS, (4, 2)),
    "stack and split": (lambda a: np.stack(np.split(a, 3, 1)[::-1], 1), ROWS),
    "repeats": (lambda a: np.tile(a, (2, 1)) + np.repeat(a, 2, 0) + np.broadcast_to(a[0], (8, 6)), ROWS),
    "pad": (lambda a: np.pad(a, (1, 2), constant_values=3) + np.pad(a, (2, 1), "reflect"), ROWS),
    "assignment": (_assigned, ROWS, ROWS),
    "masked assignment": (_masked, ROWS),
    "softmax": (lambda a: (e := np.exp(a - a.max(0, keepdims=True))) / e.sum(0, keepdims=True), ROWS),
    "einsum": (lambda a, b: _einsum("...ij,kj,i->k...", a, b, a[0, :, 0]), (3, 4, 6), (5, 6)),
    "einsum with a diagonal": (lambda a, b: _einsum("iij,jk->ji", a, b), (4, 4, 6), (1, 3)),
    "cumsum": (lambda a: np.cumsum(a, 0) * a.cumsum(-1) + a.cumsum()[:6], ROWS),
    "triangles": (lambda a: np.triu(a, 1) - np.tril(a, -1) * np.tril(a[0, 0])[:4], (2, 4, 6)),
    "linear": (fn.linear, lambda x, w, b: x @ w.T + b, (2, 4, 6), (3, 6), (3,)),
    "fn.softmax": (lambda a: fn.softmax(a, 1), lambda a: softmax(a, 1), IMAGE),
    "log_softmax": (lambda a: fn.log_softmax(a, 1), lambda a: log_softmax(a, 1), IMAGE),
    "attention": (
        fn.attention,
        lambda q, k, v, mask: softmax(q @ k.mT / 6**0.5 + mask, -1) @ v,
        (2, 3, 4, 6),
        (2, 1, 5, 6),
        (5, 3),
        (3, 1, 5),
    ),
    "masked attention": (lambda *a: fn.attention(*a, MASK[::-1] & (INDEX < 1), causal=True), *[ROWS] * 3),
    "cross_entropy": (lambda a: fn.cross_entropy(a, INDEX, ignore_index=-1), ROWS),
    "smoothed cross_entropy": (
        lambda a, w: fn.cross_entropy(a, LABELS, _positive(w), ignore_index=1, label_smoothing=0.2),
        IMAGE,
        CHANNELS,
    ),
    "cross_entropy of probabilities": (
        lambda a, b: fn.cross_entropy(a, fn.softmax(b), reduction="none", channel_axis=-1),
        IMAGE,
        IMAGE,
    ),
    "mse_loss": (fn.mse_loss, lambda a, b: np.mean((a - b) ** 2), ROWS, ROWS),
    "binary_cross_entropy": (
        lambda a, b, w: fn.binary_cross_entropy(fn.softmax(a), fn.softmax(b), w),
        lambda a, b, w: _binary_entropy(softmax(a, -1), softmax(b, -1), w).mean(),
        ROWS,
        ROWS,
        (6,),
    ),
    "binary_cross_entropy_with_logits": (
        lambda a, b, w, p: fn.binary_cross_entropy_with_logits(a, b, w, pos_weight=p, reduction="sum"),
        lambda a, b, w, p: _binary_entropy(expit(a), b, w, p).sum(),
        *(ROWS, ROWS, (4, 1), (6,)),
    ),
    "binary_cross_entropy_with_logits, unweighted": (
        fn.binary_cross_entropy_with_logits,
        lambda a, b: _binary_entropy(expit(a), b, 1).mean(),
        ROWS,
        ROWS,
    ),
    "ReLU": (_layer(fn.nn.ReLU()), lambda a: np.maximum(a, 0), IMAGE),
    "LeakyReLU": (_layer(fn.nn.LeakyReLU()), lambda a: np.maximum(a, a / 100), IMAGE),
    "SiLU": (_layer(fn.nn.SiLU()), lambda a: a * expit(a), IMAGE),
    "GELU": (_layer(fn.nn.GELU()), lambda a: a * (1 + erf(a / 2**0.5)) / 2, IMAGE),
    "Sigmoid": (_layer(fn.nn.Sigmoid()), expit, IMAGE),
    "Flatten": (_layer(fn.nn.Flatten()), lambda a: a.reshape(2, -1), IMAGE),
    "ReLU6": (lambda a: fn.nn.ReLU6()(a * 5), lambda a: np.clip(a * 5, 0, 6), IMAGE),
    "Hardswish": (lambda a: fn.nn.Hardswish()(a * 3), lambda a: 1.5 * a * np.clip(a + 1, 0, 2), IMAGE),
    "tanh GELU": (_layer(fn.nn.GELU("tanh")), ROWS),
    "layer_norm": (fn.layer_norm, ROWS, (6,), (6,)),
    "layer_norm over two axes": (lambda x, w: fn.layer_norm(x, w, axis=(1, 3)), IMAGE, (4, 6)),
    "rms_norm": (lambda x, w: fn.rms_norm(x, w, axis=1), IMAGE, CHANNELS),
    "add_layer_norm": (lambda *a: np.multiply(*fn.add_layer_norm(*a)), ROWS, ROWS, (6,), (6,)),
    "add_rms_norm": (lambda *a: fn.add_rms_norm(*a)[0], ROWS, ROWS, (6,)),
    "only the sum of add_rms_norm": (lambda *a: fn.add_rms_norm(*a)[1], ROWS, ROWS),
    "group_norm": (lambda x, *a: fn.group_norm(x, 2, *a, activation="silu"), IMAGE, CHANNELS, CHANNELS),
    "instance_norm": (lambda x, w: fn.instance_norm(x, w, channel_axis=-1, activation="gelu"), IMAGE, (6,)),
    "batch_norm_train": (
        lambda *a: fn.batch_norm_train(*a, activation="relu").output,
        IMAGE,
        CHANNELS,
        CHANNELS,
    ),
    "batch statistics": (lambda x: np.multiply(*fn.batch_norm_train(x)[1:]), IMAGE),
    "batch_norm": (
        lambda x, m, v, *a: fn.batch_norm(x, m, _positive(v), *a, activation="leaky_relu"),
        IMAGE,
        *[CHANNELS] * 4,
    ),
    "channel_norm": (
        lambda x, m, d, *a: fn.channel_norm(x, m, _positive(d), *a, activation="sigmoid"),
        IMAGE,
        *[CHANNELS] * 4,
    ),
    "conv2d": (lambda *a: fn.conv2d(*a, padding=1, activation="relu"), IMAGE, (5, 4, 3, 3), (5,)),
    "strided conv2d": (
        lambda *a: fn.conv2d(*a, stride=(2, 3), padding=(2, 1), dilation=(2, 1), groups=2, activation="silu"),
        IMAGE,
        (6, 2, 3, 2),
    ),
    "depthwise conv2d": (lambda *a: fn.conv2d(*a, padding="same", groups=4), IMAGE, (4, 1, 2, 3), CHANNELS),
    "NHWC conv2d": (lambda *a: fn.conv2d(*a, stride=2, channel_axis=-1), IMAGE, (3, 6, 1, 1)),
    "conv1d": (lambda *a: fn.conv1d(*a, stride=2, padding=2, groups=2), (2, 4, 9), (6, 2, 3), (6,)),
    "conv3d": (lambda *a: fn.conv3d(*a, padding=1, activation="silu"), VOLUME, (3, 2, 3, 3, 3), (3,)),
    "depthwise conv3d": (lambda *a: fn.conv3d(*a, stride=(2, 1, 1), groups=2), VOLUME, (2, 1, 2, 1, 3)),
    "conv_transpose1d": (lambda *a: fn.conv_transpose1d(*a, stride=3, channel_axis=-1), (2, 5, 3), (3, 4, 2)),
    "conv_transpose2d": (
        lambda *a: fn.conv_transpose2d(
            *a, stride=2, padding=1, output_padding=(1, 0), groups=2, activation="gelu"
        ),
        IMAGE,
        (4, 3, 3, 2),
        (6,),
    ),
    "conv_transpose3d": (lambda *a: fn.conv_transpose3d(*a, stride=2), VOLUME, (2, 3, 2, 2, 2), (3,)),
    "pools of signals": (lambda x: fn.max_pool1d(x, 3, stride=2) * fn.avg_pool1d(x, 2), (2, 3, 9)),
    "max_pool3d": (lambda x: fn.max_pool3d(x, 2, padding=1), VOLUME),
    "avg_pool3d": (
        lambda x: fn.avg_pool3d(x, 2, padding=1, count_include_pad=False, channel_axis=-1),
        VOLUME,
    ),
    "PreparedConv2d": (
        lambda x, r: fn.PreparedConv2d(normal((4, 4, 3, 3)), padding=1, activation="gelu")(x, residual=r),
        IMAGE,
        IMAGE,
    ),
    "resize": (lambda x: fn.resize(x, (11, 4)), IMAGE),
    "aligned resize": (lambda x: fn.resize(x, scale=2, align_corners=True, channel_axis=-1), IMAGE),
    "nearest resize": (lambda x: fn.resize(x, scale=1.5, mode="nearest"), IMAGE),
    "bicubic resize": (lambda x: fn.resize(x, (11, 4), mode="bicubic"), IMAGE),
    "antialiased resize": (lambda x: fn.resize(x, (3, 2), antialias=True, channel_axis=-1), IMAGE),
    "linear resize": (lambda x: fn.resize(x, 11, mode="linear", align_corners=True), (2, 3, 5)),
    "trilinear resize": (lambda x: fn.resize(x, scale=2, mode="trilinear", channel_axis=-1), (1, 2, 3, 2, 5)),
    "nearest resize of a volume": (lambda x: fn.resize(x, (5, 2, 4), mode="nearest"), (2, 2, 2, 5, 3)),
    "resize_image": (lambda x: fn.resize_image(x, (4, 9), mode="lanczos"), (7, 6, 3)),
    "nearest resize_image": (lambda x: fn.resize_image(x, (7, 4), mode="nearest"), ROWS),
    "max_pool2d": (lambda x: fn.max_pool2d(x, 3, stride=2, padding=1, ceil_mode=True), IMAGE),
    "avg_pool2d": (
        lambda x: fn.avg_pool2d(x, (2, 3), padding=1, ceil_mode=True, count_include_pad=False),
        IMAGE,
    ),
    "adaptive pooling": (_layer(fn.nn.AdaptiveAvgPool2d((3, 2))), IMAGE),
}

each_expression = pytest.mark.parametrize("name", EXPRESSIONS)


def oracle(name):
    """Without one, the function itself, which then holds float32 to float64."""
    return [item for item in EXPRESSIONS[name] if callable(item)][-1]


def expression(name, dtype):
    function, *rest = EXPRESSIONS[name]
    shapes = [item for item in rest if not callable(item)]
    return function, [np.asarray(normal(shape, dtype, seed=place)) for place, shape in enumerate(shapes)]
