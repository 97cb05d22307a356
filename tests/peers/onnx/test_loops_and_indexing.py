"""Recurrences, loops, sampling and suppression agree with ONNX Runtime, also as PyTorch exports them."""

import itertools

import numpy as np
import pytest
import torch
from arrays import normal
from onnx_files import model_of
from onnx_peers import checked_against_runtime, export
from torch import nn
from torch.nn import functional


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.rnn = nn.GRU(6, 5, 2, bidirectional=True), nn.RNN(10, 4, nonlinearity="relu")

    def forward(self, x):
        y, hidden = self.gru(x)
        return self.rnn(y)[0], hidden


class Appending(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(6, 6)

    def forward(self, x):
        hidden, seen, rows = x[0], [], x.unbind(0)
        for time in range(x.size(0)):
            hidden = torch.tanh(self.mix(hidden) + rows[time])
            seen.append(hidden)
        return torch.stack(seen, 1), torch.cat(seen, -1), seen[-1]


class Growing(nn.Module):
    def forward(self, x):
        while x.abs().sum() < 500:
            x = torch.cat([x, 2 * x[-1:]])
        return x


class Picking(nn.Module):
    def forward(self, x):
        values, places = x.topk(3)
        sums = torch.zeros_like(x).scatter_add(2, places, values)
        return sums, places, x.sort(0, descending=True)[0], functional.one_hot(places, 6), x.atan()


class Warping(nn.Module):
    def forward(self, x):
        grid = functional.affine_grid(x[:, :, :3], [x.size(0), 1, 5, 7], align_corners=False)
        return functional.grid_sample(x[:, None], grid, padding_mode="border", align_corners=False)


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.stft(x.flatten(1), 8, 2, window=torch.hann_window(8), return_complex=False)


@pytest.mark.parametrize("kind", [Recurrent, Appending, Growing, Picking, Warping, Spectrum])
def test_exports(kind, tmp_path):
    torch.manual_seed(0)
    module = torch.jit.script(kind()) if kind in (Appending, Growing) else kind()
    feeds = [{"x": normal((length, 2, 6))} for length in (4, 1, 9)]
    path = export(module, feeds[0]["x"], tmp_path / "m.onnx", free_axes=[0], opset_version=20)
    checked_against_runtime(path, *feeds)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("operator", "gates", "names", "options"),
    [
        ("GRU", 3, [], "linear_before_reset=1, clip=0.7,"),
        ("GRU", 3, ["HardSigmoid", "Softsign"], "activation_alpha=[0.3, 0.1], activation_beta=[0.4, 0.6],"),
        ("RNN", 1, ["ScaledTanh"], "activation_alpha=[0.3, 2.0], activation_beta=[0.4, 0.6],"),
        ("LSTM", 4, [], "input_forget=1,"),
        ("LSTM", 4, ["Sigmoid", "LeakyRelu", "Elu"], "activation_alpha=[0.3, 0.1, 0.5, 0.2],"),
    ],
)
def test_recurrent_options(direction, operator, gates, names, options):
    ways = 1 + (direction == "bidirectional")
    if operator == "RNN" and ways == 1:
        options = "activation_alpha=[0.3], activation_beta=[0.4],"
    options += f"activations={names * ways},".replace("'", '"') * bool(names)
    body = f'y, last = {operator}<{options} direction="{direction}", hidden_size=5>(x, w, r, b, lengths, h)'
    shapes = {"w": (5 * gates, 4), "r": (5 * gates, 5), "b": (10 * gates,), "h": (3, 5)}
    weights = {name: normal((ways, *shape)) / 2 for name, shape in shapes.items()}
    model = model_of("(float[t, 3, 4] x, int32[3] lengths) => (float[] y, float[] last)", body, **weights)
    feeds = ({"x": normal((time, 3, 4)), "lengths": np.int32([time, 1, 2])} for time in (2, 7))
    assert "NumPy" not in checked_against_runtime(model, *feeds)


