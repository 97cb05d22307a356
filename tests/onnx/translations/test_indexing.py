"""Ranking, scattering, sampling and rotating: free lengths, ties, empty inputs and bad indices."""

import numpy as np
import pytest
from arrays import assert_same_bits, assert_within, normal
from onnx_files import load

import fastnorm as fn
from fastnorm.runtime import isa

TYPES = {"float": np.float32, "double": np.float64, "float16": np.float16, "int32": np.int32}


@pytest.fixture(params=isa.AVAILABLE)
def each_isa(request):
    isa.select(request.param)


def on_one_and_many_threads(model, *inputs):
    fn.set_num_threads(1)
    alone = model(*inputs)
    fn.set_num_threads(5)
    assert_same_bits(model(*inputs), alone)
    return alone


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_puts_the_first_of_equals_first(each_isa, prepared, name, largest):
    body = f"y, places = TopK<axis=0, largest={largest}>(x, k)"
    model = load(f"({name}[n, m] x, int64[1] k) => ({name}[] y, int64[] places)", body)
    for length, k in [(70, 9), (33, 33), (500, 2), (5, 0)]:
        x = (3 * normal((length, 3))).round().astype(TYPES[name])
        expected = np.argsort(-x if largest else x, 0, stable=True)[:k]
        y, places = model(x, np.array([k]))
        assert np.array_equal(places, expected) and np.array_equal(y, np.take_along_axis(x, expected, 0))
    assert len(prepared) <= 3
    with pytest.raises(ValueError, match="k must be from 0 to 5"):
        model(x, np.array([6]))


@pytest.mark.parametrize("name", ["float", "double"])
def test_top_k_counts_nan_as_the_largest(each_isa, name):
    x = np.array([-np.nan, 1, *[0] * 40, np.inf, -np.inf, np.nan], TYPES[name])
    for largest, expected in enumerate([[43, 2, 3], [0, 44, 42]]):
        body = f"y, places = TopK<largest={largest}>(x, k)"
        assert load(f"({name}[n] x) => (int64[] places)", body, k=[3])(x).tolist() == expected


def scattered(x, key, updates, reduction):
    result = x.astype(float)
    if reduction == "none":
        result[key] = updates
    else:
        {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction].at(
            result, key, updates
        )
    return result


@pytest.mark.parametrize("name", ["float", "double", "int32"])
@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters(each_isa, name, reduction):
    signature, rng = f"({name}[] x, int64[] i, {name}[] u) => ({name}[] y)", np.random.default_rng(0)
    x = rng.integers(-9, 9, (4, 5, 19)).astype(TYPES[name])
    model = load(signature, f'y = ScatterElements<axis=1, reduction="{reduction}">(x, i, u)')
    for shape in [(4, 7, 19), (3, 2, 6), (4, 0, 19)]:
        places, updates = rng.integers(-5, 5, shape), rng.integers(-3, 3, shape).astype(x.dtype)
        key = np.arange(shape[0])[:, None, None], places, np.arange(shape[2])
        assert np.array_equal(model(x, places, updates), scattered(x, key, updates, reduction))
    model = load(signature, f'y = ScatterND<reduction="{reduction}">(x, i, u)')
    for shape in [(9, 1), (2, 6, 2), (30, 3), (3,), (0, 2)]:
        places = rng.integers(-4, 4, shape)
        updates = rng.integers(-3, 3, shape[:-1] + x.shape[shape[-1] :]).astype(x.dtype)
        expected = scattered(x, tuple(np.moveaxis(places, -1, 0)), updates, reduction)
        assert np.array_equal(model(x, places, updates), expected)


def test_sums_of_a_scatter_do_not_follow_the_threads():
    model = load(
        "(float[] x, int64[] i, float[] u) => (float[] y)", 'y = ScatterND<reduction="add">(x, i, u)'
    )
    inputs = normal((7, 300)), np.arange(900)[:, None] % 7, normal((900, 300))
    assert_within(
        on_one_and_many_threads(model, *inputs), scattered(inputs[0], inputs[1][:, 0], inputs[2], "add"), 1e-4
    )


