"""Five steps from the same weights give PyTorch's losses."""

import numpy as np
import pytest
import torch
from arrays import assert_within, normal

import fastnorm as fn

LABELS = np.random.default_rng(0).integers(5, size=(6, 8, 8))
IMAGES, WEIGHT = normal((6, 3, 8, 8)), 1 + normal(5) ** 2


def segmenter(nn, _):
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.PReLU(8), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.Hardswish(), nn.Upsample(scale_factor=2)),
        *(nn.Conv2d(8, 8, 1), nn.ReLU6(), nn.Conv2d(8, 5, 1)),
    )


def transformer(nn, attend):
    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.norm = nn.Embedding(5, 16, padding_idx=0), nn.LayerNorm(16)
            self.mix, self.head = nn.Linear(16, 48, bias=False), nn.Linear(16, 5)

        def forward(self, ids):
            mixed = self.mix(self.norm(x := self.embedding(ids)))
            return self.head(x + attend(mixed[..., :16], mixed[..., 16:32], mixed[..., 32:])).swapaxes(1, -1)

    return Transformer()


SHARES = fn.softmax(normal((6, 5, 8, 8)), 1)
LOSSES = {
    "labels": (lambda nn, to: nn.CrossEntropyLoss(to(WEIGHT), ignore_index=3, label_smoothing=0.1), LABELS),
    "probabilities": (lambda nn, to: nn.CrossEntropyLoss(to(WEIGHT), label_smoothing=0.1), SHARES),
    "squares": (lambda nn, to: nn.MSELoss(), SHARES),
    "logits": (lambda nn, to: nn.BCEWithLogitsLoss(pos_weight=to(WEIGHT[:, None, None])), SHARES),
    "binary": (lambda nn, to: lambda y, target: nn.BCELoss()(y.sigmoid(), target), SHARES),
}
OPTIMIZERS = [
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
    ("Adam", {"lr": 0.01, "amsgrad": True, "weight_decay": 0.01}),
    ("AdamW", {"lr": 0.01}),
]


def losses(model, optimizer, loss, x, target, steps):
    found = []
    for _ in range(steps):
        optimizer.zero_grad()
        (value := loss(model(x), target)).backward()
        optimizer.step()
        found.append(value.item())
    return np.array(found)


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("network", "x"), [(segmenter, IMAGES), (transformer, LABELS[::-1].copy())])
def test_five_steps_and_five_more_from_each_others_state(network, x, loss, name, options):
    torch.manual_seed(0)
    attend = torch.nn.functional.scaled_dot_product_attention
    theirs = network(torch.nn, lambda *qkv: attend(*qkv, is_causal=True))
    ours = network(fn.nn, lambda *qkv: fn.attention(*qkv, causal=True))
    ours.load_state_dict(theirs.state_dict())
    (make, target), sides = LOSSES[loss], []
    for library, model, to in ((fn, ours, fn.Tensor), (torch, theirs, torch.tensor)):
        optimizer = getattr(library.optim, name)(model.parameters(), **options)
        sides.append((model, optimizer, make(library.nn, to), to(x), to(target), 5))
    assert_within(losses(*sides[0]), losses(*sides[1]), 1e-4)

    state, their_state = sides[0][1].state_dict(), sides[1][1].state_dict()
    assert [group.keys() for group in state["param_groups"]] == [
        group.keys() for group in their_state["param_groups"]
    ]
    sides[0][1].load_state_dict(their_state)
    state["state"] = {
        at: {key: torch.tensor(array) for key, array in kept.items()} for at, kept in state["state"].items()
    }
    sides[1][1].load_state_dict(state)
    assert_within(losses(*sides[0]), losses(*sides[1]), 1e-4)
