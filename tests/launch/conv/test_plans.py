"""Convolutions and products as Jobs of a plan: free lengths, weights that are inputs, and epilogues."""

import hard_data
import numpy as np
import oracles
import pytest
from arrays import FLOAT32, assert_same_bits, assert_within, each_layout, normal

import fastnorm as fn
from fastnorm.arrays.lengths import Scope
from fastnorm.arrays.memory import dense_strides, order_of
from fastnorm.arrays.region import broadcast_to
from fastnorm.executor.queue import NOW, Epilogue
from fastnorm.executor.recorder import Recorder
from fastnorm.launch.conv.convolver import Convolver, geometry_of
from fastnorm.launch.conv.filters import Filters
from fastnorm.launch.conv.transposed import swapped_filters, transposed_convolution
from fastnorm.launch.elementwise.machine import Term, assemble
from fastnorm.launch.matmul.products import matmul_job

# The channels, the weight's shape and the options, for each kernel.
KERNELS = {
    "direct": (5, (70, 5, 3, 2), {"stride": 2, "padding": 1}),
    "pointwise": (24, (70, 24, 1, 1), {}),
    "few outputs": (32, (3, 32, 3, 3), {"padding": 1}),
    "rows": (6, (2, 6, 5, 5), {"padding": 2}),
    "grouped": (6, (12, 1, 3, 3), {"groups": 6, "padding": 1}),
    "small groups": (24, (24, 4, 3, 3), {"groups": 6, "padding": 1}),
    "winograd": (40, (70, 40, 3, 3), {"padding": 1}),
    "dilated": (40, (40, 40, 3, 3), {"padding": 2, "dilation": 2}),
    "parts": (16, (64, 16, 5, 5), {"padding": 2}),
    "depthwise": (20, (20, 1, 5, 5), {"groups": 20, "padding": 2}),
    "depthwise 3x3": (20, (20, 1, 3, 3), {"groups": 20, "padding": 1}),
}
each_kernel = pytest.mark.parametrize(("channels", "shape", "options"), KERNELS.values(), ids=KERNELS)


def adding(operand):
    """It shows an output that was left out, done twice, or paired with the wrong operand."""
    program = assemble([Term("add", (0, 1), FLOAT32)], [FLOAT32, FLOAT32], FLOAT32, epilogue=True)
    return Epilogue(program, [operand])


def planned(job, x, *others):
    """A routine for any batch, height and width. `job` takes the queue and the inputs."""
    scope = Scope()
    recorder = Recorder(scope)
    shape = [
        length if axis == 1 else scope.symbol("axis", (0, axis), length, 32)
        for axis, length in enumerate(x.shape)
    ]
    inputs = [recorder.input(tuple(shape), x.dtype, dense_strides(shape, x.itemsize, order_of(x)))]
    inputs += [recorder.input(array.shape, array.dtype, array.strides) for array in others]
    with scope.cautious():
        result = job(recorder, *inputs)
    return recorder.finish(inputs, [result])


def assert_close(found, exact):
    assert found.shape == exact.shape
    assert_within(found, exact, 2e-5 * np.abs(exact).max())


@each_kernel
@each_layout
def test_an_epilogue_sees_each_output_once(channels, shape, options, layout):
    convolver = Convolver.checked("conv2d", normal(shape), normal(shape[:1]), **options)
    for size in ((2, channels, 9, 13), (1, channels, 70, 31), (1, channels, 5, 300)):
        x = layout(normal(size))
        fn.set_num_threads(1)
        plain = convolver(x)
        operand = normal(plain.shape, seed="operand")
        for threads in (1, 7, 16):
            fn.set_num_threads(threads)
            assert_same_bits(
                convolver.job(NOW, x, None, None, adding(operand), in_plan=False), plain + operand, threads
            )


@pytest.mark.parametrize(
    ("left", "right"), [((3, 70, 40), (40, 300)), ((2, 3, 2, 9), (3, 9, 5)), ((50, 9), (9,))]
)
def test_the_epilogue_of_a_product(left, right):
    a, b = normal(left), normal(right)
    plain, out = (NOW.empty((a @ b).shape, FLOAT32) for _ in range(2))
    operand = normal(out.shape, seed="operand")
    matmul_job(NOW, a, b, plain)
    for threads in (1, 7):
        fn.set_num_threads(threads)
        matmul_job(NOW, a, b, out, adding(operand))
        assert_same_bits(out, plain + operand)


