"""The ResNet-18 example, with its real weights, on a photograph of a cat."""

import re
import sys
from pathlib import Path

import numpy as np
import oracles
import plans
import pytest
import skimage.data
from arrays import assert_within
from cases import each_isa
from PIL import Image
from processes import run

import fastnorm as fn

SCRIPT = plans.EXAMPLES / "resnet18.py"
PHOTOGRAPH = Path(skimage.data.__file__).with_name("chelsea.png")
IMAGENET_CATS = range(281, 286)


@pytest.fixture(scope="module")
def example():
    return plans.example("resnet18")


@pytest.fixture(scope="module")
def weights(example):
    return example.load_weights()


def exact_logits(weights, x):
    def conv_norm(x, conv, norm, stride=1):
        filters = weights[f"{conv}.weight"]
        x = oracles.conv2d(x, filters, stride=stride, padding=filters.shape[2] // 2)
        return oracles.batch_norm(
            x, *(weights[f"{norm}.{key}"] for key in ("running_mean", "running_var", "weight", "bias"))
        )

    x = oracles.max_pool2d(np.maximum(conv_norm(x, "conv1", "bn1", 2), 0), 3, stride=2, padding=1)
    for name in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
        shrinks = f"{name}.downsample.0.weight" in weights
        shortcut = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if shrinks else x
        x = np.maximum(conv_norm(x, f"{name}.conv1", f"{name}.bn1", 2 if shrinks else 1), 0)
        x = np.maximum(conv_norm(x, f"{name}.conv2", f"{name}.bn2") + shortcut, 0)
    return x.mean((2, 3)) @ weights["fc.weight"].T + weights["fc.bias"]


def test_the_logits_match_float64(example, weights):
    x = example.preprocess(Image.open(PHOTOGRAPH))
    assert (x.shape, x.dtype) == ((1, 3, 224, 224), np.float32)
    exact = exact_logits(weights, x)
    assert exact.argmax() in IMAGENET_CATS
    for name in each_isa():
        model = example.ResNet18(weights)
        assert_within(model(x), exact, 1e-3, name)
        assert_within(fn.compile(model)(x), exact, 1e-3, f"{name}, compiled")


def test_the_command_line_names_a_cat_without_pytorch():
    finished = run(sys.executable, "-X", "importtime", str(SCRIPT), str(PHOTOGRAPH), timeout=300)
    assert finished.returncode == 0, finished.stderr[-2000:]
    assert any(word in finished.stdout for word in ("cat", "tabby", *map(str, IMAGENET_CATS)))
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "fastnorm" in imported and "torch" not in imported


def test_without_a_photograph_it_classifies_a_sample_and_prints_its_time(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT)])
    example.main()
    printed = capsys.readouterr().out
    assert "palace" in printed and re.search(r"A call takes [\d.]+ ms", printed)
