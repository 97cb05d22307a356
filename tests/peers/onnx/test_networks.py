"""Whole models, as PyTorch exports them, against ONNX Runtime."""

import numpy as np
import pytest
import torch
from arrays import normal
from huggingface_hub import hf_hub_download
from onnx_files import model_of
from onnx_peers import checked_against_runtime, export
from plans import example, steps
from torch import nn
from torch_networks import twin

each_exporter = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


@each_exporter
def test_resnet18(tmp_path, dynamo):
    resnet = example("resnet18")
    x = normal((2, 3, 224, 224))
    path = export(twin(resnet.ResNet18(resnet.load_weights())), x, tmp_path / "m.onnx", dynamo, (0, 2, 3))
    found = steps(checked_against_runtime(path, {"x": x}, {"x": normal((1, 3, 97, 130))}))
    assert found.count("conv2d") == 20 and len(found) == 23


@each_exporter
def test_unet(tmp_path, dynamo):
    x = normal((2, 16, 64, 48))
    path = export(twin(example("unet").seeded_unet()), x, tmp_path / "m.onnx", dynamo, (0, 2, 3))
    text = checked_against_runtime(path, {"x": x}, {"x": normal((1, 16, 336, 256))})
    assert set(steps(text)) == {"conv2d", "resize", "concatenate", "mean"}


def test_minilm():
    rng = np.random.default_rng(0)
    feeds = [
        {
            "input_ids": rng.integers(30000, size=shape),
            "attention_mask": np.int64(np.arange(shape[1]) < rng.integers(3, shape[1], (shape[0], 1))),
            "token_type_ids": np.zeros(shape, np.int64),
        }
        for shape in ((3, 11), (1, 128))
    ]
    text = checked_against_runtime(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), *feeds)
    assert sum(step.endswith("layer_norm") for step in steps(text)) == 13
    assert text.count("activation=gelu") == 6 and "#" not in text


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 5, 2, bidirectional=True, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


class Encoder(nn.TransformerEncoderLayer):
    def forward(self, x):
        return super().forward(x)


IMAGE, ROWS = (2, 8, 11, 10), (2, 8, 6)
MODULES = {
    "layer_norm": (lambda: nn.LayerNorm([11, 10]), IMAGE),
    "group_norm": (lambda: nn.Sequential(nn.GroupNorm(4, 8), nn.SiLU()), IMAGE),
    "instance_norm": (lambda: nn.InstanceNorm1d(8, affine=True), ROWS),
    "rms_norm": (lambda: nn.RMSNorm(6), ROWS),
    "gelu": (nn.GELU, ROWS),
    "conv1d": (lambda: nn.Sequential(nn.Conv1d(8, 4, 4, padding="same"), nn.PReLU(4), nn.MaxPool1d(2)), ROWS),
    "transposed": (
        lambda: nn.Sequential(
            nn.ConvTranspose2d(8, 16, (4, 3), 2, 1, (0, 1), 2),
            nn.ELU(),
            nn.ConvTranspose2d(16, 3, 2, 3, dilation=2),
        ),
        IMAGE,
    ),
    "shuffle": (
        lambda: nn.Sequential(nn.ReflectionPad2d(2), nn.PixelShuffle(2), nn.Hardswish(), nn.ReLU6()),
        IMAGE,
    ),
    "upsample": (
        lambda: nn.Sequential(
            nn.Upsample(scale_factor=1.5), nn.Upsample((7, 31), mode="bilinear"), nn.AvgPool2d(3, 2, 1)
        ),
        IMAGE,
    ),
    "encoder": (lambda: Encoder(6, 2, 16, activation="gelu", batch_first=True), ROWS),
    "lstm": (Recurrent, ROWS),
}


@pytest.mark.parametrize(("dynamo", "opset"), [(False, 11), (False, 14), (False, 20), (True, 18), (True, 23)])
@pytest.mark.parametrize("name", MODULES)
def test_a_layer_in_each_form_that_pytorch_exports(tmp_path, name, dynamo, opset):
    if (name, opset) == ("encoder", 11) or (name, dynamo) == ("rms_norm", False):
        pytest.skip("PyTorch cannot export it")
    torch.manual_seed(0)
    module, x = MODULES[name][0](), normal(MODULES[name][1])
    for parameter in module.parameters():
        parameter.data.uniform_(-0.5, 0.5)
    text = checked_against_runtime(
        export(module, x, tmp_path / "m.onnx", dynamo, opset_version=opset), {"x": x}
    )
    if name.endswith(("norm", "gelu")):
        assert steps(text) == [name], text


@pytest.mark.parametrize(
    "mode", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"]
)
@pytest.mark.parametrize("rounding", [None, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_resize_in_each_mode(mode, rounding):
    kind = f'mode="nearest", nearest_mode="{rounding}"' if rounding else 'mode="linear"'
    call = f'y = Resize<{kind}, coordinate_transformation_mode="{mode}">'
    x = normal((1, 2, 6, 8))
    by_size = model_of("(float[1,2,6,8] x, int64[4] s) => (float[] y)", f'{call}(x, "", "", s)', 19)
    checked_against_runtime(
        by_size, *({"x": x, "s": np.array([1, 2, *size])} for size in ((12, 16), (1, 5), (17, 8), (3, 24)))
    )
    by_scale = model_of("(float[1,2,6,8] x, float[4] s) => (float[] y)", f'{call}(x, "", s)', 19)
    scales = [(2, 0.5), (1.5, 41), (0.7, 1.3)]
    checked_against_runtime(by_scale, *({"x": x, "s": np.float32([1, 1, *scale])} for scale in scales))


@pytest.mark.parametrize(
    "padding", ["pads=[0, 2, 1, 0]", 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"', 'auto_pad="VALID"']
)
@pytest.mark.parametrize("strides", [[1, 1], [2, 3]], ids=str)
@pytest.mark.parametrize(
    "call",
    [
        "Conv<{}>(x, w)",
        "ConvTranspose<{}>(x, w)",
        "MaxPool<{}>(x)",
        "AveragePool<count_include_pad=1, {}>(x)",
    ],
)
def test_uneven_padding(call, strides, padding):
    for size in ([3, 3], [2, 4]):
        body = call.format(f"kernel_shape={size}, strides={strides}, {padding}")
        model = model_of("(float[n,c,h,v] x) => (float[] y)", f"y = {body}", w=normal((24, 24, *size)) / 9)
        checked_against_runtime(model, {"x": normal((2, 24, 13, 14))})


def test_logic_and_sequences_of_different_lengths():
    body = """y, h, c = LSTM<hidden_size=3, direction="bidirectional", clip=0.9>(x, w, r, "", n)
        a = Less(x, zero) b = Greater(x, half) d = Or(a, b) e = Not(d) f = Xor(e, a) z = And(f, e)"""
    signature = "(float[5,2,4] x, int32[2] n) => (float[] y, float[] h, float[] c, bool[] z)"
    weights = {
        "w": normal((2, 12, 4)),
        "r": normal((2, 12, 3)),
        "zero": np.float32(0),
        "half": np.float32(0.5),
    }
    checked_against_runtime(
        model_of(signature, body, **weights), {"x": normal((5, 2, 4)), "n": np.int32([2, 5])}
    )
