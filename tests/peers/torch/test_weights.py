"""Weights are packed once, and every change to them is seen."""

import copy
import gc
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch_backend import assert_alike, compiled, needs_packing

from fastnorm.executor import kernels
from fastnorm.launch.matmul import formats
from fastnorm.torch import _storages, explain


def network():
    return nn.Sequential(nn.Conv2d(8, 96, 3), nn.BatchNorm2d(96), nn.Flatten(), nn.Linear(96, 64)).eval()


def stepped(model, **options):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.Adam(model.parameters(), 0.01, **options).step()


def swapped(model):
    model[1].weight.data, model[1].bias.data = model[1].bias.data, model[1].weight.data


CHANGES = [
    lambda model: model.load_state_dict(network().state_dict()),
    lambda model: model.load_state_dict(network().state_dict(), assign=True),
    stepped,
    lambda model: stepped(model, fused=True),
    lambda model: model[3].weight[5, 7].add_(1),
    lambda model: model[3].weight.data[6, 11].add_(1),
    lambda model: model[1].running_mean.data.add_(1),
    lambda model: setattr(model[3].weight, "data", torch.randn(64, 96)),
    lambda model: setattr(model[0], "weight", nn.Parameter(torch.randn(96, 8, 3, 3) / 8)),
    lambda model: model[3].weight.detach().numpy().__setitem__((1, 2), 5),
    lambda model: model.share_memory()[3].weight.mul_(2),
    swapped,
]


@needs_packing
def test_every_change_is_seen_by_the_graphs_of_all_shapes(plans):
    model, inputs = network(), [torch.randn(batch, 8, 3, 3) for batch in (1, 4)]
    fast = compiled(model, dynamic=False)
    for count, change in enumerate([lambda _: None, *CHANGES], 1):
        change(model)
        for x in inputs * 5:
            assert_alike(fast(x), model(x))
        assert len(plans) == 2 * count


def test_inference_tensors():
    with torch.inference_mode():
        model, x = network(), torch.randn(2, 8, 3, 3)
        fast = compiled(model)
        fast(x)
        model[3].weight[3, 5] = 2
        assert_alike(fast(x), model(x))


def test_weights_in_numpys_memory():
    model, x = nn.Linear(96, 64), torch.randn(2, 96)
    array = model.weight.detach().numpy().copy()
    model.weight = nn.Parameter(torch.from_numpy(array))
    fast = compiled(model)
    for change in (lambda: None, lambda: array.__imul__(2), lambda: array.__setitem__((3, 5), 9)):
        change()
        for _ in range(5):
            assert_alike(fast(x), model(x))


def test_instances_of_one_class_keep_their_own_plans(plans):
    models, x = [network() for _ in range(3)], torch.randn(2, 8, 3, 3)
    for model in models * 3:
        assert_alike(compiled(model)(x), model(x))
    assert len(plans) == 3


@needs_packing
def test_weights_that_keep_changing_are_not_packed_each_time(plans):
    model, x = network(), torch.randn(2, 8, 3, 3)
    fast = compiled(model)
    for _ in range(20):
        stepped(model)
        assert_alike(fast(x), model(x))
    assert len(plans) == 3
    for _ in range(20):
        assert_alike(fast(x), model(x))
    assert len(plans) == 4


def test_buffers_that_the_forward_pass_writes(plans):
    model, eager = network().train(), network().train()
    eager.load_state_dict(model.state_dict())
    fast = compiled(model)
    for x in torch.randn(3, 4, 8, 3, 3):
        assert_alike([fast(x), model.state_dict()], [eager(x), eager.state_dict()])
    assert len(plans) == 2  # before the batch norm, and after it


@pytest.mark.parametrize("records", [False, True])
def test_a_dead_models_weights_are_freed(records):
    model = network()
    with torch.set_grad_enabled(records):
        compiled(model)(torch.randn(2, 8, 3, 3))
    storage = weakref.ref(model[3].weight.untyped_storage())
    del model
    gc.collect()
    assert storage() is None


def test_weights_can_be_resized():
    model, x = network(), torch.randn(2, 8, 3, 3)
    fast, weight = compiled(model), model[3].weight
    for _ in range(2):
        fast(x)
        size = weight.untyped_storage().nbytes()
        weight.untyped_storage().resize_(0).resize_(size)
        weight.normal_()
        model[1].running_mean.resize_(10_000).fill_(1).resize_(96)
        assert_alike(fast(x), model(x))


def loaded(how, path):
    """A network whose weights are mapped from a file, and the dict that they came in."""
    if how == "safetensors":
        # That library slices a mapped storage in this way.
        state, path = network().state_dict(), str(path)
        with open(path, "wb") as file:
            file.writelines(tensor.numpy().tobytes() for tensor in state.values())
        whole, at = torch.UntypedStorage.from_file(path, False, os.path.getsize(path)), 0
        for key, entry in state.items():
            state[key] = (
                torch.empty(0, dtype=entry.dtype)
                .set_(whole[at : (at := at + entry.nbytes)])
                .view(entry.shape)
            )
    else:
        torch.save(network().state_dict(), path)
        state = torch.load(path, mmap=how == "mmap")
    model = network()
    model.load_state_dict(state, assign=True)
    return model, state


def is_packed(fast, x):
    return "read at each call" not in explain(fast, x)


