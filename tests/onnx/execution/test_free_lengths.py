"""A model is prepared once, then bound to any lengths: those of its inputs, and those that it computes."""

import gc
import math
import pickle
import pickletools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracles
import pytest
from arrays import assert_same_bits, normal
from onnx_files import load

import fastnorm as fn


def close(found, expected):
    assert found.shape == expected.shape and found.flags.c_contiguous
    np.testing.assert_allclose(found, expected, 1e-4, 1e-4)


FILTERS, UP, MATRIX = normal((16, 16, 3, 3)) / 12, normal((16, 4, 2, 2)) / 4, normal((16, 16)) / 4
IMAGES = (
    "(float[n, 16, h, w] x) => (float y)",
    """
    a = Conv<pads=[1, 1, 1, 1]>(x, filters)
    b = HardSwish(a)
    c = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(b)
    d = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(c, filters)
    size = Shape(b)
    e = Resize<mode="linear">(d, , , size)
    gate = GlobalAveragePool(e)
    f = Mul(b, gate)
    g = Add(f, e)
    y = ConvTranspose<strides=[2, 2]>(g, up)
    """,
)


def images(x):
    a = oracles.conv2d(x, FILTERS, padding=1)
    b = a * np.clip(a / 6 + 0.5, 0, 1)
    c = oracles.max_pool2d(b, 2)
    d = oracles.conv2d(
        np.pad(c, [(0, 0), (0, 0), *((side % 2, 1) for side in c.shape[2:])]), FILTERS, stride=2
    )
    e = oracles.resize(d, b.shape[2:])
    y = np.einsum("nchw,coij->nohiwj", b * e.mean((2, 3), keepdims=True) + e, UP)
    return y.reshape(len(x), 4, 2 * x.shape[2], -1)


def test_images_of_any_size_take_one_plan(prepared):
    model = load(*IMAGES, filters=FILTERS, up=UP)
    for batch, height, width in [(1, 12, 20), (3, 9, 31), (1, 64, 64), (2, 5, 4), (5, 33, 7)]:
        x = normal((batch, 16, height, width))
        close(model(x), images(x))
    assert len(prepared) == 1 and "NumPy" not in model.explain({"x": x})


def test_bits_do_not_follow_the_shape_that_came_first_nor_the_threads():
    inputs = [normal((1 + size % 2, 16, size, 70 - size)) for size in range(6, 66, 5)]
    model, second = (load(*IMAGES, filters=FILTERS, up=UP) for _ in range(2))
    expected = list(map(model, inputs))
    fn.set_num_threads(5)
    with ThreadPoolExecutor(8) as pool:
        for found, exact in zip(pool.map(second, inputs[::-1] * 3), expected[::-1] * 3):
            assert_same_bits(found, exact)


def test_a_decoder_with_a_cache_takes_one_plan(prepared):
    model = load(
        "(float[b, s, 16] x, float[b, 2, p, 8] past) => (float y, float keys)",
        """
        shape = Shape(x)
        front = Slice(shape, zero, two)
        heads = Concat<axis=0>(front, two, rest)
        projected = MatMul(x, matrix)
        split = Reshape(projected, heads)
        q = Transpose<perm=[0, 2, 1, 3]>(split)
        keys = Concat<axis=2>(past, q)
        all = Shape(keys)
        total = Gather(all, at)
        before = Shape(past)
        start = Gather(before, at)
        rows = Range(start, total, step)
        columns = Range(origin, total, step)
        column = Unsqueeze(rows, rest)
        seen = LessOrEqual(columns, column)
        k = Transpose<perm=[0, 1, 3, 2]>(keys)
        scores = MatMul(q, k)
        masked = Where(seen, scores, low)
        weights = Softmax(masked)
        mixed = MatMul(weights, keys)
        back = Transpose<perm=[0, 2, 1, 3]>(mixed)
        y = Reshape(back, shape)
        """,
        **{"zero": [0], "two": [2], "rest": [-1], "at": 2, "step": 1, "origin": 0},
        low=np.float32(-np.inf),
        matrix=MATRIX,
    )
    for batch, new, old in [(1, 1, 4), (1, 1, 5), (2, 7, 1), (3, 1, 130), (1, 40, 9)]:
        x, past = normal((batch, new, 16)), normal((batch, 2, old, 8))
        q = (x.astype(float) @ MATRIX).reshape(batch, new, 2, 8).swapaxes(1, 2)
        keys = np.concatenate([past, q], 2)
        powers = np.exp(q @ keys.mT) * np.tri(new, old + new, old)
        y, cache = model(x, past)
        close(y, (powers / powers.sum(-1, keepdims=True) @ keys).swapaxes(1, 2).reshape(x.shape))
        close(cache, keys)
    assert len(prepared) == 1 and "NumPy" not in model.explain({"x": x, "past": past})


