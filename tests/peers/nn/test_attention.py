"""MultiheadAttention and the clipping of gradients give PyTorch's results."""

import numpy as np
import pytest
import torch
from arrays import FLOAT64, normal

import fastnorm as fn

LAYERS = [
    {},
    {"batch_first": True, "bias": False},
    {"kdim": 5, "vdim": 7},
    {"add_bias_kv": True, "add_zero_attn": True},
]
CAUSAL = ~np.tri(4, 6, dtype=bool)
CALLS = {
    "plain": lambda batch: {},
    "each head": lambda batch: {"average_attn_weights": False},
    "causal": lambda batch: {"attn_mask": CAUSAL, "is_causal": True},
    "floats": lambda batch: {"attn_mask": normal((3 * (batch or (1,))[0], 4, 6), FLOAT64)},
    "padded": lambda batch: {
        "attn_mask": CAUSAL,
        "key_padding_mask": np.broadcast_to(np.arange(6) == 2, (*batch, 6)),
    },
}


def pair(**options):
    ours = fn.nn.MultiheadAttention(12, 3, **options, dtype=FLOAT64)
    theirs = torch.nn.MultiheadAttention(12, 3, **options, dtype=torch.float64)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    state = {key: normal(array.shape, FLOAT64, key) / 3 for key, array in ours.state_dict().items()}
    ours.load_state_dict(state)
    theirs.load_state_dict({key: torch.tensor(array) for key, array in state.items()})
    return ours, theirs


@pytest.mark.parametrize("options", LAYERS, ids=str)
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("batch", [(), (2,)], ids=["single", "batch"])
@pytest.mark.parametrize("need_weights", [False, True])
def test_results_and_gradients(options, call, batch, need_weights):
    (ours, theirs), keywords = pair(**options), CALLS[call](batch) | {"need_weights": need_weights}
    sizes = (4, 12), (6, ours.kdim), (6, ours.vdim)
    shapes = [
        (*batch, tokens, width) if ours.batch_first else (tokens, *batch, width) for tokens, width in sizes
    ]
    arrays = [normal(shape, FLOAT64, str(place)) for place, shape in enumerate(shapes)]
    given = {
        key: torch.tensor(mask) if isinstance(mask, np.ndarray) else mask for key, mask in keywords.items()
    }
    expected, expected_weights = theirs(*map(torch.tensor, arrays), **given)
    found, weights = ours(fn.Tensor(arrays[0]), *arrays[1:], **keywords)
    np.testing.assert_allclose(found.numpy(), expected.detach(), 1e-10, 1e-12, strict=True)
    assert (weights is None) == (not need_weights)
    if need_weights:
        np.testing.assert_allclose(weights.numpy(), expected_weights.detach(), 1e-10, 1e-12, strict=True)
    (found**2).sum().backward()
    (expected**2).sum().backward()
    for parameter, twin in zip(ours.parameters(), theirs.parameters(), strict=True):
        np.testing.assert_allclose(parameter.grad.numpy(), twin.grad, 1e-9, 1e-11)
    for layer in (ours.eval(), fn.compile(ours)):
        np.testing.assert_allclose(layer(*arrays, **keywords)[0], expected.detach(), 1e-10, 1e-12)


@pytest.mark.parametrize("order", [2, 1, 3.5, "inf", 0])
@pytest.mark.parametrize("limit", [0.5, 1e6])
def test_clipping(order, limit):
    grads = [normal(shape) for shape in ((300, 300), (5,), ())]
    ours = [fn.Tensor(np.zeros_like(grad), requires_grad=True) for grad in grads]
    theirs = [torch.zeros(grad.shape, dtype=torch.float64) for grad in grads]
    for parameter, twin, grad in zip(ours, theirs, grads):
        parameter.grad, twin.grad = grad, torch.tensor(grad).double()
    unused = fn.Tensor(np.ones(2), requires_grad=True)
    total = fn.nn.utils.clip_grad_norm_(iter([*ours, unused]), limit, order)
    assert total.item() == pytest.approx(torch.nn.utils.clip_grad_norm_(theirs, limit, order).item(), 1e-5)
    for parameter, twin in zip(ours, theirs):
        np.testing.assert_allclose(parameter.grad.numpy(), twin.grad, 1e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_l1_loss(reduction):
    x, target = normal((5, 7)), normal((5, 7), seed="target")
    target[0] = x[0]
    ours, theirs = fn.Tensor(x, requires_grad=True), torch.tensor(x, requires_grad=True)
    found = fn.nn.L1Loss(reduction=reduction)(ours, target)
    expected = torch.nn.L1Loss(reduction=reduction)(theirs, torch.tensor(target))
    np.testing.assert_allclose(found.numpy(), expected.detach(), 1e-6)
    found.sum().backward()
    expected.sum().backward()
    np.testing.assert_allclose(ours.grad.numpy(), theirs.grad, 1e-6)