@needs_packing
@pytest.mark.parametrize("how", ["safetensors", "mmap", "read"])
def test_loaded_weights_are_packed_and_each_write_is_seen(how, tmp_path):
    (model, state), x = loaded(how, tmp_path / "weights"), torch.randn(2, 8, 3, 3)
    fast, address = compiled(model), model[3].weight.const_data_ptr()
    for row, weight in enumerate([model[3].weight, state["3.weight"]] * 2):
        for _ in range(5):
            assert is_packed(fast, x)
        weight.data[row, 7] += 5
        assert_alike(fast(x), model(x))
    assert model[3].weight.const_data_ptr() == address


@pytest.mark.parametrize("by_mapping", [False, True])
def test_a_write_into_the_mapped_file(by_mapping, tmp_path):
    (model, _), x = loaded("safetensors", path := tmp_path / "weights"), torch.randn(2, 8, 3, 3)
    os.utime(path, (0, 0))
    fast, mapping = compiled(model), np.memmap(path, np.float32) if by_mapping else None
    for value in np.float32([3, 4, 5]):
        before = fast(x)
        if by_mapping:
            mapping[-200:-100] = value
        else:
            with open(path, "r+b") as file:
                file.seek(-800, os.SEEK_END)
                file.write(value.tobytes() * 100)
        assert_alike(fast(x), model(x))
        assert not torch.equal(fast(x), before)


@pytest.mark.parametrize("is_early", [False, True])
def test_two_slices_of_one_place_in_a_file(is_early, tmp_path):
    (path := tmp_path / "weights").write_bytes(bytes(4 * 64 * 96))
    whole = torch.UntypedStorage.from_file(str(path), False, 4 * 64 * 96)
    model, x = nn.Linear(96, 64), torch.randn(2, 96)
    model.weight = nn.Parameter(torch.empty(0).set_(whole[:]).view(64, 96))
    fast = compiled(model)
    if not is_early:
        fast(x)
    alias = torch.empty(0).set_(whole[:])
    for at in range(3):
        fast(x)
        alias[at] = 5
        assert_alike(fast(x), model(x))


VIEWS = {
    "NumPy": lambda weight: weight.detach().numpy(),
    "DLPack": lambda weight: np.from_dlpack(weight.detach()),
    "DLPack of the tensor itself": lambda weight: torch.from_dlpack(torch.to_dlpack(weight)),
}


@needs_packing
@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("how", ["mmap", "read"])
@pytest.mark.parametrize("name", VIEWS)
def test_writes_through_a_view(name, how, is_early, tmp_path):
    (model, _), x = loaded(how, tmp_path / "weights"), torch.randn(2, 8, 3, 3)
    fast = compiled(model)
    for _ in range(0 if is_early else 5):
        fast(x)
    view = VIEWS[name](model[3].weight)
    for row in range(6):
        fast(x)
        view[row, 7] += 5
        assert_alike(fast(x), model(x))
    del view
    assert is_packed(fast, x)


def test_a_write_by_another_process():
    model, x = nn.Linear(96, 64).share_memory(), torch.randn(2, 96)
    fast = compiled(model)
    fast(x)
    descriptor, _ = model.weight.untyped_storage()._share_fd_cpu_()
    subprocess.run(
        [sys.executable, "-c", f"import os; os.pwrite({descriptor}, b'AAAA', 28)"],
        pass_fds=[descriptor],
        check=True,
    )
    assert model.weight[0, 7] > 12
    assert_alike(fast(x), model(x))


def test_a_result_that_a_module_keeps():
    with torch.inference_mode():
        model, x = nn.Linear(96, 64), torch.randn(2, 96)
        del model.weight
        model.register_buffer("weight", compiled(lambda w: w.sin())(torch.randn(64, 96)))
        fast = compiled(model)
        for row in range(4):
            fast(x)
            model.weight[row, 7] += 5
            assert_alike(fast(x), model(x))


def test_equal_models_do_not_see_each_others_writes():
    model, x = network(), torch.randn(2, 8, 3, 3)
    twin = copy.deepcopy(model)
    expected = compiled(model)(x)
    compiled(twin)(x)
    for tensor in model.state_dict().values():
        tensor.add_(1)
    assert_alike(compiled(twin)(x), expected)


def test_a_pytorch_whose_storages_are_laid_out_differently(monkeypatch):
    monkeypatch.setattr(_storages, "_IS_KNOWN", False)
    model, x = network(), torch.randn(2, 8, 3, 3)
    fast = compiled(model)
    assert not is_packed(fast, x)
    model[3].weight.data[5, 7] += 5
    assert_alike(fast(x), model(x))
    assert fast(x).resize_(1000).fill_(1).sum() == 1000


@needs_packing
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("widened", [False, True])
def test_weights_that_are_16_bits_wide_are_packed_so(half, widened, monkeypatch):
    found, half_type_of = [], formats.half_type_of
    monkeypatch.setattr(
        formats, "half_type_of", lambda weight: found.append(half_type_of(weight)) or found[-1]
    )
    dtype = torch.float32 if widened else half
    model, x = nn.Linear(200, 100).to(half).to(dtype), torch.randn(3, 200).to(dtype)
    with torch.no_grad():
        assert_alike(compiled(model)(x), model(x), 1e-4 if widened else 1e-2)
    is_taken = half == torch.bfloat16 or kernels.products[np.dtype(np.float32)].converts_halves
    assert [f"torch.{kept}" for kept in found] == [str(half) if is_taken else "torch.None"]
