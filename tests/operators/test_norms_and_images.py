"""The jobs of norms, resize and pooling: on Regions with free lengths, with epilogues, on many threads."""

import numpy as np
import pytest
from arrays import DTYPES

import fastnorm as fn
from fastnorm._native.runtime._launch import flatten, launch_flat
from fastnorm.arrays.lengths import Scope
from fastnorm.arrays.memory import dense_strides
from fastnorm.arrays.region import Region, placeholder
from fastnorm.executor.queue import NOW, Epilogue
from fastnorm.launch.elementwise.machine import assemble
from fastnorm.launch.elementwise.terms import Term
from fastnorm.launch.pool.pooling import pool_axis
from fastnorm.launch.resize.axes import resize_axes
from fastnorm.operators import norms, pools
from fastnorm.operators.norms.description import grouping
from fastnorm.operators.options import NormOptions, PoolOptions, ResizeOptions
from fastnorm.operators.resize import RESIZE

FLOAT32 = np.dtype(np.float32)
ORDERS = [(0, 1, 2, 3), (0, 2, 3, 1), (2, 1, 0, 3)]
SHAPES = [(2, 6, 5, 7), (1, 6, 1, 1), (1, 6, 150, 131), (1, 96, 37, 41), (1, 600, 19, 17), (3, 6, 2, 20000)]
CHANNELS = {"eps": 1e-5, "channel_axis": 1, "activation": "silu", "negative_slope": 0.0}
NORMS = {
    "layer": (norms.LAYER_NORM, NormOptions(axis=-1, eps=1e-5)),
    "layer over channels": (norms.LAYER_NORM, NormOptions(axis=1, eps=1e-5)),
    "layer with statistics": (norms.LAYER_NORM, NormOptions(axis=(1, 3), eps=1e-5, statistics=True)),
    "rms": (norms.RMS_NORM, NormOptions(axis=(1, 2, 3), eps=1e-5)),
    "residual": (norms.ADD_LAYER_NORM, NormOptions(axis=(1, 2, 3), eps=1e-5)),
    "residual over channels": (norms.ADD_RMS_NORM, NormOptions(axis=1, eps=1e-5)),
    "group": (norms.GROUP_NORM, NormOptions(num_groups=3, **CHANNELS)),
    "group with statistics": (norms.GROUP_NORM, NormOptions(num_groups=2, statistics=True, **CHANNELS)),
    "instance": (norms.INSTANCE_NORM, NormOptions(**CHANNELS)),
    "batch": (norms.BATCH_NORM, NormOptions(**CHANNELS)),
    "training": (norms.BATCH_NORM_TRAIN, NormOptions(**CHANNELS)),
    "channel": (norms.CHANNEL_NORM, NormOptions(channel_axis=1)),
}


class Interpreter:
    """A queue that takes Regions, and runs each Job at once with the values that the lengths have now."""

    def __init__(self, shape):
        self.scope = Scope()
        self.shape = tuple(
            length if axis == 1 else self.scope.symbol("axis", (0, axis), length, 64)
            for axis, length in enumerate(shape)
        )
        self.scope.guards.clear()

    def value(self, length):
        return self.scope.value(length)

    def empty(self, shape, dtype, order=None):
        region = Region(tuple(shape), dtype, dense_strides(shape, dtype.itemsize, order))
        region.buffer = np.full(self.value(region.size), np.nan, dtype)
        return region

    def holding(self, array, shape, order=None):
        region = self.empty(shape, array.dtype, order)
        self.array(region)[...] = array
        return region

    def array(self, region):
        if type(region) is not Region:
            return region
        shape, strides = ([*map(self.value, lengths)] for lengths in (region.shape, region.strides))
        return np.ndarray(shape, region.dtype, region.buffer, self.value(region.offset), strides)

    def launch(self, binder, call, program=None, program_views=()):
        arrays, numbers, reals = flatten(call, program_views)
        launch_flat(binder, [*map(self.array, arrays)], [*map(self.value, numbers)], reals, program)


def random(shape, order=None, seed=0):
    array = NOW.empty(tuple(shape), FLOAT32, order)
    array[...] = np.random.default_rng(seed).random(shape) + 0.5
    return array


def several(results):
    return results if isinstance(results, tuple) else (results,)


def input_shapes(operator, shape, options):
    weights = tuple(shape[axis] for axis in grouping(norms.NORMS[operator], shape, options).weight_axes)
    return [shape if name in ("x", "residual") else weights for name in operator.inputs]


