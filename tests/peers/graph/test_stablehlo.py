"""The StableHLO text, compiled and run by XLA."""

import jax
import jax.extend
import numpy as np
import pytest
import scipy.special
from arrays import FLOAT32, each_dtype, normal
from expressions import each_expression, expression
from plans import assert_close

import fastnorm as fn
from fastnorm import nn

X, CHANNEL = normal((3, 4, 5, 6)), normal(4)


def checked_text(function, *arrays, tolerance=3e-5):
    text = fn.compile(function).stablehlo(*arrays)
    with jax.enable_x64():
        backend = jax.extend.backend.get_backend("cpu")
        executable = backend.compile_and_load(text, backend.devices()[:1])
        assert_close(executable.execute(list(map(jax.device_put, arrays))), function(*arrays), tolerance)
    return text


@each_expression
def test_every_expression_lowers(name):
    function, arrays = expression(name, FLOAT32)
    assert "custom_call" not in checked_text(function, *arrays)


@pytest.mark.parametrize("mode", ["bilinear", "lanczos", "nearest"])
def test_a_photograph_of_bytes(mode):
    photo = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    # The kernel also rounds between its two passes, which may move a result by a level.
    for size in ((9, 13), (13, 41)):
        checked_text(
            lambda x, size=size: fn.resize_image(x, size, mode=mode) / 255, photo, tolerance=1.1 / 255
        )


def per_channel(p):
    return p[:, None, None]


def test_batch_norm_in_training_is_raised_with_its_statistics():
    def function(x, weight, running):
        mean, var = x.mean((0, 2, 3)), x.var((0, 2, 3))
        y = (x - per_channel(mean)) / np.sqrt(per_channel(var) + 1e-3) * per_channel(weight)
        return y, mean, 0.9 * running + 0.1 * var

    text = checked_text(function, X, CHANNEL, CHANNEL)
    assert text.count("stablehlo.batch_norm_training") == 1 and "stablehlo.sqrt" not in text
    assert "epsilon = 1.000000e-03 : f32, feature_index = 1" in text


def test_batch_norm_with_given_statistics_is_raised():
    text = checked_text(
        lambda x, mean, var: (x - per_channel(mean)) / np.sqrt(per_channel(var) + 1e-5),
        X,
        CHANNEL,
        abs(CHANNEL),
    )
    assert "stablehlo.batch_norm_inference" in text and "stablehlo.sqrt" not in text


@each_dtype
def test_a_module_lowers_in_each_dtype(dtype):
    model = nn.Sequential(
        nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Upsample(7), nn.Linear(7, 2)
    ).eval()
    text = checked_text(model, X.astype(dtype), tolerance={2: 3e-2, 4: 3e-5, 8: 1e-9}[dtype.itemsize])
    assert "stablehlo.batch_norm_inference" in text and "stablehlo.convolution" in text


def test_integers_bools_and_unused_arguments():
    def function(unused, x, index):
        return x[index] // 3, x % -4, x.argmin(0), (x > 0).all(1), np.array([True, False]), x.prod(1), x

    assert "%arg2: tensor<2xi64>" in checked_text(function, X, np.int32(X[0, 0] * 9), np.array([-1, 2]))


def test_the_size_of_an_unsigned_integer():
    checked_text(abs, np.uint8([0, 200]))


def test_running_statistics_lower():
    checked_text(lambda *arrays: fn.update_running_stats(*arrays, momentum=0.2, count=5), *X[0, 0, :4])


def test_an_operator_without_a_form_is_named():
    with pytest.raises(TypeError, match="gamma has no StableHLO form"):
        fn.compile(scipy.special.gamma).stablehlo(X)