@pytest.mark.parametrize("rank", [2, 3])
def test_grid_sample(rank):
    modes = ["linear", "nearest", "cubic"][: 5 - rank]
    for mode, padding, aligned in itertools.product(modes, ["zeros", "border", "reflection"], [0, 1]):
        body = f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={aligned}>(x, grid)'
        feeds = (
            {"x": normal((2, channels, *size[:rank])), "grid": 2 * normal((2, *(6, 7, 3)[:rank], rank))}
            for channels, size in [(1, (4, 5, 2)), (19, (9, 2, 3))]
        )
        checked_against_runtime(model_of("(float[] x, float[] grid) => (float[] y)", body, 20), *feeds)


def boxes(*shape):
    return np.concatenate(
        [corners := 6 * normal((*shape, 2)), corners + 9 * abs(normal((*shape, 2), seed=1))], -1
    )


def test_roi_align():
    for mode, samples, corner in itertools.product(
        ["avg", "max"], [0, 1, 3], ["half_pixel", "output_half_pixel"]
    ):
        body = f"""y = RoiAlign<mode="{mode}", sampling_ratio={samples}, output_height=2, output_width=3,
            spatial_scale=0.5, coordinate_transformation_mode="{corner}">(x, boxes, images)"""
        model = model_of("(float[] x, float[n, 4] boxes, int64[n] images) => (float[] y)", body)
        feeds = (
            {"x": normal((2, 19, 7, 5)), "boxes": scale * boxes(count), "images": np.arange(count) % 2}
            for count, scale in [(30, 1), (0, 1), (20, 25)]
        )
        checked_against_runtime(model, *feeds)


def test_max_roi_pool():
    body = "y = MaxRoiPool<pooled_shape=[2, 3], spatial_scale=0.5>(x, boxes)"
    feed = {"x": normal((2, 3, 7, 9)), "boxes": np.insert(boxes(60), 0, np.arange(60) % 2, 1)}
    checked_against_runtime(model_of("(float[] x, float[n, 5] boxes) => (float[] y)", body), feed)


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("limits", ["most, overlap, lowest", "few, overlap", "most"])
def test_non_max_suppression(centred, limits):
    body = f"y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, {limits})"
    numbers = {"most": [2**63 - 1], "few": [3], "overlap": np.float32([0.3]), "lowest": np.float32([0.5])}
    model = model_of("(float[b, n, 4] boxes, float[b, c, n] scores) => (int64[] y)", body, **numbers)
    feeds = (
        {"boxes": boxes(2, count), "scores": normal((2, 3, count)).round(1)} for count in (1, 0, 300, 37)
    )
    checked_against_runtime(model, *feeds)


def test_deform_conv():
    body = """y = DeformConv<group=2, offset_group=3, pads=[1, 0, 2, 1], strides=[2, 1],
        dilations=[1, 2]>(x, w, o, b, m)"""
    model = model_of(
        "(float[n, 6, 7, 8] x, float[] o, float[] m) => (float[] y)",
        body,
        19,
        w=normal((4, 3, 3, 2)),
        b=normal((4,)),
    )
    feeds = (
        {"x": normal((n, 6, 7, 8)), "o": normal((n, 36, 4, 7)), "m": normal((n, 18, 4, 7))} for n in (2, 1)
    )
    checked_against_runtime(model, *feeds)


def test_attention_from_an_empty_cache_on():
    body = "y, keys, values = Attention<is_causal=1, q_num_heads=4, kv_num_heads=2>(q, k, v, , old_k, old_v)"
    signature = """(float[] q, float[] k, float[] v, float[] old_k, float[] old_v)
        => (float[] y, float[] keys, float[] values)"""
    feeds = (
        {name: normal((2, new, width), seed=name) for name, width in zip("qkv", (32, 16, 16))}
        | {name: normal((2, 2, old, 8), seed=name) for name in ("old_k", "old_v")}
        for old, new in [(0, 5), (5, 1), (6, 3)]
    )
    assert "attention" in checked_against_runtime(model_of(signature, body, 23), *feeds)


@pytest.mark.parametrize("mode", range(4))
def test_attention_shows_its_scores(mode):
    body = f"y, a, b, scores = Attention<softcap=1.5, qk_matmul_output_mode={mode}>(x, x, x, mask)"
    model = model_of("(float[] x, float[] mask) => (float[] y, float[] scores)", body, 23)
    checked_against_runtime(model, {"x": normal((2, 3, 5, 8)), "mask": normal((5, 5))})
