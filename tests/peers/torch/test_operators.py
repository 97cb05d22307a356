"""Each translation against eager PyTorch, with nothing left to fall back."""

import math

import pytest
import torch
from torch.nn import functional as F
from torch_backend import assert_alike, assert_runs_whole, compiled

UNARY = """abs ceil cos exp expm1 floor log log1p log2 log10 reciprocal sin sqrt rsqrt tanh trunc neg round
    erf sigmoid sign isnan isinf logical_not square""".split()
ACTIVATIONS = """relu relu6 silu gelu leaky_relu hardswish hardsigmoid hardtanh elu selu celu mish softplus
    softsign logsigmoid glu normalize""".split()
BINARY = "add sub rsub mul div eq ne lt le gt ge".split()


def test_functions_of_one_tensor():
    def every(x):
        activated = [getattr(F, name)(x[1:]) for name in ACTIVATIONS]
        powers = [x**power for power in (2, 3, 0.5, -0.5, -1, 1.5)]
        others = F.gelu(x[1:], approximate="tanh"), 2**x, x.clamp(-1, 2), x.clamp(max=0), x.nan_to_num()
        return activated, powers, others, [getattr(torch, name)(x) for name in UNARY]

    x = 3 * torch.randn(4, 10)
    x[0, :4] = torch.tensor([0, math.nan, math.inf, 0.5])
    assert_runs_whole(every, x)


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.float32, torch.int64),
        (torch.int32, torch.float64),
        (torch.uint8, torch.int8),
        (torch.float16, torch.float32),
        (torch.bfloat16, torch.int64),
    ],
    ids=str,
)
def test_types_are_promoted_as_pytorch_does(dtypes):
    def every(a, b):
        mixed = [getattr(torch, name)(a, operand) for name in BINARY for operand in (b, b[0], 3, 0.1)]
        chosen = torch.where(a > 3, a, b), torch.maximum(a, b), a.masked_fill(b > 4, 2), torch.cat([a[0], b])
        return mixed, chosen, a.add(b, alpha=2), b // 2, a % 3, a.sum(), a.cumsum(1), a.bool() & b.bool()

    a, b = torch.randint(0, 9, (3, 5)).to(dtypes[0]), torch.randint(1, 9, (5,)).to(dtypes[1])
    assert_runs_whole(every, a, b, tolerance=1e-2 if a.itemsize == 2 else 1e-5)


@pytest.mark.parametrize("dynamic", [False, True])
def test_shapes_and_indices(dynamic):
    def every(x, at):
        written = x.clone()
        written[:, 1:3] = 2
        written[-1] *= 3
        moved = [
            *(x.permute(2, 0, 1), x.transpose(0, -1).flatten(1), x[:, -1], x[..., 1::2], x[1:, :-1]),
            *(x[None].squeeze(), x[:, :1].expand(-1, 4, -1), x.flip(1), x.repeat(2, 1, 1), x.roll(2, 1)),
            *(*x.chunk(2, 2), *x.split([1, x.shape[1] - 1], 1), torch.stack([x, -x], 1)),
            *(x[at], x[:, -at], x[at, :, at], x.index_select(2, at), F.embedding(at, x[0])),
            *(x.gather(1, at.expand(2, 2, -1)), x.tril(), x.triu(1), torch.cat([x.new_empty(0), x], 1)),
            *(F.pad(x, (1, -1, 0, 2), value=3), F.pad(x, (2, 1), "reflect"), F.pad(x, (2, 1), "replicate")),
        ]
        made = (
            torch.arange(x.shape[1]),
            torch.arange(1, x.shape[2], 2.0),
            torch.arange(x.shape[2], -3, -2.0, dtype=torch.int64),
            *(torch.eye(x.shape[1]), torch.eye(3, x.shape[2], dtype=torch.int32)),
            x.new_ones(x.shape[1:]),
            x.shape[0] * x,
        )
        return (
            [tensor + 1 for tensor in moved],
            made,
            written,
            torch.full_like(x, 2),
            torch.zeros(2, dtype=bool),
        )

    assert_runs_whole(every, torch.randn(3, 5, 6), torch.tensor([2, 0, 1, 1]), dynamic=dynamic)


