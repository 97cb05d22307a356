"""Whole models, what falls back, new shapes, and what a caller can see of memory."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from processes import python
from torch import nn
from torch_backend import (
    assert_alike,
    assert_runs_whole,
    compiled,
    fallbacks,
    needs_new_dynamo,
    needs_packing,
)

from fastnorm.torch import _translator, backend, explain
from fastnorm.torch._captured import name_of


def convolutional():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU6(inplace=True), nn.MaxPool2d(2)),
        *(nn.Upsample(scale_factor=2), nn.Conv2d(16, 16, 3, groups=16), nn.GroupNorm(4, 16), nn.SiLU()),
    ).eval()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project, self.mix = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x, seen):
        q, k, v = self.project(self.norm(x)).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, seen[:, None, None])
        return x + nn.functional.gelu(self.mix(mixed.transpose(1, 2).flatten(2)))


def tokens(batch, length):
    return torch.randn(batch, length, 32), torch.rand(batch, length) > 0.2


def test_the_name_needs_no_import_and_the_threads_are_pytorchs():
    source = """
        import os, sys, torch
        print(torch.compile(lambda x: x.relu() + 1, backend="fastnorm")(torch.tensor([-1.0, 2.0])).tolist())
        print("fastnorm.torch" in sys.modules, "fastnorm.onnx" in sys.modules)
        torch.set_num_threads(2)
        in_turn, x = torch.compile(lambda x: (x @ x).sort()[0] @ x, backend="fastnorm"), torch.ones(300, 300)
        teams = {(in_turn(x).sum().item(), *os.listdir("/proc/self/task")) for _ in range(5)}
        print(len(teams))
    """
    assert python(source, FASTNORM_NUM_THREADS="4").splitlines() == ["[1.0, 3.0]", "True False", "1"]


@needs_packing
def test_models_reach_the_fused_kernels():
    x = torch.randn(2, 3, 20, 24)
    steps = explain(assert_runs_whole(convolutional(), x), x)
    assert "activation=relu6" in steps and "activation=silu" in steps and "batch_norm" not in steps
    steps = explain(assert_runs_whole(Block(), *tokens(2, 9)), *tokens(2, 9))
    assert "attention" in steps and "activation=gelu" in steps and "softmax" not in steps


def test_new_shapes_need_no_new_plan(plans):
    images, block = convolutional(), Block()
    fast = [compiled(function, dynamic=True) for function in (images, block)]
    for batch, length in (2, 21), (3, 30), (5, 17), (4, 41):
        x, sequence = torch.randn(batch, 3, length, length + 6), tokens(batch, length)
        assert_alike([fast[0](x), fast[1](*sequence)], [images(x), block(*sequence)])
    assert len(plans) == 2


def test_numbers_that_change(plans):
    def function(x, count):
        return x[:count] * count + torch.arange(count)[:, None]

    fast, x = compiled(function, dynamic=True), torch.randn(9, 4)
    for count in 3, 5, 7:
        assert_alike(fast(x, count), function(x, count))
    assert len(plans) == 1


@needs_new_dynamo
def test_what_fastnorm_lacks_runs_in_pytorch_and_is_named(caplog):
    def function(x, w):
        y = (x @ w).relu()
        return torch.fft.rfft(y.sort().values).abs().sum(-1) + (y @ w.T)[:, 0], y[y > 1].sum()

    fast, arguments = compiled(function), (torch.randn(5, 8), torch.randn(8, 8))
    with caplog.at_level(logging.INFO, "fastnorm.torch"):
        assert_alike(fast(*arguments), function(*arguments))
    lines = fallbacks(fast, *arguments)
    assert "in PyTorch: aten.sort.default: fastnorm has no such operator" in lines
    assert "in PyTorch: aten.abs.default: fastnorm does not compute in torch.complex64" in lines
    assert caplog.messages == lines
    assert explain(fast, *arguments).count("matmul") == 2


def test_random_numbers_are_pytorchs():
    def function(x):
        return torch.rand_like(x.exp()) * x + torch.randn(3)

    results, x = [], torch.randn(3)
    for variant in compiled(function), function:
        torch.manual_seed(1)
        results.append([variant(x), variant(x)])
    assert_alike(*results)


def test_results_share_memory_as_they_do_eagerly():
    def function(x):
        y = x * 2
        return x[1:], y, y[:, 0], y.t(), y.clone(), x.clone(), y.t().contiguous()

    def sharing(x, results):
        places = [tensor.untyped_storage().data_ptr() for tensor in (x, *results)]
        return list(map(places.index, places)), [tensor.storage_offset() for tensor in results]

    x = torch.randn(3, 4)
    assert sharing(x, assert_runs_whole(function, x)(x)) == sharing(x, function(x))


def test_inputs_are_written_as_they_are_eagerly():
    def function(x, y):
        before = x + 0
        x[0].mul_(2)
        y.copy_(before)
        return x.sort().values + y

    ours = [torch.randn(3, 4), torch.randn(3, 4)]
    theirs = [tensor.clone() for tensor in ours]
    assert_alike([compiled(function)(*ours), ours], [function(*theirs), theirs])


def test_a_cache_is_written_in_place():
    def function(cache, at, x):
        return cache.index_copy_(1, at, x.exp()).sum(1), cache[0], cache

    fast, ours, theirs = compiled(function), torch.zeros(2, 6, 3), torch.zeros(2, 6, 3)
    for at in torch.arange(3)[:, None]:
        x = torch.randn(2, 1, 3)
        assert_alike([fast(ours, at, x), ours], [function(theirs, at, x), theirs])
    assert fast(ours, at, x)[2] is ours
    reading = compiled(lambda cache: cache.index_copy_(1, at, x.exp()).sum(1))
    assert "index_copy_." in fallbacks(reading, ours)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_results_can_be_resized(dtype):
    result = compiled(lambda x: x + 1)(torch.arange(3, dtype=dtype))
    assert result.resize_(5000)[:3].tolist() == [1, 2, 3]
    assert result.fill_(2).double().sum() == 10_000
    assert result.untyped_storage().resize_(0).nbytes() == 0


def test_results_never_change_afterwards():
    fast = compiled(lambda x: (x.exp(), torch.ones(3)))
    first = fast(torch.zeros(3))
    fast(torch.ones(3))[1].zero_()
    assert_alike([first, fast(torch.zeros(3))], [torch.ones(3)] * 4)


@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_with_gaps_and_repeats(dynamic):
    fast, x = compiled(lambda x: x.sin() + 1, dynamic=dynamic), torch.randn(6, 8)
    for view in x[1:, ::2], x.t(), x[:1].expand(4, 8), x[2:, 1:]:
        assert_alike(fast(view), view.sin() + 1)


def test_threads_may_call_at_once():
    block, inputs = Block(), [tokens(2, 9) for _ in range(16)]
    fast = assert_runs_whole(block, *inputs[0])
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.no_grad()(lambda arguments: fast(*arguments)), inputs))
    assert_alike(found, [block(*arguments) for arguments in inputs])


def test_precision_reaches_the_kernels():
    layer, x = nn.Conv2d(64, 64, 3), torch.randn(1, 64, 24, 24)
    high, usual = (compiled(layer, options={"precision": precision})(x) for precision in ("high", "default"))
    assert_alike([high, usual], [layer(x)] * 2)
    assert not torch.equal(high, usual)


@pytest.mark.parametrize(
    ("options", "message"), [({"precision": "low"}, "precision must be"), ({"speed": 1}, "only option")]
)
def test_bad_options(options, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        torch.compile(torch.relu, backend=backend, options=options)(torch.ones(2))


def test_only_nodes_that_are_alike_share_a_trial(monkeypatch):
    def function(x, counts):
        return x.sin().sin().sin(), counts + 1, counts + 2, counts**2, counts**4

    tried, trial = [], _translator._try
    monkeypatch.setattr(_translator, "_try", lambda node: tried.append(name_of(node)) or trial(node))
    fast, arguments = compiled(function), (torch.randn(4), torch.arange(4))
    assert_alike(fast(*arguments), function(*arguments))
    assert [tried.count(name) for name in ("sin", "add", "pow")] == [1, 2, 2]
    assert fallbacks(fast, *arguments) == ["in PyTorch: aten.pow.Tensor_Scalar: it is a power of integers"]