def test_a_guard_that_fails_prepares_again_once(prepared):
    model = load("(float[a] x, float[b] y) => (float z)", "z = Add(x, y)")
    for a, b in [(3, 3), (4, 1), (5, 5), (1, 6), (7, 1), (1, 2), (9, 9)]:
        close(model(normal(a), normal(b)), normal(a) + normal(b))
    assert len(prepared) == 3
    with pytest.raises(ValueError, match="Add node"):
        model(normal(2), normal(3))


def test_lengths_that_depend_on_data_bind_the_rest(prepared):
    model = load(
        "(float[n] x, float[n] durations) => (float y, int64 places)",
        """
        whole = Ceil(durations)
        sum = ReduceSum<keepdims=0>(whole)
        count = Cast<to=7>(sum)
        frames = Range(origin, count, step)
        times = Cast<to=1>(frames)
        column = Unsqueeze(x, last)
        y = Mul(column, times)
        positive = Relu(x)
        places = NonZero(positive)
        """,
        origin=0,
        step=1,
        last=[-1],
    )
    for length in (5, 9, 2000, 30, 31):
        x, durations = normal(length), abs(normal(length, seed="durations"))
        y, places = model(x, durations)
        close(y, x[:, None] * np.arange(np.ceil(durations).sum()))
        np.testing.assert_array_equal(places, np.nonzero(x > 0))
    assert len(prepared) == 3
    y, places = model(-np.ones(3, np.float32), np.zeros(3, np.float32))
    assert y.shape == (3, 0) and places.shape == (1, 0)


def test_a_shape_given_as_an_input_is_a_free_length(prepared):
    model = load("(float[n] x, int64[2] shape) => (float y)", "a = Exp(x)  y = Reshape(a, shape)")
    for rows, columns in [(2, 3), (3, 2), (6, 7), (1, 9)]:
        x = normal(rows * columns)
        close(model(x, np.array([rows, columns])), np.exp(x).reshape(rows, columns))
    assert len(prepared) == 2


def branching(otherwise):
    return load(
        "(float[n, 16] x) => (float y)",
        f"""
        total = ReduceSum<keepdims=0>(x)
        positive = Greater(total, zero)
        chosen = If<
            then_branch = a () => (float r) {{ m = MatMul(x, matrix)  r = Relu(m) }},
            else_branch = b () => (float r) {{ {otherwise} }}
        >(positive)
        y = Neg(chosen)
        """,
        zero=np.float32(0),
        matrix=MATRIX,
    )


@pytest.mark.parametrize(
    ("otherwise", "function", "stages"),
    [
        ("r = Identity(x)", lambda x: x, 1),
        ("t = Tanh(x)  r = Add(t, total)", lambda x: np.tanh(x) + x.sum(), 1),
        ("r = Concat<axis=0>(x, x)", lambda x: np.vstack([x, x]), 3),
    ],
)
def test_a_branch_on_data_is_not_prepared_for_each_value(otherwise, function, stages, prepared):
    model = branching(otherwise)
    for rows in range(1, 9):
        x = normal((rows, 16)) + (-1) ** rows * np.float32(2)
        close(model(x), -(np.maximum(x @ MATRIX, 0) if x.sum() > 0 else function(x)))
    assert len(prepared) == stages


def test_an_lstm_is_one_body_for_any_length(prepared):
    weight, recurrence = normal((1, 32, 5)) / 2, normal((1, 32, 8)) / 3
    model = load(
        "(float[t, b, 5] x) => (float y)", "y = LSTM<hidden_size=8>(x, w, r)", w=weight, r=recurrence
    )
    for length, batch in [(3, 2), (1, 1), (40000, 1), (17, 5)]:
        x, hidden, cell, outputs = normal((length, batch, 5)), np.zeros((batch, 8)), 0, []
        for row in x[:200]:
            gates = np.split(row @ weight[0].T + hidden @ recurrence[0].T, 4, 1)
            into, out, forget = (1 / (1 + np.exp(-gate)) for gate in gates[:3])
            cell = forget * cell + into * np.tanh(gates[3])
            outputs.append(hidden := out * np.tanh(cell))
        close(model(x)[:200], np.array(outputs)[:, None])
    assert len(prepared) == 1 and len(model.explain({"x": x}).splitlines()) < 10