@pytest.mark.parametrize("bad", [5, -6, 2**40])
@pytest.mark.parametrize(
    ("call", "indices", "updates"),
    [
        ("ScatterElements(x, i, u)", (1, 5), (1, 5)),
        ("ScatterElements(x, i, u)", (1, 2), (1, 2)),
        ("ScatterND(x, i, u)", (2, 1), (2, 5)),
        ("ScatterND(x, i, u)", (3, 2), (3,)),
        ("TensorScatter<axis=1>(x, u, i)", (5,), (5, 1)),
        ("GatherND<batch_dims=1>(x, i)", (5, 1), ()),
        ("NegativeLogLikelihoodLoss(x, i)", (5,), ()),
        ("RoiAlign(images, u, i)", (2,), (2, 4)),
    ],
)
def test_an_index_out_of_range(call, indices, updates, bad):
    model = load(
        "(float[5, 5] x, int64[] i, float[] u) => (float[] y)", f"y = {call}", 24, images=normal((5, 1, 2, 2))
    )
    places = np.zeros(indices, np.int64)
    places.flat[-1] = bad
    with pytest.raises(IndexError, match="out of range"):
        model(normal((5, 5)), places, np.ones(updates, np.float32))


def tents(places, length):
    """The weight of each pixel in a linear sample, with zeros all around."""
    return np.maximum(1 - abs(places[..., None].astype(float) - np.arange(length)), 0)


@pytest.mark.parametrize("name", ["float", "double"])
def test_grid_sample_of_any_size_takes_one_plan(each_isa, prepared, name):
    model = load(
        f"({name}[n, c, h, w] x, {name}[n, a, b, 2] grid) => ({name}[] y)", "y = GridSample(x, grid)", 20
    )
    for shape, size in [((2, 19, 5, 8), (60, 70)), ((1, 3, 9, 1), (2, 1)), ((3, 1, 4, 4), (5, 3))]:
        x, grid = normal(shape).astype(TYPES[name]), normal((shape[0], *size, 2)).astype(TYPES[name])
        rows, columns = (
            tents(((grid[..., 1 - axis] + 1) * n - 1) / 2, n) for axis, n in enumerate(shape[2:])
        )
        expected = np.einsum("nchw,nabh,nabw->ncab", x, rows, columns, optimize=True)
        assert_within(on_one_and_many_threads(model, x, grid), expected, 1e-5)
    assert len(prepared) == 1


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("size", [(1, 1), (3, 4)])
def test_wild_coordinates_read_nothing_but_the_image(mode, padding, size):
    wild = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 3e9, -77.7])
    grid = np.stack(np.meshgrid(wild, wild), -1)[None]
    for aligned in (0, 1):
        body = f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={aligned}>(x, grid)'
        y = load("(float[] x, float[] grid) => (float[] y)", body, 20)(
            np.ones((1, 2, *size), np.float32), grid
        )
        assert np.all((abs(y - 1) < 1e-5) | ((y == 0) & (padding == "zeros")))


def test_roi_align(each_isa):
    body = "y = RoiAlign<output_height=2, output_width=2, sampling_ratio=2>(x, boxes, images)"
    model = load("(float[] x, float[n, 4] boxes, int64[n] images) => (float[] y)", body)
    x, images = normal((2, 19, 9, 9)), np.arange(300) % 2
    boxes = np.sort(np.random.default_rng(0).uniform(0.5, 8.5, (300, 2, 2)), 1).astype(np.float32)
    places = boxes[:, 0, :, None] - 0.5 + np.diff(boxes, axis=1).mT * (np.arange(4) + 0.5) / 4
    weights = tents(places, 9).reshape(300, 2, 2, 2, 9).mean(3)
    expected = np.einsum("nchw,nah,nbw->ncab", x[images], weights[:, 1], weights[:, 0], optimize=True)
    assert_within(on_one_and_many_threads(model, x, boxes.reshape(-1, 4), images), expected, 1e-5)


def test_boxes_of_any_size_take_little_time():
    model = load(
        "(float[] x, float[n, 4] boxes, int64[n] images) => (float[] y)", "y = RoiAlign(x, boxes, images)"
    )
    boxes = np.float32([[-far, -far, far, far] for far in (1e9, 1e30, np.inf, np.nan, -5)])
    assert abs(model(normal((1, 2, 5, 5)), boxes, np.zeros(5, np.int64))).max() < 1e-9


def test_a_count_of_boxes_that_is_no_integer_is_named():
    signature = "(float[1, 5, 4] boxes, float[1, 1, 5] scores) => (int64[] y)"
    with pytest.raises(ValueError, match="max_output_boxes_per_class must be an integer"):
        load(signature, "y = NonMaxSuppression(boxes, scores, most)", most=np.float64([3]))(
            normal((1, 5, 4)), normal((1, 1, 5))
        )