@each_kernel
@each_layout
@pytest.mark.parametrize("constant", [True, False])
def test_one_plan_serves_every_size(gemm, channels, shape, options, layout, constant):
    weight, bias = normal(shape), normal(shape[:1])
    geometry = geometry_of("conv2d", shape, **options)

    def job(queue, x, *given):
        filters = Filters(weight, bias) if constant else Filters(*given)
        return Convolver("conv2d", filters, geometry, (0, 0.0)).job(queue, x, None, None, in_plan=True)

    routine = planned(job, layout(normal((2, channels, 9, 8))), weight, bias)
    for size in ((2, channels, 9, 8), (3, channels, 2, 3), (1, channels, 20, 37)):
        x = layout(normal(size))
        assert_close(routine.run([x, weight, bias])[0], oracles.conv2d(x, weight, bias, **options))


@each_kernel
@each_layout
@pytest.mark.parametrize("kind", ["trained", "integers", "pruned"])
def test_an_eager_call_keeps_its_bits_when_it_is_recorded(channels, shape, options, layout, kind):
    weight = hard_data.weights(np.random.default_rng(0), shape, kind)
    arrays = [layout(normal((2, channels, 30, 37))), weight, normal(shape[:1])]
    geometry, recorder = geometry_of("conv2d", shape, **options), Recorder(Scope())
    x, *given = inputs = [recorder.input(array.shape, array.dtype, array.strides) for array in arrays]
    convolver = Convolver("conv2d", Filters(*given), geometry, (0, 0.0))
    routine = recorder.finish(inputs, [convolver.job(recorder, x, None, None, in_plan=False)])
    assert_same_bits(routine.run(arrays)[0], fn.conv2d(*arrays, **options))


@each_layout
@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(
    ("size", "stride", "padding", "dilation", "groups", "outputs"),
    [(2, 2, 0, 1, 1, 5), (3, 3, 0, 1, 1, 1), (4, 2, 1, 1, 1, 5), (3, 2, 1, 2, 2, 3), (1, 2, 0, 1, 6, 1)],
)
@pytest.mark.parametrize("operand_shape", [(), (-1, 1, 1)])
def test_transposed(layout, constant, size, stride, padding, dilation, groups, outputs, operand_shape):
    weight, bias = normal((6, outputs, size, size)), normal((outputs * groups,))
    geometry = geometry_of("conv2d", weight.shape, stride, padding, dilation, groups)
    operand = (bias if operand_shape else bias[:1]).reshape(operand_shape)
    reach = (size - 1) * dilation

    def job(queue, x, *given):
        plane = tuple((length - 1) * stride + reach + 1 - 2 * padding for length in x.shape[2:])
        epilogue = adding(broadcast_to(operand, (x.shape[0], len(bias), *plane)))
        filters = Filters(weight, bias) if constant else Filters(*given)
        return transposed_convolution(queue, x, filters, geometry, plane, None, epilogue, in_plan=True)

    routine = planned(job, layout(normal((2, 6, 9, 8))), weight, bias)
    for batch, height, width in ((2, 9, 8), (1, 4, 21)):
        x = layout(normal((batch, 6, height, width)))
        spread = np.zeros((batch, 6, (height - 1) * stride + 1, (width - 1) * stride + 1))
        spread[..., ::stride, ::stride] = x
        flipped = swapped_filters(weight, groups)[..., ::-1, ::-1]
        exact = oracles.conv2d(
            spread, flipped, bias, padding=reach - padding, dilation=dilation, groups=groups
        )
        assert_close(routine.run([x, weight, bias])[0], exact + operand)


@each_layout
@pytest.mark.parametrize(
    ("size", "shape", "stride"),
    [(7, (200, 150, 3, 3), 1), (40, (130, 140, 3, 3), 1), (14, (150, 90, 3, 3), 2), (7, (300, 520, 1, 1), 1)],
    ids=str,
)
def test_small_planes_give_the_same_bits_on_many_threads(layout, size, shape, stride):
    conv = fn.PreparedConv2d(normal(shape), stride=stride, padding=shape[2] // 2, activation="relu")
    x = layout(normal((1, shape[1], size, size + 2)))
    fn.set_num_threads(1)
    alone = conv(x)
    for threads in (3, 16, 64):
        fn.set_num_threads(threads)
        assert_same_bits(conv(x), alone, threads)
