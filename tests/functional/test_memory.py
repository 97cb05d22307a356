"""How much memory a call takes beyond its results, and that it reads none beyond its inputs."""

import tracemalloc

import numpy as np
import oracles
import pytest
from arrays import BFLOAT16, FLOAT16, FLOAT32, LAYOUTS, assert_within, channels_last, each_layout, normal
from cases import GRADIENTS, IMAGE_OPERATIONS, NORMS, Case, each
from processes import python

import fastnorm as fn
from fastnorm._native.runtime import _pool

MB = 1 << 20


def measure(call):
    """The results of a call, and the most bytes that it held besides them.

    tracemalloc does not see scratch, but that waits in the pool afterwards.
    """
    fn.release_memory()
    tracemalloc.start()
    try:
        results = call()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    held = sum(result.nbytes for result in results)
    assert peak >= held, "tracemalloc does not see the library's buffers"
    return results, max(peak - held, _pool.held_bytes())


@pytest.fixture(autouse=True)
def _two_threads():
    fn.set_num_threads(2)


@each([*NORMS, *GRADIENTS, *IMAGE_OPERATIONS])
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32], ids=str)
@each_layout
def test_no_copy_of_the_array_is_made(case, dtype, layout):
    if case.options.get("antialias") and dtype != FLOAT32:
        pytest.skip("a stated limit: this resize widens half types first")
    arguments = case.arguments(normal((1, 32, 1, 256), dtype))
    case.run(arguments)  # loads whatever is loaded lazily
    x = layout(np.zeros((2, 32, 256, 256), dtype))
    arguments |= dict.fromkeys({"x", "grad", "residual"} & set(arguments), x)
    _, extra = measure(lambda: case.run(arguments))
    assert extra < x.nbytes / (2 if case.function == "conv2d" else 4)


@each(case for case in NORMS if case.takes_out)
@each_layout
def test_a_norm_in_place_allocates_nothing_large(case, layout):
    x = layout(np.ones((2, 32, 128, 256), FLOAT32))
    arguments = case.arguments(x) | {"out": x}
    _, extra = measure(lambda: case.run(arguments)[1:])
    assert extra < x.nbytes / 8


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 32, 600, 600), {"outputs": 8, "algorithm": "winograd"}),
        ((1, 16, 3, 200_000), {"outputs": 4, "algorithm": "winograd"}),
        ((1, 2048, 40, 40), {"outputs": 16, "algorithm": "winograd"}),
        ((1, 16, 3, 200_000), {"outputs": 4, "algorithm": "direct"}),
        ((1, 2048, 40, 40), {"outputs": 16, "algorithm": "direct"}),
        ((1, 256, 200, 200), {"outputs": 4, "dilation": 60}),
        ((1, 64, 400, 400), {"outputs": 4, "kernel": (1, 1), "stride": 50}),
        ((1, 2, 3, 2_000_000), {"groups": 2}),
        ((1, 64, 1, 100_000), {"outputs": 1, "kernel": (1, 127), "dilation": (1, 700), "padding": 0}),
    ],
    ids=str,
)
@each_layout
def test_convolution_scratch_is_at_most_16_mb_a_thread(shape, options, layout):
    x = layout(np.zeros(shape, FLOAT32))
    arguments = Case("conv2d", **{"padding": 1} | options).arguments(x)
    del arguments["x"]
    conv = fn.PreparedConv2d(**arguments)
    fn.set_num_threads(1)
    conv(x)  # prepares the filters
    _, extra = measure(lambda: [conv(x)])
    assert extra <= 16 * MB


def test_a_plan_s_deepest_product_keeps_to_that_too():
    x, weight = channels_last(np.ones((1, 50_000, 8, 10), FLOAT32)), np.ones((96, 50_000, 1, 1), FLOAT32)
    conv = fn.compile(lambda x: fn.conv2d(x, weight))
    fn.set_num_threads(1)
    conv(x)
    (output,), extra = measure(lambda: [conv(x)])
    assert extra <= 16 * MB and (output == 50_000).all()


@pytest.mark.parametrize("precision", ["default", "fast"])
def test_attention_packs_keys_that_are_broadcast_once(precision):
    q, k, v = normal((12, 2, 2, 100, 64)), normal((2, 1, 3000, 64), seed="k"), normal((3000, 64), seed="v")
    attend = fn.compile(fn.attention, precision=precision)
    attend(q, k, v)
    (output,), extra = measure(lambda: [attend(q, k, v)])
    assert extra <= 8 * MB
    exact = oracles.attention(q[::5, ..., :3, :], k, v, None, False)
    assert_within(output[::5, ..., :3, :], exact, 2e-4 if precision == "fast" else 2e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_image_whose_unfolded_form_would_pass_2_to_the_31(layout):
    x, weight = LAYOUTS[layout](normal((1, 4, 1400, 1400))), normal((2, 4, 17, 17)) / 34
    (output,), extra = measure(lambda: [fn.conv2d(x, weight)])
    assert output[0, 0].size * weight[0].size > 2**31
    assert extra <= 2 * 16 * MB
    assert np.isfinite(output).all()
    for top, left in [(0, 0), (700, 333), (1354, 0), (1354, 1354)]:
        exact = oracles.conv2d(x[..., top : top + 46, left : left + 46], weight)
        assert_within(output[..., top : top + 30, left : left + 30], exact, 2e-5)


def test_nothing_is_read_beyond_the_inputs():
    """Each array lies against a page that cannot be read, so a stray load ends the process."""
    source = """
        import mmap
        import numpy as np
        from arrays import DTYPES, LAYOUTS, copy_into, normal
        from cases import EVERYTHING, Case, each_isa
        from systems import forbid_access

        PAGE, ROOM = mmap.PAGESIZE, 16 * mmap.PAGESIZE

        def fenced_memory():
            memory = mmap.mmap(-1, ROOM + 2 * PAGE)
            start = np.frombuffer(memory, "u1").ctypes.data
            for fence in (start, start + PAGE + ROOM):
                forbid_access(fence, PAGE)
            return memory

        memories = [fenced_memory() for _ in range(8)]
        inputs = [
            layout(normal(shape, dtype))
            for shape in [(1, 2, 3, 3), (2, 6, 5, 19), (1, 18, 4, 7)]
            for dtype in DTYPES
            for layout in LAYOUTS.values()
        ]
        for x in inputs:
            for case in [*EVERYTHING, Case("conv2d", groups=x.shape[1]), Case("conv2d", algorithm="direct")]:
                arguments = case.arguments(x)
                arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
                for at_end in (False, True):
                    for memory, (name, array) in zip(memories, arrays.items()):
                        arguments[name] = copy_into(memory, array, PAGE + at_end * (ROOM - array.nbytes))
                    for _ in each_isa():
                        case.run(arguments)
        print("finished")
    """
    assert python(source) == "finished"