def test_reductions():
    def every(x):
        along = [
            getattr(torch, name)(x, dim, keepdim=keep)
            for name in "sum mean prod amax amin argmax argmin var std logsumexp".split()
            for dim, keep in ((1, False), (-1, True))
        ]
        whole = x.sum(), x.mean((0, 2)), x.max(), x.argmin(), x.norm(), (x > 1).any(1), (x > -1).all()
        return along, whole, *x.max(1), torch.var_mean(x, 2, correction=0), x.softmax(1), x.log_softmax(-1)

    assert_runs_whole(every, torch.randn(3, 5, 6))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_images(layout):
    def every(x, w, b):
        convolved = [
            F.conv2d(x, w, b, 2, 1),
            F.conv2d(x, w[:, :2], None, 1, (2, 1), 2, 4),
            F.conv2d(F.pad(x, (0, 1, 2, 1)), w, b, 2),
            F.conv2d(F.pad(x, (1, 1, 1, 1), value=1), w),
            F.conv_transpose2d(x, w, b, 2, 1, 1),
            F.conv1d(x[:, :, 0], w[:, :, 0], b, 2, 1),
            F.conv_transpose1d(x[:, :, 0], w[:, :, 0], b, 3, 1, 2),
            F.conv3d(volume := torch.stack([x, -x, x * x], 2), cube := torch.stack([w, -w], 2), b, 1, 1),
            F.conv_transpose3d(volume, cube, b, 2),
        ]
        pooled = [
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.max_pool1d(x[:, :, 0].contiguous(), 2),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.max_pool3d(volume, 2),
            F.avg_pool3d(volume, 3, 2, 1),
            F.adaptive_avg_pool3d(volume, (1, 3, 4)),
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool2d(x, (3, 4)),
        ]
        resized = [
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, scale_factor=1.7, mode="bilinear"),
            F.interpolate(x, scale_factor=1.7, mode="bilinear", recompute_scale_factor=True),
            F.interpolate(x, (5, 17), mode="bilinear", align_corners=True),
            F.interpolate(x[:, :, 0], 7, mode="linear"),
            F.interpolate(x, (5, 17), mode="bicubic"),
            F.interpolate(x, (3, 4), mode="bilinear", antialias=True),
            F.interpolate(x[None], scale_factor=2, mode="trilinear"),
            F.interpolate(x[None], scale_factor=2),
            F.interpolate(x, (5, 17), mode="bicubic"),
            F.interpolate(x, scale_factor=0.6, mode="bilinear", antialias=True),
            F.pixel_shuffle(x, 2),
        ]
        normalized = [
            F.batch_norm(x, b, b.exp(), b, -b),
            F.batch_norm(x, None, None, b, training=True),
            F.instance_norm(x, weight=b, bias=-b),
            F.group_norm(x, 2, b, b),
            F.layer_norm(x, x.shape[2:]),
            F.prelu(x, b),
        ]
        return convolved, pooled, resized, normalized

    x = torch.randn(2, 8, 9, 12).contiguous(memory_format=layout)
    assert_runs_whole(every, x, torch.randn(8, 8, 3, 3) / 8, torch.randn(8))


def test_products():
    def every(x, w):
        scaled = (
            torch.addmm(w[0], x[0, 0], w, beta=2, alpha=3),
            torch.baddbmm(x[0], x[0], x[1].mT @ x[1], beta=0),
        )
        return F.linear(x, w, w[0]), x @ x.mT, x @ w[0], torch.einsum("bhld,bhmd->blm", x, x), scaled

    assert_runs_whole(every, torch.randn(2, 3, 5, 8), torch.randn(8, 8))


