"""Where the plain translation of an operator would differ from eager PyTorch. All results must be equal."""

import math

import pytest
import torch
from torch.nn import functional as F
from torch_backend import assert_alike, assert_runs_whole, compiled, needs_packing

from fastnorm.torch import explain


def assert_same_outcome(function, make, **options):
    """The results and the argument afterwards, or the error."""
    ours, theirs = make(), make()
    try:
        expected = function(theirs)
    except RuntimeError:
        with pytest.raises(RuntimeError):
            compiled(function, **options)(ours)
    else:
        assert_alike([compiled(function, **options)(ours), ours], [expected, theirs], tolerance=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_logarithms_of_powers(dtype):
    twos, tens = torch.arange(-40, 40, dtype=dtype), torch.arange(11, dtype=dtype)
    found = compiled(lambda a, b: (a.log2().floor(), b.log10().floor()))(2**twos, 10**tens)
    assert_alike(found, (twos, tens), tolerance=0)


NUMBERS = {
    "clamp": lambda x: x.clamp(0, 255),
    "clamp below": lambda x: x.clamp(min=-200),
    "full": lambda x: torch.full_like(x, 300),
    "full of NaN": lambda x: torch.full_like(x, math.nan),
    "masked_fill": lambda x: x.masked_fill(x > 1, -1e9),
    "fill with a tensor": lambda x: x.masked_fill(x > 1, x.long().sum() * 10**5),
    "pad": lambda x: F.pad(x, (1, 1), value=70_000),
    "alpha": lambda x: x.add(x, alpha=300),
    "compare": lambda x: (x < 300, x == -1),
    "gelu": lambda x: F.gelu(x * 0),
    "subtract a truth": lambda x: x - (x > 1),
}


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float16], ids=str)
@pytest.mark.parametrize("name", NUMBERS)
def test_numbers_and_types_that_pytorch_may_refuse(name, dtype):
    assert_same_outcome(NUMBERS[name], lambda: torch.tensor([-1, 0, 5, 127]).to(dtype))


def test_a_free_number_that_leaves_the_range():
    fast, x = (
        compiled(lambda x, high: x.clamp(0, high), dynamic=True),
        torch.tensor([5, 100], dtype=torch.int8),
    )
    assert fast(x, 50).tolist() == [5, 50]
    with pytest.raises(RuntimeError, match="overflow"):
        fast(x, 255)


def test_factors_of_zero():
    def every(x):
        ones = torch.ones(2, 2)
        return torch.addmm(ones, x, x, alpha=0), torch.addmm(x, ones, ones, beta=0), ones.add(x, alpha=0)

    assert_same_outcome(every, lambda: torch.full((2, 2), math.nan))


def test_nearest_at_a_scale_that_doubles_a_length():
    assert_runs_whole(lambda x: F.interpolate(x, scale_factor=2.2), torch.randn(1, 2, 3, 3), tolerance=0)


def test_the_deviation_of_huge_and_tiny_numbers():
    x = torch.tensor([[1e25, 3e25], [1e-25, 3e-25]])
    torch.testing.assert_close(compiled(lambda x: x.std(1))(x), x.std(1), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_are_rounded_at_each_step(dtype):
    def every(cache, x):
        cache[0] = 2049.0
        cache[1] = x / 7
        cache[2] += x
        y = cache[1]
        return cache.float(), y + 2049.0 - 2049.0, (y * 0.1).long(), y % 0.1, y * x.long(), (y + 0.1).float()

    ours, x = torch.ones(3, 40, dtype=dtype), 1000 * torch.randn(40)
    theirs = ours.clone()
    assert_alike([compiled(every)(ours, x), ours], [every(theirs, x), theirs], tolerance=0)


@needs_packing
def test_a_layers_half_result_is_rounded_if_it_is_stored_and_fused_if_not():
    def stored(cache, x):
        return cache.add_(x @ x).float()

    cache, x = torch.ones(8, 8).half(), torch.randn(8, 8).half()
    assert torch.equal(compiled(stored)(cache, x), cache.float())
    block = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 1), torch.nn.BatchNorm2d(8), torch.nn.ReLU())
    image = torch.randn(1, 8, 5, 5).half()
    steps = explain(assert_runs_whole(block.half().eval(), image, tolerance=1e-2), image)
    assert "activation=relu" in steps and "batch_norm" not in steps


def by_place(x):
    x[1:3] += 100
    return x.as_strided((2,), (1,), 3) + 0


def copied_back(x):
    changed = x.index_copy(0, torch.tensor([1]), torch.tensor([9.0]))
    x.copy_(changed)
    return changed[1:]


