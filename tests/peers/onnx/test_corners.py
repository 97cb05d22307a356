"""Rare uses of operators, in which ONNX Runtime's answer is the one that a model was tested with."""

import numpy as np
import onnx
import onnxruntime
import pytest
from arrays import assert_within, normal
from onnx_files import model_of
from onnx_nodes import HEADS, WIDTH, Weight, checked, floats, ints
from onnx_peers import checked_against_runtime
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import fastnorm.onnx
from fastnorm.onnx.translations.table import TRANSLATIONS

IMAGE = normal((2, 2, 3, 4))


def model_for(body, opset, feed, **weights):
    model = model_of("() => ()", body, opset, **weights)
    model.graph.output.add(name="y")
    for name, array in feed.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, [None] * array.ndim))
    return model


def both(body, opset, feed, **weights):
    data = model_for(body, opset, feed, **weights).SerializeToString()
    return [kind(data).run(None, feed)[0] for kind in (fastnorm.onnx.load, onnxruntime.InferenceSession)]


def test_every_attribute_of_onnx_runtimes_own_operators_is_taken_at_its_default():
    schemas = {f"{schema.domain}.{schema.name}".lstrip("."): schema for schema in get_all_operator_schema()}
    own = [name for name in TRANSLATIONS if name in schemas and not onnx.defs.has(name)]
    assert "com.microsoft.MatMulNBits" in own and "ImageScaler" in own
    refused = []
    for name in own:
        for attribute in schemas[name].attributes.values():
            default = onnx.AttributeProto.FromString(attribute._default_value)
            if default.type:
                value = default.s.decode() if default.s else onnx.helper.get_attribute_value(default)
                refused += [
                    (name, problem)
                    for problem in TRANSLATIONS[name].unsupported({attribute.name: value}, [], 1)
                ]
            elif attribute.name not in TRANSLATIONS[name].attributes:
                refused.append((name, attribute.name))
    assert refused == []


@pytest.mark.parametrize(
    "node",
    [
        "Affine<alpha=2.0, beta=1.0>(x)",
        "Crop<border=[1, 0, 0, 1]>(x)",
        "Crop<border=[1, 1, 0, 0], scale=[1, 2]>(x)",
        "ImageScaler<scale=2.0, bias=[1.0, -3.0]>(x)",
        "MeanVarianceNormalization(x)",
        "MeanVarianceNormalization<across_channels=1>(x)",
        "MeanVarianceNormalization<normalize_variance=0>(x)",
        "ParametricSoftplus<alpha=2.0, beta=0.5>(x)",
        "Scale<scale=3.0>(x)",
        "ScaledTanh<alpha=2.0, beta=0.5>(x)",
        "ThresholdedRelu<alpha=0.5>(x)",
        "DynamicSlice(x, one, three, three)",
        "AveragePool<kernel_shape=[4, 2], strides=[2, 2], count_include_pad=1>(x)",
        'Upsample<mode="linear", scales=[1.0, 1.0, 1.2, 1.2]>(x)',
    ],
)
def test_old_files(node):
    feed = {"x": IMAGE}
    checked_against_runtime(model_for(f"y = {node}", 8, feed, one=[1], three=[3]), feed)


@pytest.mark.parametrize("types", ["ef", "fe", "fd", "df"])
def test_an_early_layer_norm_gives_the_type_of_its_scale(types):
    scale = np.array([1, 2, 3, 4 if types[1] == "e" else 1e5], types[1])
    found, expected = both("y = LayerNormalization(x, s, s)", 11, {"x": IMAGE.astype(types[0])}, s=scale)
    assert found.dtype == expected.dtype == scale.dtype
    assert_within(found, expected, scale * (4e-3 if types[1] == "e" else 1e-5))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_an_antialiased_resize_clips_bytes_after_each_axis(mode):
    x = np.uint8(normal((1, 3, 20, 30)) > 0) * np.uint8(255)
    found, expected = both(
        f'y = Resize<mode="{mode}", antialias=1>(x, , , s)', 18, {"x": x}, s=[1, 3, 17, 23]
    )
    assert abs(found.astype(int) - expected).max() <= 1 and (found != expected).mean() < 0.02


@pytest.mark.parametrize("node", ["IsInf(h)", "Mod<fmod=1>(h, k)", "Mod<fmod=1>(k, h)"])
def test_integers_cast_to_float16_are_rounded_for_an_operator_that_is_exact(node):
    feed = {"x": np.int32([160000, 2049, -70000])}
    np.testing.assert_array_equal(*both(f"h = Cast<to=10>(x) y = {node}", 20, feed, k=np.float16(4096)))


def test_a_fused_convolution_of_volumes():
    inputs = [floats(2, 3, 4, 5, 6), Weight(4, 3, 3, 3, 3), Weight(4), floats(2, 4, 4, 5, 6)]
    assert checked("FusedConv", inputs, activation="Relu", kernel_shape=[3] * 3, pads=[1] * 6)


@pytest.mark.parametrize("activation", ["ScaledTanh", "ParametricSoftplus"])
def test_a_fused_gemm_with_an_old_activation(activation):
    numbers = {"activation_alpha": 2.0, "activation_beta": 0.5}
    assert checked("FusedGemm", [floats(2, 3), Weight(3, 4)], activation=activation, **numbers)


def test_one_way_attention_with_more_keys_than_queries():
    inputs = [floats(2, tokens, WIDTH) for tokens in (3, 7, 7)]
    assert checked("MultiHeadAttention", inputs, num_heads=HEADS, unidirectional=1)


GROUPED = "y, a, b = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, qk_norm_epsilon=1e-6"


def test_grouped_attention_does_not_read_a_prompts_padding():
    k, v = floats(2, 2, 5, 8)
    k[0, 2:] = v[0, 2:] = np.nan
    feed = {"q": floats(2, 5, 16), "k": k, "v": v, "last": ints([1, 4]), "total": ints([5])}
    found, expected = both(f"{GROUPED}>(q, k, v, , , last, total)", 18, feed)
    assert np.isfinite(found).all()
    assert_within(found, expected, 1e-5)


def test_grouped_attention_reads_no_slot_past_a_sequence_and_no_key_before_its_window():
    keys, values = floats(2, 2, 1, 6, 8)
    keys[0, :, 4:] = values[0, :, 4:] = keys[:, :, 0] = np.nan
    feed = {"q": floats(2, 1, 16), "k": floats(2, 1, 8), "keys": keys, "values": values}
    feed |= {"last": ints([4, 6]), "total": ints([7])}
    found, expected = both(f"{GROUPED}, local_window_size=3>(q, k, k, keys, values, last, total)", 18, feed)
    assert np.isfinite(found).all()
    assert_within(found, expected, 1e-5)


def test_a_file_in_onnx_runtimes_own_format_is_named_as_such(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(model_for("y = Neg(x)", 18, {"x": IMAGE}).SerializeToString(), options)
    with pytest.raises(ValueError, match=r"own \.ort format"):
        fastnorm.onnx.load(tmp_path / "model.ort")
