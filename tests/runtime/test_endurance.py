"""Long runs, little memory, and arrays past 2^31 elements."""

import os

import numpy as np
import pytest
from arrays import FLOAT16, FLOAT32, assert_same_bits, assert_within, channels_last, normal
from cases import Case
from processes import MEGABYTES, measures_memory, python

import fastnorm as fn

huge = pytest.mark.skipif(not os.getenv("FASTNORM_TEST_HUGE"), reason="needs 14 GB; set FASTNORM_TEST_HUGE=1")


@measures_memory
def test_memory_stays_flat_over_100_000_calls():
    source = f"""{MEGABYTES}
        rng, conv = np.random.default_rng(0), fn.PreparedConv2d(np.ones((8, 8, 3, 3)), padding=1)
        whole, compiled = rng.standard_normal((1, 8, 80, 80), np.float32), fn.compile(lambda x: conv(x) + x)
        def backward(x):
            fn.layer_norm(fn.Tensor(x, requires_grad=True)).backward(x)
        calls = [
            fn.layer_norm, fn.instance_norm, fn.batch_norm_train, conv, backward,
            lambda x: fn.rms_norm_backward(x, x),
            lambda x: fn.resize(x, scale=1.3), lambda x: fn.max_pool2d(x, 2), lambda x: fn.group_norm(x, 2),
        ]
        for number in range(120_000):
            if number == 20_000:
                before = megabytes("VmRSS")
            height, width = rng.integers(2, 80, 2)
            (calls[number % len(calls)] if number % 50 else compiled)(whole[:, :, :height, :width])
        print(megabytes("VmRSS") - before)
    """
    assert float(python(source, timeout=600)) < 8


@measures_memory
def test_a_call_too_large_for_a_memory_cap_raises_and_the_next_one_works():
    source = f"""{MEGABYTES}
        small = np.random.default_rng(0).standard_normal((1, 8, 128, 128), np.float32)
        large, filters = np.broadcast_to(small, (2000, 8, 128, 128)), np.ones((8, 8, 3, 3))
        calls = [
            fn.layer_norm, fn.batch_norm_train, lambda x: fn.layer_norm_backward(x, x),
            lambda x: fn.conv2d(x, filters), lambda x: fn.resize(x, scale=2), lambda x: fn.avg_pool2d(x, 1),
            fn.compile(lambda x: np.exp(x) * np.sin(x)),
        ]
        expected = [call(small)[0] for call in calls]
        resource.setrlimit(resource.RLIMIT_AS, [int(megabytes("VmSize") + 200) << 20] * 2)
        for call, answer in zip(calls, expected):
            try:
                call(large)
            except MemoryError:
                print(np.array_equal(call(small)[0], answer))
    """
    assert python(source).split() == ["True"] * 7


@huge
@pytest.mark.parametrize("last", [False, True], ids=["planar", "channels-last"])
@pytest.mark.parametrize(
    "case",
    [
        Case("layer_norm"),
        Case("layer_norm_backward"),
        Case("group_norm", num_groups=2),
        Case("group_norm_backward", num_groups=2),
        Case("channel_norm"),
        Case("batch_norm_train"),
        Case("conv2d", padding=1, algorithm="winograd"),
        Case("conv2d", kernel=(1, 1)),
        Case("conv2d", padding=1, groups=16),
        Case("resize", size=(513, 511)),
        Case("max_pool2d", kernel_size=3, stride=1, padding=1),
    ],
    ids=repr,
)
def test_more_than_2_to_the_31_elements(case, last):
    """Every image of the batch is the same but the last, which must give what it gives on its own."""
    image = (channels_last if last else np.asarray)(normal((1, 16, 512, 512), FLOAT16))
    arguments, x = case.arguments(image), np.empty_like(image, shape=(514, *image.shape[1:]))
    x[...] = image
    if case.function != "batch_norm_train":
        x[-1] = -image[0]
    alone = case.run(arguments | dict.fromkeys(arguments.keys() & {"x", "grad"}, x[-1:]))[0]
    result = case.run(arguments | dict.fromkeys(arguments.keys() & {"x", "grad"}, x))[0]
    assert result.size > 2**31 and np.isfinite(result[512]).all()
    assert_within(result[-1:], alone.astype(float), 4e-3 * (1 + abs(alone.astype(FLOAT32))))
    assert_same_bits(result[512], result[0])


@huge
def test_one_row_of_more_than_2_to_the_31_elements():
    x = np.tile(np.float16([1, 3]), 2**30 + 9)
    assert fn.layer_norm(x, out=x)[[0, 2**31 - 1, 2**31, -1]].tolist() == [-1, 1, -1, 1]
