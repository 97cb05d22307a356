"""PyTorch, eager, in the memory format of the job's arrays."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .. import gpt, networks
from ..model import Job, Runner
from ..oracle import as_tuple
from . import EPS

VERSION = {"PyTorch": f"{torch.__version__} ({torch.backends.cpu.get_cpu_capability()})"}

aten = torch.ops.aten
ALL = [True] * 3  # the gradients wanted: input, weight and bias
# Each function below takes a case's arguments and yields calls.
Calls = Iterator[Callable[[], object]]

# Entered for good: a `with` around each call would cost a small one more than it saves.
_inference = torch.inference_mode()
_inference.__enter__()


def conv2d(
    x: Tensor, weight: Tensor, bias: Tensor, stride: int, padding: int, dilation: int, groups: int
) -> Calls:
    last = not x.is_contiguous()
    filters = weight.contiguous(memory_format=torch.channels_last) if last else weight
    yield partial(torch.conv2d, x, filters, bias, stride, padding, dilation, groups)
    if last and torch.backends.mkldnn.is_available():
        # With filters packed ahead, as torch.compile does for a frozen model; it is channels-last only.
        geometry = [padding] * 2, [stride] * 2, [dilation] * 2, groups
        packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, x.shape)
        yield partial(
            torch.ops.mkldnn._convolution_pointwise.default, x, packed, bias, *geometry, "none", [], ""
        )


def resize(x: Tensor, size: tuple[int, int], align_corners: bool) -> Calls:
    yield partial(functional.interpolate, x, size, mode="bilinear", align_corners=align_corners)


def resize_image(x: Tensor, size: tuple[int, int], mode: str) -> Calls:
    batch, shape = x.view(1, *x.shape[:2], -1).permute(0, 3, 1, 2), (*size, *x.shape[2:])
    yield (
        lambda: functional.interpolate(batch, size, mode=mode, antialias=True).permute(0, 2, 3, 1).view(shape)
    )


def max_pool2d(x: Tensor, **window: int) -> Calls:
    yield partial(functional.max_pool2d, x, **window)


def avg_pool2d(x: Tensor, **window: int) -> Calls:
    yield partial(functional.avg_pool2d, x, **window)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Calls:
    yield partial(torch.layer_norm, x, weight.shape, weight, bias, EPS)


def rms_norm(x: Tensor, weight: Tensor) -> Calls:
    yield partial(torch.rms_norm, x, weight.shape, weight, EPS)


def group_norm(x: Tensor, weight: Tensor, bias: Tensor, num_groups: int) -> Calls:
    yield partial(torch.group_norm, x, num_groups, weight, bias, EPS)


def instance_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Calls:
    yield partial(functional.instance_norm, x, weight=weight, bias=bias, eps=EPS)
    yield from group_norm(x, weight, bias, len(weight))


def batch_norm(x: Tensor, mean: Tensor, var: Tensor, weight: Tensor, bias: Tensor, activation: str) -> Calls:
    activate = getattr(torch, f"{activation}_")
    yield lambda: activate(torch.batch_norm(x, weight, bias, mean, var, False, 0.0, EPS, False))


def batch_norm_train(x: Tensor, weight: Tensor, bias: Tensor) -> Calls:
    yield lambda: (torch.batch_norm(x, weight, bias, None, None, True, 0.0, EPS, False), None, None)


# The backward kernels are called as autograd calls them, without its cost.


def layer_norm_backward(grad: Tensor, x: Tensor, weight: Tensor) -> Calls:
    bias = torch.zeros_like(weight)
    _, *saved = torch.native_layer_norm(x, weight.shape, weight, bias, EPS)
    yield partial(aten.native_layer_norm_backward.default, grad, x, weight.shape, *saved, weight, bias, ALL)


def group_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, num_groups: int) -> Calls:
    sizes = *x.shape[:2], x[0, 0].numel(), num_groups
    _, *saved = torch.native_group_norm(x, weight, None, *sizes, EPS)
    yield partial(aten.native_group_norm_backward.default, grad, x, *saved, weight, *sizes, ALL)


def instance_norm_backward(grad: Tensor, x: Tensor, weight: Tensor) -> Calls:
    yield from group_norm_backward(grad, x, weight, len(weight))


def batch_norm_backward(grad: Tensor, x: Tensor, mean: Tensor, var: Tensor, weight: Tensor) -> Calls:
    saved = mean, torch.rsqrt(var + EPS)
    yield partial(
        aten.native_batch_norm_backward.default, grad, x, weight, None, None, *saved, True, EPS, ALL
    )


def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor) -> Calls:
    # It has no CPU kernel of its own, so this one goes through autograd.
    with torch.inference_mode(False):
        grad, x, weight = grad.clone(), x.clone().requires_grad_(), weight.clone().requires_grad_()
        output = torch.rms_norm(x, weight.shape, weight, EPS)
    yield partial(torch.autograd.grad, output, (x, weight), grad, retain_graph=True)


def _module(name: str, x: Tensor) -> torch.nn.Module:
    """By the strides, since one channel is contiguous in either layout."""
    last = torch.channels_last_3d if x.ndim == 5 else torch.channels_last
    return networks.torch_module(name).to(memory_format=last if x.stride(1) == 1 else torch.contiguous_format)


def network(x: Tensor, name: str) -> Calls:
    if name != "MiniLM":
        yield partial(_module(name, x), x)


def training_step(x: Tensor, labels: Tensor, name: str) -> Calls:
    with torch.inference_mode(False):
        x, labels, model = x.clone(), labels.clone(), _module(name, x)
        optimizer = torch.optim.SGD(model.parameters(), networks.RATE)

    @torch.inference_mode(False)
    def step() -> Tensor:
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()[None]

    yield step


def gpt_step(**arrays: Tensor) -> Calls:
    with torch.inference_mode(False):
        inputs = [array.clone() for array in arrays.values()]
        step = torch.inference_mode(False)(
            gpt.training_step(torch, networks.torch_gpt(), networks.RATE, *inputs)
        )
    yield lambda: torch.tensor([step()])


def _tensor(array: np.ndarray) -> Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _read(result: Any) -> list[np.ndarray | None]:
    return [None if tensor is None else tensor.double().numpy() for tensor in as_tuple(result)]


def _runners(calls: Callable[..., Calls], job: Job) -> Iterator[Runner]:
    torch.set_num_threads(job.threads)
    for call in calls(**{name: _tensor(array) for name, array in job.arrays.items()}, **job.options):
        yield Runner(call, _read)


OPS = {
    calls.__name__: partial(_runners, calls)
    for calls in (
        *(conv2d, resize, resize_image, max_pool2d, avg_pool2d),
        *(layer_norm, rms_norm, group_norm, instance_norm, batch_norm, batch_norm_train),
        *(layer_norm_backward, rms_norm_backward, group_norm_backward, instance_norm_backward),
        *(batch_norm_backward, gpt_step, network, training_step),
    )
}
