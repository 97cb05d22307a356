"""Rare but valid uses of operators, indices out of range, and small files that ask for endless work."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from arrays import assert_same_bits, assert_within, normal
from onnx_files import load, model_of

import fastnorm.onnx


@pytest.fixture(params=["input", "constant"])
def run(request):
    """Runs a graph on named arrays: as its inputs, and as weights, which are folded."""

    def run(body, opset=18, **arrays):
        arrays = {name: np.asarray(values) for name, values in arrays.items()}
        feed = arrays if request.param == "input" else {}
        model = model_of("() => (float[] y)", body, opset, **({} if feed else arrays))
        for name, array in feed.items():
            code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, None))
        return fastnorm.onnx.load(model.SerializeToString()).run(None, feed)[0]

    return run


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_a_bound_that_clip_lacks_is_the_largest_number(run, dtype):
    x, largest = np.array([np.inf, -np.inf, 1], dtype), ml_dtypes.finfo(dtype).max
    assert_same_bits(run("y = Clip(x, b)", x=x, b=dtype(0)), np.array([largest, 0, 1], dtype))
    assert_same_bits(run("y = Clip(x, , b)", x=x, b=dtype(0)), np.array([0, -largest, 0], dtype))


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("L2", np.int32([50000, 50000]), 70710),
        ("L2", np.int64([3 << 32, 4 << 32]), 5 << 32),
        ("L2", np.int32([2e9, 2e9]), 2**31 - 1),
        ("LogSum", np.int64([2**62, 2**62]), 43),
        ("Sum", np.int32([2e9, 2e9, -2e9]), 2e9),
        ("Sum", np.int32([-2e9, -2e9]), -(2**31)),
        ("Sum", np.uint32([3e9, 3e9]), 2**32 - 1),
        ("L1", np.int32([-(2**31)]), 2**31 - 1),
        ("L1", np.int64([-(2**60), 1]), 2**60 + 1),
        ("SumSquare", np.int32([50000, 50000]), 2**31 - 1),
        ("Prod", np.int64([-(2**32), 2**32]), -(2**63)),
        ("Prod", np.int64([2**60 + 1, 2]), 2**61 + 2),
    ],
)
def test_integer_reductions_do_not_wrap(run, name, x, expected):
    assert_same_bits(run(f"y = Reduce{name}(x)", x=x), np.array([expected], x.dtype))


@pytest.mark.parametrize("step", [-(2**63), 1 - 2**63, 2**63 - 1])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_slice_with_the_ends_of_int64(run, step, dtype):
    x, end = np.arange(12, dtype=dtype).reshape(4, 3), -(2**63) if step < 0 else 2**63 - 1
    assert_same_bits(run("y = Slice(x, s, e, a, t)", x=x, s=[2], e=[end], a=[0], t=[step]), x[2:3])


@pytest.mark.parametrize("stash_type", [0, 1, 10, 11, 16])
@pytest.mark.parametrize(
    "norm",
    [
        "LayerNormalization<",
        "RMSNormalization<",
        "SimplifiedLayerNormalization<",
        "GroupNormalization<num_groups=1,",
    ],
)
def test_a_norm_takes_any_stash_type(run, norm, stash_type):
    bias = ", b" * norm.startswith("Group")
    arrays = {"x": np.float32([[[3], [-3]]]), "s": np.float32([2, 2]), "b": np.float32([0, 0])}
    arrays["x"] = arrays["x"] if bias else arrays["x"][..., 0]
    y = run(f"y = {norm}stash_type={stash_type}>(x, s{bias})", 23, **arrays)
    assert y.dtype == np.float32
    assert_within(y.ravel(), np.float64([2, -2]), 1e-5)


@pytest.mark.parametrize("junk", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("queries", [1, 20])
def test_attention_does_not_read_the_slots_that_are_not_filled(run, junk, queries):
    q, (k, v), filled = normal((3, 4, queries, 8)), normal((2, 3, 2, 40, 8)), [0, 7, 33]
    expected = np.zeros(q.shape)
    for row, count in enumerate(filled):
        keys, values = (array[row, :, :count].repeat(2, 0).astype(float) for array in (k, v))
        weights = np.exp(q[row] @ keys.swapaxes(1, 2) / 8**0.5)
        expected[row] = weights / weights.sum(-1, keepdims=True) @ values
        k[row, :, count:] = v[row, :, count:] = junk
    assert_within(run("y = Attention(q, k, v, , , , n)", 24, q=q, k=k, v=v, n=filled), expected, 1e-5)


@pytest.mark.parametrize(
    ("base", "exponent", "expected"),
    [
        (np.float16([-1, -1]), [2049, 2050], [-1, 1]),
        (np.float16([-1]), 2049, [-1]),
        (np.array([-1], ml_dtypes.bfloat16), np.int32(257), [-1]),
        (np.float32([-1, -0.0]), [2**24 + 1, -3], [-1, -np.inf]),
        (np.float64([-1, -2]), [2**62 + 1, -1], [-1, -0.5]),
        (np.float16([-1, 1024]), np.float32([2049, 1.0004]), [-1, 1027]),
        ([2, 1, -1, -1], [-1, -2, -3, -4], [0, 1, -1, 1]),
        ([3], np.uint64([39]), [3**39]),
        (np.int32([-1, -3]), [2**40 + 1, 3], [-1, -27]),
        (np.int32([9, 2]), np.float16([0.5, -1]), [3, 0]),
    ],
)
def test_pow_of_mixed_types(run, base, exponent, expected):
    assert_same_bits(run("y = Pow(a, b)", a=base, b=exponent), np.array(expected, np.asarray(base).dtype))


@pytest.mark.parametrize("shape", [(5,), (5, 3), (2, 3, 4), (1, 3)])
@pytest.mark.parametrize(("epsilon", "training"), [(0.0, 0), (0.5, 0), (0.0, 1), (0.5, 1)])
def test_batch_norm_without_epsilon_or_channels(run, shape, epsilon, training):
    x = normal(shape)
    s, b, m, v = abs(normal((4, *(shape[1:2] or [1])))) + 0.5
    outputs = "y, p, q" if training else "y"
    call = f"{outputs} = BatchNormalization<epsilon={epsilon}, training_mode={training}>(x, s, b, m, v)"
    found = run(call, x=x, s=s, b=b, m=m, v=v)
    x = np.moveaxis(x.astype(float), 1, -1) if x.ndim > 1 else x.astype(float)[:, None]
    m, v = (x.reshape(-1, len(s)).mean(0), x.reshape(-1, len(s)).var(0)) if training else (m, v)
    with np.errstate(invalid="ignore"):
        expected = (x - m) / np.sqrt(v + epsilon) * s + b
    assert_within(found, np.moveaxis(expected, -1, 1).reshape(shape), 1e-5)


@pytest.mark.parametrize("operator", ["InstanceNormalization", "GroupNormalization<num_groups=2>"])
def test_a_norm_of_an_empty_plane(run, operator):
    assert run(f"y = {operator}(x, s, s)", 21, x=normal((1, 2, 0)), s=normal((2,))).shape == (1, 2, 0)


def test_pad_of_no_axes(run):
    x, nothing = normal((2, 3)), np.int64([])
    assert_same_bits(run('y = Pad(x, p, "", a)', x=x, p=nothing, a=nothing), x)


def test_resize_to_nothing(run):
    x = normal((1, 1, 2, 3))
    assert run('y = Resize(x, "", "", s)', x=x, s=[1, 1, 0, 5]).shape == (1, 1, 0, 5)
    assert run('y = Resize<mode="linear">(x, "", s)', x=x, s=np.float32([1, 1, 2, 0.25])).shape == (
        1,
        1,
        4,
        0,
    )
    assert run('y = Resize(x, "", s)', x=x[:, :, :0], s=np.float32([1, 1, 2, 2])).shape == (1, 1, 0, 6)
    with pytest.raises(ValueError, match="empty axis"):
        run('y = Resize(x, "", "", s)', x=x[:, :, :0], s=[1, 1, 2, 2])


@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_align_corners_by_a_scale(run, mode):
    call = f'y = Resize<mode="{mode}", coordinate_transformation_mode="align_corners">(x, "", s)'
    assert_same_bits(run(call, x=np.arange(7, dtype="f4"), s=np.float32([0.5])), np.float32([0, 3, 6]))


@pytest.mark.parametrize(("operator", "expected"), [("AveragePool", 2), ("MaxPool", 3)])
def test_a_window_that_overhangs_by_less_than_a_stride(run, operator, expected):
    column = np.float32([1, 2, 3]).reshape(1, 1, 3, 1)
    found = run(f"y = {operator}<kernel_shape=[3,2], strides=[3,2]>(x)", x=column)
    assert_same_bits(found, np.full((1, 1, 1, 1), expected, "f4"))
    assert run(f"y = {operator}<kernel_shape=[3,2]>(x)", x=column).shape == (1, 1, 1, 0)


def test_defaults_may_be_spelled_out(run):
    opset, x = onnx.defs.onnx_opset_version(), normal((1, 2, 4, 4))
    for operator, required, inputs in (
        ("Attention", [], "x, x, x"),
        ("SpaceToDepth", ["blocksize=2"], "x"),
        ("AveragePool", ["kernel_shape=[2,2]"], "x"),
    ):
        defaults = [
            f"{name}={value!r}".replace("b'", '"').replace("'", '"')
            for name, attribute in onnx.defs.get_schema(operator, opset).attributes.items()
            if (value := onnx.helper.get_attribute_value(attribute.default_value)) is not None
        ]
        found = run(f"y = {operator}<{', '.join(required + defaults)}>({inputs})", opset, x=x)
        plain = f"<{required[0]}>" if required else ""
        assert_same_bits(found, run(f"y = {operator}{plain}({inputs})", opset, x=x))


@pytest.mark.parametrize("index", [3, -4, 2**40])
@pytest.mark.parametrize(
    ("call", "shape"),
    [
        ("Gather(a, i)", ()),
        ("Gather<axis=1>(a, i)", (2,)),
        ("GatherElements(a, i)", (1, 3)),
        ("GatherND(a, i)", (1, 2)),
        ("ScatterND(a, i, u)", (1, 2)),
    ],
)
def test_an_index_out_of_range_names_its_node(run, call, shape, index):
    with pytest.raises(ValueError, match=rf"(Gather|Scatter)\w* node 'b': index {index} ") as caught:
        run(f"a = Relu(x) b = {call} y = Neg(b)", x=normal((3, 3)), i=np.full(shape, index), u=normal((1,)))
    assert isinstance(caught.value, IndexError)


@pytest.mark.parametrize(
    ("call", "indices"),
    [
        ("Gather", [True, False]),
        ("Gather", 1.5),
        ("GatherElements", [0]),
        ("GatherND", [0, 0, 0]),
        ("GatherND", 0),
    ],
)
def test_indices_of_the_wrong_kind(run, call, indices):
    with pytest.raises(ValueError, match=f"{call} node 'y': indices"):
        run(f"y = {call}(x, i)", x=normal((2, 2)), i=indices)


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y, z = Split<num_outputs=1000000000>(x)", [1]),
        ("c = ConstantOfShape<value = int64[1] {0}>(s) y, z = Split(x, c)", [10**8]),
        ("c = ConstantOfShape<value = int64[1] {1}>(s) y = Reshape(x, c)", [10**8]),
    ],
)
def test_endless_work_is_refused(run, body, shape):
    with pytest.raises(ValueError, match=r"node 'y.*(not supported|num_outputs)"):
        run(body, x=normal((1, 4, 1)), s=shape)


@pytest.mark.parametrize(
    "call",
    [
        "GatherElements<axis=0>(c, i)",
        'Pad<mode="edge">(c, p)',
        'Pad<mode="reflect">(c, p)',
        'Resize(c, "", k)',
        "Trilu(c)",
        "Attention<is_causal=1>(c, c, c)",
    ],
)
def test_long_axes_of_an_empty_array_cost_nothing(run, call):
    body = f"c = ConstantOfShape(s) i = Cast<to=7>(c) y = {call}"
    assert not run(body, 23, s=[0, 1, 10**12, 1], p=[0, 0, 1, 0] * 2, k=np.float32([1, 1, 1, 2])).size


def test_a_long_sequence_of_an_empty_batch_costs_nothing(run):
    body = "c = ConstantOfShape(s) y = LSTM<hidden_size=1>(c, x, x)"
    assert run(body, x=normal((1, 4, 1)), s=[10**12, 0, 1]).shape == (10**12, 1, 0, 1)


def test_a_symmetric_resize_meets_whole_coordinates(run):
    body = 'y = Resize<coordinate_transformation_mode="half_pixel_symmetric", nearest_mode="ceil">(x, , s)'
    assert run(body, 19, x=np.float32([0, 1, 2]), s=np.float32([1.5])).tolist() == [0, 1, 2, 2]


@pytest.mark.parametrize("step", [-1, 1 - 2**63])
def test_a_backward_slice_to_the_lowest_end_that_is_fed(step):
    inputs = "float[n] x, int64[1] start, int64[1] end, int64[1] step"
    model = load(f"({inputs}) => (float[] y)", "y = Slice(x, start, end, , step)")
    x = np.float32([1, 2, 3])
    assert model(x, *np.int64([[-1], [-(2**63)], [step]])).tolist() == x[::step].tolist()
