"""Layers against PyTorch's on odd arguments, odd inputs, and attributes that are changed later."""

import warnings

import numpy as np
import pytest
import torch
from arrays import BFLOAT16, normal
from plans import assert_close

import fastnorm as fn
from fastnorm import nn

IMAGE, EMPTY, WIDER, PIXELS = (3, 4, 6, 5), (0, 4, 6, 5), (2, 6, 3, 3), (2, 4, 1, 1)
TRACKED, STATELESS = {"track_running_stats": True}, {"affine": False, "track_running_stats": False}
EVAL, UNTRACK = {"training": False}, {"track_running_stats": False}
# A layer's name, arguments and options, then steps: the shape of an input, or attributes to set.
STORIES = [
    *(
        ("Flatten", axes, {}, IMAGE, (2, 3), (3,), ())
        for axes in [(2, 1), (-1, 1), (0, -1), (1, 1), (), (0, 4)]
    ),
    *(
        (name, (4,), options, *steps)
        for name in ("BatchNorm2d", "InstanceNorm2d")
        for options in (TRACKED, TRACKED | {"momentum": None}, STATELESS, UNTRACK | {"affine": True})
        for steps in [
            (IMAGE, UNTRACK, IMAGE, EVAL, IMAGE, TRACKED, IMAGE),
            (WIDER, PIXELS, EVAL, WIDER, PIXELS, (1, 4, 1, 1)),
            ({"num_batches_tracked": None}, IMAGE, {"momentum": 0.5, "eps": 0.1}, IMAGE),
            ({"running_mean": None, "running_var": None}, IMAGE, EVAL, IMAGE),
        ]
    ),
    ("BatchNorm2d", (4,), {"momentum": None}, IMAGE, EMPTY, IMAGE, (2, 4, 0, 3), IMAGE, EVAL, EMPTY),
    ("BatchNorm1d", (4,), {"bias": False}, (0, 4), (2, 4), (1, 4, 2), IMAGE),
    ("InstanceNorm2d", (4,), {}, WIDER[1:], EMPTY, (4, 5)),
    *(
        ("GroupNorm", (2, 4), {"affine": affine}, WIDER, (2, 5, 3), (3, 4), EMPTY, (4,))
        for affine in (True, False)
    ),
    *((name, (5,), {}, EMPTY, (5,), WIDER, ()) for name in ("LayerNorm", "RMSNorm")),
    ("LayerNorm", (torch.Size([6, 5]),), {"elementwise_affine": False}, IMAGE, (5,), WIDER),
    ("Linear", (5, 2), {}, EMPTY, WIDER, (), {"bias": None}, IMAGE),
    ("Conv2d", (4, 2, 3), {"stride": (2,), "padding": [1], "dilation": (2,)}, IMAGE, EMPTY, WIDER, (4, 5)),
    ("Conv2d", (4, 2, 3), {}, IMAGE, {"stride": (2,), "padding": (1, 0)}, IMAGE, PIXELS),
    *(
        ("Conv2d", (4, 2, (2, 3)), {"padding": "same", "padding_mode": mode}, IMAGE, EMPTY, IMAGE[1:])
        for mode in ("reflect", "replicate", "circular")
    ),
    *(
        (name, arguments, {"ceil_mode": True}, IMAGE, EMPTY, PIXELS, (6, 5), {"kernel_size": 4}, IMAGE)
        for name in ("MaxPool2d", "AvgPool2d")
        for arguments in [((3,), (2,), (1,)), ([2],), (3, (1, 2, 3))]
    ),
    ("MaxPool2d", (2,), {"dilation": (1,)}, IMAGE),
    ("AdaptiveAvgPool2d", ([7, 3],), {}, IMAGE, EMPTY, PIXELS, (6, 5), {"output_size": 2}, IMAGE),
    ("Upsample", (), {"scale_factor": (1.1, 0.5), "mode": "bilinear"}, IMAGE, EMPTY, PIXELS),
    ("Upsample", ((3,),), {}, IMAGE),
    ("Upsample", (1,), {"mode": "bilinear", "align_corners": True}, IMAGE, {"size": (2, 9)}, IMAGE),
    *((name, (), {}, (), EMPTY) for name in ("ReLU", "LeakyReLU", "SiLU", "GELU", "Sigmoid")),
]


def outcome(call, *arguments, **options):
    """The result, or None for a refusal, and whether there was a warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            return call(*arguments, **options), bool(caught)
        except (ValueError, RuntimeError, IndexError):
            return None, False


@pytest.mark.parametrize("kind", ["array", "Tensor", "compiled"])
@pytest.mark.parametrize("story", STORIES, ids=lambda story: story[0])
def test_a_layer_answers_warns_and_refuses_as_pytorchs_does(story, kind):
    name, arguments, options, *steps = story
    ours, theirs = (outcome(getattr(package, name), *arguments, **options)[0] for package in (nn, torch.nn))
    if ours is None:
        # PyTorch checks its arguments only when called.
        assert theirs is None or outcome(theirs, torch.zeros(IMAGE))[0] is None
        return
    ours.load_state_dict(theirs.state_dict())
    call = {"array": ours, "Tensor": lambda x: ours(fn.Tensor(x)).numpy(), "compiled": fn.compile(ours)}[kind]
    for place, step in enumerate(steps):
        if isinstance(step, dict):
            for layer in (ours, theirs):
                for attribute, value in step.items():
                    setattr(layer, attribute, value)
            continue
        x, before = (
            np.asarray(normal(step, seed=place)),
            {key: tensor.clone() for key, tensor in theirs.state_dict().items()},
        )
        (found, warned), (expected, should_warn) = outcome(call, x), outcome(theirs, torch.tensor(x))
        assert (found is None) == (expected is None), step
        if expected is None:
            # PyTorch counts a batch that it goes on to refuse.
            for key, tensor in theirs.state_dict().items():
                tensor.copy_(before[key])
        else:
            assert_close(found, expected.detach(), 1e-4, str(step))
            assert warned == should_warn, step
        assert list(ours.state_dict()) == list(theirs.state_dict())
        assert_close(list(ours.state_dict().values()), list(theirs.state_dict().values()), label=str(step))


@pytest.mark.parametrize(
    ("layer", "attribute", "value"),
    [
        (nn.MaxPool2d, "dilation", 2),
        (nn.MaxPool2d, "return_indices", True),
        (nn.AvgPool2d, "divisor_override", 3),
    ],
)
def test_an_unsupported_option_is_refused_also_when_set_later(layer, attribute, value):
    setattr(pool := layer(2), attribute, value)
    with pytest.raises(ValueError, match=attribute):
        pool(normal(IMAGE))


def test_long_uneven_windows_of_bfloat16():
    found = nn.AdaptiveAvgPool2d(2)(np.ones((1, 1, 3, 1001), BFLOAT16))
    expected = torch.nn.AdaptiveAvgPool2d(2)(torch.ones((1, 1, 3, 1001), dtype=torch.bfloat16))
    assert found.dtype == BFLOAT16 and found.astype(float).tolist() == expected.tolist()


def test_the_default_eps_of_rms_norm_in_float16():
    x = normal(IMAGE, np.float16) / 100
    expected = torch.nn.RMSNorm(5, dtype=torch.float16)(torch.tensor(x)).detach()
    assert_close(nn.RMSNorm(5, dtype=np.float16)(x), expected, 2e-3)