@pytest.mark.parametrize("queries", [1, 5])
def test_attention(queries):
    def every(q, k, v, seen):
        attend = F.scaled_dot_product_attention
        wide = [tensor[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for tensor in (k, v)]
        return [
            attend(q, *wide),
            attend(q, *wide, seen, scale=0.3),
            attend(q, k, v, is_causal=True, enable_gqa=True),
            attend(q, k, v, q[..., :7], enable_gqa=True),
            attend(q[:, :2], k, v, seen[0, 0]),
            attend(q[:, 0], k[:, 0], v[:, 0], seen[:, 0]),
        ]

    seen = torch.rand(2, 1, queries, 7) > 0.3
    seen[0, 0, 0] = False
    assert_runs_whole(
        every, torch.randn(2, 6, queries, 8), *torch.randn(2, 2, 2, 7, 8).clone().unbind(), seen
    )


@pytest.mark.parametrize(("batch", "expanded"), [(1, (2, 2, 2, 5, 8)), (2, (3, 2, 2, 1, 5, 8))])
def test_attention_on_heads_that_are_repeated_in_another_order(batch, expanded):
    def attend(q, *keys_and_values):
        wide = [tensor[:, :, None].expand(expanded).reshape(batch, -1, 5, 8) for tensor in keys_and_values]
        return F.scaled_dot_product_attention(q, *wide)

    q = torch.randn(expanded).reshape(batch, -1, 5, 8)
    assert_runs_whole(attend, q, torch.randn(batch, 2, 5, 8), torch.randn(batch, 2, 5, 8))


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}], ids=str)
def test_pytorchs_own_encoder_layer(options):
    layer = torch.nn.TransformerEncoderLayer(16, 4, 24, batch_first=True, **options).eval()
    for parameter in layer.parameters():
        parameter += torch.randn_like(parameter) / 4

    def every(x, padding, later):
        return layer(x), layer(x, later), layer(x, None, padding), layer(x, later, padding)

    padding, later = torch.arange(5) > torch.tensor([[2], [3]]), torch.ones(5, 5, dtype=bool).triu(1)
    assert_runs_whole(every, torch.randn(2, 5, 16), padding, later)


def test_one_image_from_tokens_has_the_layout_that_it_has_eagerly():
    def decode(tokens, w):
        return F.conv2d(tokens.transpose(1, 2).reshape(1, 8, 6, 6) + 1, w)

    assert_runs_whole(decode, torch.randn(1, 36, 8), torch.randn(8, 8, 3, 3))


INDEXED = {
    "embedding": lambda x, at: F.embedding(at, x),
    "index_select": lambda x, at: x.index_select(1, at),
    "gather": lambda x, at: x.gather(1, at[:, None]),
    "subscript": lambda x, at: x[:, at],
    "two axes": lambda x, at: x[at, at],
    "bags": lambda x, at: F.embedding_bag(at.view(2, 2), x),
    "labels": lambda x, at: F.cross_entropy(x, at),
}


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_out_of_range_is_pytorchs_error(name):
    function, x = INDEXED[name], torch.randn(4, 4)
    fast = compiled(function)
    for index in (3, 4, -1, -5, 2**32, -(2**63), 0):
        at = torch.tensor([0, 1, 2, index])
        try:
            expected = function(x, at)
        except (IndexError, RuntimeError):
            with pytest.raises(
                (IndexError, RuntimeError), match=r"out of .*(range|bounds)|valid range|idx|index_size"
            ):
                fast(x, at)
        else:
            assert_alike(fast(x, at), expected)


def test_empty_tensors():
    def every(x, w):
        return F.linear(x, w).relu(), x.sum(0), x.softmax(-1), F.layer_norm(x, [3])

    arguments = torch.randn(0, 3), torch.randn(2, 3)
    assert_alike(compiled(every)(*arguments), every(*arguments))


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_detectors_and_segmenters_use(dynamic):
    def every(x, grid, volume):
        sampled = [
            F.grid_sample(x, grid[..., :2], mode, padding, aligned)
            for mode in ("bilinear", "nearest", "bicubic")
            for padding, aligned in (
                ("zeros", False),
                ("border", True),
                ("reflection", False),
                ("reflection", True),
            )
        ]
        pooled = (
            F.adaptive_avg_pool2d(x, (3, 6)),
            F.adaptive_avg_pool2d(x, (2, 9)),
            F.adaptive_max_pool2d(x, 4),
        )
        ranked = x.topk(3), x.flatten(1).topk(20, largest=False), x.topk(2, 1)
        return sampled, F.grid_sample(volume, grid[:, None], align_corners=False), pooled, ranked

    arrays = torch.randn(2, 5, 11, 8), torch.randn(2, 4, 7, 3), torch.randn(2, 3, 4, 5, 6)
    assert_runs_whole(every, *arrays, dynamic=dynamic)