WRITES = {
    "as_strided": by_place,
    "as_strided of a new tensor": lambda x: by_place((x * 2)[1:]),
    "as_strided after a whole write": lambda x: x.add_(1).as_strided((2,), (1,), 3) + 0,
    "as_strided of a scatter": lambda x: x.slice_scatter(x[:2] * 9, 0, 1, 3).as_strided((2,), (1,), 3) + 0,
    "unfold": lambda x: x.unfold(0, 2, 3).mul_(2).sum(),
    "fill an expansion": lambda x: x[:1].expand(3).fill_(7).sum(),
    "add to an expansion": lambda x: x[:1].expand(3).add_(1).sum(),
}


@pytest.mark.parametrize("name", WRITES)
def test_writes_into_a_slice(name):
    assert_same_outcome(WRITES[name], lambda: torch.arange(12.0)[2:8])


def test_a_result_that_was_copied_into_an_input_is_no_view_of_it():
    x = torch.arange(6.0)
    compiled(copied_back)(x).zero_()
    assert x.tolist() == [0, 9, 2, 3, 4, 5]


@pytest.mark.parametrize("mean, deviation", [(3.3e38, 0), (0, 5e18)])
def test_the_variance_of_huge_values(mean, deviation):
    x = mean + deviation * torch.randn(2, 64, generator=torch.Generator().manual_seed(0))
    for function in (lambda x: x.var(-1), lambda x: torch.var_mean(x, 1)):
        torch.testing.assert_close(compiled(function)(x), function(x))


def centred(x):
    return x - x.mean(-1, keepdim=True)


def spread(x, correction=0):
    return x.var(-1, correction=correction, keepdim=True) + 1e-5


def norm_by_moments(x):
    variance, mean = torch.var_mean(x, -1, correction=0)
    return (x - mean[:, None]) * torch.rsqrt(variance + 1e-5)[:, None]


HUGE = 5e18 * torch.randn(2, 64, generator=torch.Generator().manual_seed(0))
NO_NORMS = {
    "root": lambda x: x.var().sqrt(),
    "power": lambda x: x.var(-1, correction=0).pow(0.5),
    "root of moments": lambda x: torch.var_mean(x, -1, correction=0)[0].rsqrt(),
    "root with eps": lambda x: spread(x).sqrt(),
    "not centred": lambda x: x / spread(x).sqrt(),
    "shifted": lambda x: (x - 1) / spread(x).sqrt(),
    "another input": lambda x: centred(x.abs()) / spread(x).sqrt(),
    "another power": lambda x: centred(x) / spread(x) ** 0.25,
    "other axes": lambda x: (x - x.mean(0)) / spread(x).sqrt(),
    "computed eps": lambda x: centred(x) / (x.var(-1, correction=0, keepdim=True) + x[0, 0].abs()).sqrt(),
    "unbiased": lambda x: centred(x) / spread(x, 1).sqrt(),
    "eps outside": lambda x: centred(x) / (x.var(-1, correction=0, keepdim=True).sqrt() + 1e-5),
}
NORMS = {
    "quotient": lambda x: centred(x) / spread(x).sqrt(),
    "power": lambda x: centred(x) * spread(x) ** -0.5,
    "reciprocal": lambda x: centred(x) * (1 / spread(x).sqrt()),
    "weight first": lambda x: 3 * centred(x) / spread(x).sqrt(),
    "gain": lambda x: centred(x) * (3 * spread(x).rsqrt()),
    "centred twice": lambda x: centred(x) / spread(centred(x)).sqrt(),
    "viewed twice": lambda x: centred(x.view(4, 32)) / spread(x.view(4, 32)).sqrt(),
    "moments": norm_by_moments,
    "beside a deviation": lambda x: (centred(x) / spread(x).sqrt(), x.std()),
    "beside another variance": lambda x: (norm_by_moments(x), x.var(0) > 1e37),
}


@pytest.mark.parametrize("name", NO_NORMS)
def test_the_root_of_a_huge_variance(name):
    function = NO_NORMS[name]
    torch.testing.assert_close(compiled(function)(HUGE), function(HUGE), rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_that_is_written_with_a_variance_is_fused(name):
    assert "layer_norm" in explain(assert_runs_whole(NORMS[name], HUGE), HUGE)


@pytest.mark.parametrize("batch", [1, 2])
def test_the_strides_after_a_group_norm(batch):
    def function(image, tokens, w):
        from_tokens = tokens.transpose(1, 2).reshape(image.shape)
        return [F.conv2d(F.group_norm(x, 2).relu(), w) for x in (image, from_tokens + image.contiguous())]

    image = torch.randn(batch, 8, 5, 6).contiguous(memory_format=torch.channels_last)
    assert_runs_whole(function, image, torch.randn(batch, 30, 8), torch.randn(8, 8, 3, 3) / 8)