def test_non_max_suppression(each_isa, prepared):
    body = "y = NonMaxSuppression(boxes, scores, most, overlap, lowest)"
    numbers = {"most": [2**63 - 1], "overlap": np.float32([0.2]), "lowest": np.float32([0])}
    model = load("(float[1, n, 4] boxes, float[1, c, n] scores) => (int64[] y)", body, **numbers)
    for count in (200, 7, 61):
        corners, scores, expected = 3 * normal((count, 2)), normal((3, count)).round(1), []
        shared = np.maximum(2 - abs(corners[:, None].astype(float) - corners), 0).prod(-1)
        for number, row in enumerate(scores):
            kept = []
            for box in np.argsort(-row, stable=True):
                kept += [box] * int(row[box] > 0 and np.all((shared / (8 - shared))[box, kept] <= 0.2))
            expected += [[0, number, box] for box in kept]
        boxes = np.hstack([corners + 2, corners])[None]
        assert model(boxes, scores[None]).tolist() == expected
    assert (
        len(prepared) == 2 and model.explain({"boxes": boxes, "scores": scores[None]}).count("suppress") == 1
    )
    assert model(boxes, -abs(scores[None])).shape == model(boxes[:, :0], scores[None, :, :0]).shape == (0, 3)


def test_lengths_that_depend_on_the_values(prepared):
    body = """distinct, firsts, inverse, counts = Unique<sorted=0>(x)
        many = Greater(counts, one) y = Compress(distinct, many)"""
    model = load("(int64[n] x) => (int64[] y)", body, one=1)
    for x, expected in [([5, 2, 5, 1, 2, 9], [5, 2]), ([3, 8, 8, 7, 7, 1, 1], [8, 7, 1])]:
        assert model(np.array(x)).tolist() == expected
    assert len(prepared) == 3 and model(np.array([4])).size == model(np.zeros(0, np.int64)).size == 0


def rotated(x, cos, sin, interleaved):
    pairs, y = cos.shape[-1], x.astype(float)
    a, b = np.arange(2 * pairs).reshape(pairs, 2).T if interleaved else np.arange(2 * pairs).reshape(2, pairs)
    turned = (y[..., a] + 1j * y[..., b]) * (cos.astype(float) + 1j * sin)[:, None]
    y[..., a], y[..., b] = turned.real, turned.imag
    return y


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("name", "pairs", "size"), [("float", 1, 2), ("float", 19, 59), ("double", 16, 32), ("float16", 5, 12)]
)
def test_rotary_embedding_takes_heads_in_any_order(each_isa, interleaved, name, pairs, size):
    model = load(
        f"({name}[n,3,t,{size}] x, {name}[n,t,{pairs}] cos, {name}[n,t,{pairs}] sin) => ({name}[] y)",
        f"y = RotaryEmbedding<interleaved={interleaved}, rotary_embedding_dim={2 * pairs}>(x, cos, sin)",
        opset=23,
    )
    for batch, tokens in [(2, 401), (1, 1), (2, 0)]:
        x, angles = normal((batch, 3, tokens, size)).astype(TYPES[name]), normal((batch, tokens, pairs))
        cos, sin = (turn(angles).astype(x.dtype) for turn in (np.cos, np.sin))
        for given in (x, x.swapaxes(1, 2).copy().swapaxes(1, 2), np.asfortranarray(x)):
            y = on_one_and_many_threads(model, given, cos, np.asfortranarray(sin))
            assert y.dtype == x.dtype
            assert_within(y, rotated(x, cos, sin, interleaved), 8 * np.finfo(x.dtype).eps)


@pytest.mark.parametrize(
    ("name", "body", "most"),
    [
        ("int64[1,3]", "y = RotaryEmbedding<num_heads=1>(x, table, table, given)", 4),
        ("int64[3]", "y = ReverseSequence(x, given)", 1),
        ("int32[3]", "y = GRU<hidden_size=2>(x, w, w, , given)", 1),
    ],
)
def test_positions_and_lengths_do_not_count_from_the_end(name, body, most):
    weights = {"table": normal((5, 1)), "w": normal((1, 6, 2))}
    model = load(f"(float[t,3,2] x, {name} given) => (float[] y)", body, opset=23, **weights)
    x, shape = normal((1, 3, 2)), model.get_inputs()[1].shape
    assert np.isfinite(model(x, np.full(shape, most).tolist())).all()
    for wrong in (-1, most + 1):
        with pytest.raises(IndexError, match="out of range"):
            model(x, np.full(shape, wrong).tolist())