@pytest.mark.parametrize("order", ORDERS, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_norms_on_free_lengths_and_many_threads(name, shape, order):
    (operator, options), queue = NORMS[name], Interpreter(shape)
    inputs = [
        random(input_shape, seed=seed)
        for seed, input_shape in enumerate(input_shapes(operator, shape, options))
    ]
    inputs[-1] = inputs[-1].astype(np.float64)
    shapes = input_shapes(operator, queue.shape, options)
    regions = [queue.holding(inputs[0], queue.shape, order), *map(queue.holding, inputs[1:], shapes[1:])]
    fn.set_num_threads(1)
    expected = several(operator.run(options, queue.array(regions[0]), *inputs[1:]))
    outs = (regions[0],)
    if len(expected) > 1:
        view, axes, _ = grouping(norms.NORMS[operator], queue.shape, options)
        kept = tuple(length for axis, length in enumerate(view) if axis not in axes)
        outs = tuple(
            queue.empty(queue.shape if reference.ndim == 4 else kept, FLOAT32) for reference in expected
        )
    fn.set_num_threads(16)
    with queue.scope.cautious():
        operator.job(options, queue, *regions, out=outs if len(outs) > 1 else outs[0])
    assert not queue.scope.guards
    for out, wanted in zip(outs, expected):
        # An axis that only happens to be 1 may leave the groups in another order than an eager call's.
        np.testing.assert_allclose(
            queue.array(out), wanted, 0, 0 if min(shape) > 1 else 2e-5, equal_nan=False
        )


@pytest.mark.parametrize("order", ORDERS[:2], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_norms_have_the_same_bits_on_any_team(name, shape, order):
    operator, options = NORMS[name]
    others = [random(input_shape, seed=1) for input_shape in input_shapes(operator, shape, options)[1:]]
    x = random(shape, order)
    # These need more passes.
    x[:, 0] += 1e6
    x[:, -1] *= 1e30
    found = []
    for threads in (1, 7, 16):
        fn.set_num_threads(threads)
        found.append([array.tobytes() for array in several(operator.run(options, x, *others))])
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("threads", [1, 16])
@pytest.mark.parametrize("order", ORDERS, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", ["layer", "layer over channels", "rms", "group", "batch", "channel"])
def test_an_epilogue_meets_each_element_once(name, shape, order, threads):
    operator, options = NORMS[name]
    x, others = (
        random(shape, order),
        [random(input_shape) for input_shape in input_shapes(operator, shape, options)[1:]],
    )
    operands = [random(shape, seed=2), np.broadcast_to(random((shape[1], 1, 1)), shape)]
    terms = [Term("add", (0, 1), FLOAT32), Term("multiply", (3, 2), FLOAT32)]
    epilogue = Epilogue(assemble(terms, [FLOAT32] * 3, FLOAT32, epilogue=True), operands)
    expected = (operator.run(options, x, *others) + operands[0]) * operands[1]
    fn.set_num_threads(threads)
    operator.job(options, NOW, x, *others, out=x, epilogue=epilogue)
    np.testing.assert_array_equal(x, expected)


def resizing(**options):
    options = {"size": None, "scale": None, "mode": "bilinear", "align_corners": False, **options}
    return RESIZE, lambda plane: ResizeOptions(resize_axes("resize", plane, **options))


def pooling(operator, **options):
    return operator, lambda plane: PoolOptions(
        [pool_axis(length, 3, 2, 1, 1, True) for length in plane], **options
    )


IMAGES = {
    "by a scale": resizing(scale=2.0),
    "nearest": resizing(size=(50, 33), mode="nearest"),
    "corners": resizing(size=(5, 7), align_corners=True),
    "max": pooling(pools.MAX_POOLS[2]),
    "average": pooling(pools.AVG_POOLS[2], count_include_pad=False),
}


@pytest.mark.parametrize("order", ORDERS[:2], ids=str)
@pytest.mark.parametrize("shape", SHAPES[:5], ids=str)
@pytest.mark.parametrize("name", IMAGES)
def test_images_on_free_lengths_and_many_threads(name, shape, order):
    (operator, describe), queue, x = IMAGES[name], Interpreter(shape), random(shape, order)
    fn.set_num_threads(1)
    expected = operator.run(describe(shape[2:]), x)
    options = describe(queue.shape[2:])
    out = queue.empty(operator.infer(options, placeholder(queue.shape, FLOAT32)).shape, FLOAT32, order)
    fn.set_num_threads(16)
    with queue.scope.cautious():
        operator.job(options, queue, queue.holding(x, queue.shape, order), out=out)
    # All that may be asked is that a scaled length is not too long.
    assert len(queue.scope.guards) == (2 if name == "by a scale" else 0)
    np.testing.assert_allclose(queue.array(out), expected, 1e-6 * (name == "average"), equal_nan=False)


@pytest.mark.parametrize("name", NORMS)
def test_inferring_a_norm_pins_no_length(name):
    (operator, options), queue = NORMS[name], Interpreter(SHAPES[0])
    inputs = [
        placeholder(input_shape, FLOAT32) for input_shape in input_shapes(operator, queue.shape, options)
    ]
    assert several(operator.infer(options, *inputs))[0].shape == queue.shape
    assert not queue.scope.guards


def test_more_axes_than_a_kernel_views():
    x = random((2,) * 10)
    wide = x.astype(float) - x.mean(tuple(range(1, 10)), float, keepdims=True)
    expected = wide / np.sqrt(np.square(wide).mean(tuple(range(1, 10)), keepdims=True) + 1e-5) * x[0]
    np.testing.assert_allclose(fn.layer_norm(x, x[0], axis=tuple(range(1, 10))), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype.itemsize == 2], ids=str)
@pytest.mark.parametrize(
    ("shape", "size", "mode", "antialias"),
    [
        ((2, 3, 40, 77), (61, 100), "bicubic", False),
        ((2, 3, 40, 277), (61, 30), "bicubic", True),
        ((1, 19, 70, 99), (21, 31), "bilinear", True),
        ((1, 19, 20, 23), (31, 41), "bicubic", False),
        ((1, 2, 5, 30, 37), (8, 13, 50), "trilinear", False),
        ((1, 9, 5, 13, 37), (3, 20, 9), "trilinear", False),
    ],
)
def test_filtered_halves_are_rounded_once(shape, size, mode, antialias, dtype):
    for order in (None, (0, *range(2, len(shape)), 1)):
        x = random(shape, order).astype(dtype)
        found = []
        for array in (x, x.astype(FLOAT32)):
            leaf = fn.Tensor(array, requires_grad=True)
            result = fn.resize(leaf, size, mode=mode, antialias=antialias)
            result.backward(random(result.shape, order, 1).astype(dtype).astype(array.dtype))
            found.append([np.asarray(value).astype(dtype).tobytes() for value in (result.numpy(), leaf.grad)])
        assert found[0] == found[1]