def test_memory_is_flat_over_many_shapes():
    model = load(*IMAGES, filters=FILTERS, up=UP)

    def objects_after(sizes):
        for size in sizes:
            model(np.ones((1, 16, 4 + size % 17, 4 + size // 17), np.float32))
        gc.collect()
        return len(gc.get_objects())

    assert objects_after(range(20)) + 20 > objects_after(range(20, 400))


def test_a_pickle_names_no_private_path():
    model, x = branching("r = Identity(x)"), normal((3, 16))
    data = pickle.dumps(model)
    assert_same_bits(pickle.loads(data)(x), model(x))
    names = {text for _, text, _ in pickletools.genops(data) if str(text).startswith("fastnorm")}
    assert names == {"fastnorm.onnx"}


def test_lengths_beside_the_ends_of_int64(prepared):
    body = "n = Size(x)  count = Sub(n, five)  flat = Reshape(x, all)  y = Slice(flat, first, last)"
    ends = {"all": [-1], "first": [-(2**63)], "last": [2**63 - 1]}
    model = load("(float[a, b, c] x) => (int64 count, float y)", body, five=5, **ends)
    for x in (normal((2, 3, 4)), normal((1, 1, 2))):
        count, y = model(x)
        assert count == x.size - 5
        close(y, x.ravel())
    assert len(prepared) == 1


@pytest.mark.parametrize("second", ["x", "table"])
def test_lengths_that_are_found_equal_after_a_strided_convolution(second):
    filters, table = normal((1, 1, 3, 3)), normal((1, 1, 8, 8), seed="table")
    model = load(
        "(float[1, 1, h, w] x, float[1, 1, H, W] mask) => (float y, float z)",
        f"y = Conv<strides=[2, 2]>(mask, filters)  z = Mul({second}, mask)",
        filters=filters,
        table=table,
    )
    x, mask = normal((1, 1, 8, 8)), normal((1, 1, 8, 8), seed="mask")
    y, z = model(x, mask)
    close(y, oracles.conv2d(mask, filters, stride=2))
    close(z, mask * (x if second == "x" else table))


def test_a_range_of_floats_has_a_free_length(prepared):
    body = "n = Size(x)  end = Cast<to=1>(n)  y = Range(start, end, step)"
    model = load("(float[n] x, float step) => (float y)", body, start=np.float32(0.5))
    for length, step in [(3, 1), (4, 1), (90, 0.25), (7, 3)]:
        close(model(normal(length), np.float32(step)), np.arange(0.5, length, step))
    assert len(prepared) == 2 and "NumPy" not in model.explain({"x": normal(3), "step": np.float32(1)})
    assert model(normal(3), np.float32(-1)).shape == (0,)
    for step in (0, np.nan):
        with pytest.raises(ValueError, match=r"Range node.*delta"):
            model(normal(3), np.float32(step))


def test_a_lookup_by_a_length_takes_one_plan(prepared):
    model = load("(float[n] x) => (int64 y)", "n = Shape(x)  y = Gather(table, n)", table=np.arange(50) * 3)
    assert [model(normal(length)).item() for length in (3, 4, 49)] == [9, 12, 147] and len(prepared) == 1
    with pytest.raises(IndexError, match="Gather node"):
        model(normal(50))


@pytest.mark.parametrize(("reduction", "function"), [("ReduceSum", sum), ("ReduceProd", math.prod)])
def test_long_arithmetic_on_lengths_becomes_steps(reduction, function):
    body = f"s = Shape(x)  c0 = {reduction}(s) " + " ".join(f"c{n + 1} = Mul(c{n}, c{n})" for n in range(30))
    model = load("(float[a, b, c, d, e, f, g, h] x) => (int64 c3, int64 c30)", body)
    for shape in [(1,) * 8, (3, *[1] * 7), (1, 1, 3, 1, 5, 1, 1, 1)]:
        found = [result.view(np.uint64).item() for result in model(normal(shape))]
        assert found == [pow(function(shape), 2**times, 2**64) for times in (3, 30)]


def test_only_minus_one_stands_for_the_rest():
    model = load("(float[n] x, int64[2] shape) => (float y)", "y = Reshape(x, shape)")
    assert model(normal(6), np.array([-1, 2])).shape == (3, 2)
    with pytest.raises(ValueError, match=r"Reshape node.*below -1"):
        model(normal(6), np.array([-2, 2]))


def test_plans_with_folded_tables_are_kept_side_by_side(prepared):
    body = "a = Range(start, end, step)  t = Sin(a)  s = Add(x, z)  y = Mul(s, t)"
    ends = {"start": np.float32(0), "end": np.float32(4096), "step": np.float32(1)}
    model = load("(float[a, 1] x, float[b, 1] z) => (float y)", body, **ends)
    for rows in [3, 1] * 3:
        x, z = normal((3, 1)), normal((rows, 1))
        close(model(x, z), (x + z) * np.sin(np.arange(4096)))
    assert len(prepared) == 2


def test_padding_that_may_be_none_takes_one_plan(prepared):
    body = """
        size = Shape(x)  odd = Mod(size, multiples)  before = Div(odd, two)
        pads = Concat<axis=0>(before, odd)
        y = Pad(x, pads, seven)  zeros = Pad(x, pads)  z = Conv<strides=[2, 2]>(zeros, filters)
    """
    numbers = {"multiples": [1, 1, 4, 3], "two": 2, "seven": np.float32(7), "filters": FILTERS}
    model = load("(float[n, 16, h, w] x) => (float y, float z)", body, **numbers)
    for height, width in [(8, 6), (9, 6), (10, 7), (11, 8), (4, 5)]:
        x = normal((2, 16, height, width))
        widths = [(odd // 2, odd) for odd in (0, 0, height % 4, width % 3)]
        y, z = model(x)
        assert_same_bits(y, np.pad(x, widths, constant_values=7))
        close(z, oracles.conv2d(np.pad(x, widths), FILTERS, stride=2))
    assert len(prepared) == 1 and model.explain({"x": x}).count("pad x") == 1


def test_a_range_of_floats_up_to_a_length_takes_no_stage(prepared):
    body = "size = Shape(x)  n = Squeeze(size)  end = Cast<to=1>(n)  y = Range(start, end, step)"
    model = load("(float[n] x) => (float y)", body, start=np.float32(-3), step=np.float32(2))
    for count in (5, 8, 1):
        assert_same_bits(model(normal((count,))), np.arange(-3, count, 2, dtype=np.float32))
    assert len(prepared) == 1


def test_a_rate_that_picks_a_branch_takes_a_plan_for_each_answer(prepared):
    model = load(
        "(float[n] x, int64 rate) => (float y)",
        """is_high = Equal(rate, high)
        y = If(is_high)<then_branch = g () => (float a) { a = Neg(x) },
                        else_branch = g () => (float b) { b = Add(x, x) }>""",
        high=np.array(16000),
    )
    x = np.arange(3, dtype=np.float32)
    for rate in (8000, 16000, 0, -5, 16000, 44100):
        assert model(x, np.array(rate)).tolist() == (-x if rate == 16000 else 2 * x).tolist()
    assert len(prepared) == 2
    assert model(x, np.array(2**32 + 16000)).tolist() == (2 * x).tolist()


@pytest.mark.parametrize("operator", ["Expand", "Tile"])
@pytest.mark.parametrize("batches", [(1, 3), (3, 1)])
def test_repeating_for_each_of_a_batch_takes_one_plan(prepared, operator, batches):
    body = f"n = Shape<end=1>(x)  to = Concat<axis=0>(n, one)  all = {operator}(row, to)  y = Add(x, all)"
    model = load("(float[n, 4] x) => (float y)", body, row=(row := normal((1, 4))), one=[1])
    for count in batches:
        assert_same_bits(model(x := normal((count, 4))), x + row)
    assert len(prepared) == 1


def test_new_scales_prepare_only_their_resize_again(prepared):
    weight = normal((4, 3, 1, 1))
    model = load(
        "(float[1, 3, h, w] x, float[4] given) => (float y)",
        """scales = Abs(given)  a = Neg(x)  b = Resize<mode="nearest">(a, , scales)  y = Conv(b, weight)""",
        weight=weight,
    )
    for count, (side, scale) in enumerate([(5, 2), (7, 3), (6, 4)], 1):
        x = normal((1, 3, side, side + 4))
        expected = oracles.conv2d(-x.repeat(scale, 2).repeat(scale, 3), weight)
        close(model(x, np.float32([1, 1, scale, scale])), expected)
        # Before and after it, and the stage that asks for the scales.
        assert len(prepared) == 3 + count
    with pytest.raises(ValueError, match=r"Resize node .* scales must be positive"):
        model(x, np.zeros(4, np.float32))


def test_a_dilation_past_the_image_leaves_the_centre_of_a_filter(prepared):
    body = "y = Conv<dilations=[12, 12], pads=[12, 12, 12, 12]>(x, filters)"
    model = load("(float[n, 16, h, w] x) => (float y)", body, filters=FILTERS)
    for plane, window in [((5, 12), "1x1"), ((12, 3), "1x1"), ((9, 13), "1x3"), ((13, 30), "3x3")]:
        x = normal((2, 16, *plane))
        close(model(x), oracles.conv2d(x, FILTERS, padding=12, dilation=12))
        assert window in model.explain({"x": x})
    assert len(prepared) == 3
