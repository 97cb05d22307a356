"""The U-Net, training, Dask and GPT-2 examples."""

import re
import sys

import numpy as np
import pytest
import torch
from arrays import each_layout, normal
from onnx_peers import export
from plans import EXAMPLES, assert_close, example, steps
from processes import output_of
from torch_networks import twin

import fastnorm as fn


@each_layout
def test_the_unet_matches_pytorch_in_float64(layout):
    model, x = example("unet").seeded_unet(), layout(normal((1, 16, 96, 80)))
    exact = twin(model).double()(torch.tensor(x).double()).detach().float()
    with fn.no_grad():
        for result in (model(x), model(fn.Tensor(x)), fn.compile(model)(x)):
            assert_close(result, exact, 1e-4)


def test_the_3d_unet_matches_pytorch_in_float64(tmp_path):
    np.random.seed(0)
    model, x = example("unet3d").UNet3d(), normal((2, 1, 32, 16, 48))
    exported = fn.onnx.load(export(twin(model), x, tmp_path / "unet.onnx", free_axes=[0, 2, 3, 4]))
    exact = twin(model).double()(torch.tensor(x).double()).detach().float()
    with fn.no_grad():
        for result in (model(x), fn.compile(model)(x), exported(x)):
            assert_close(result, exact, 3e-4)
    assert "NumPy" not in exported.explain({"x": x})


def test_training_reaches_95_percent():
    assert example("train_digits").main() > 0.95


def test_training_follows_pytorch_for_20_steps():
    digits = example("train_digits")
    np.random.seed(0)
    ours, (images, _, labels, _) = digits.network(), digits.digits()
    theirs = twin(ours)
    optimizer = torch.optim.SGD(theirs.parameters(), digits.RATE)
    own = fn.optim.SGD(ours.parameters(), digits.RATE)
    for batch in np.arange(20 * 32).reshape(20, 32):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(
            theirs(torch.tensor(images[batch])), torch.tensor(labels[batch])
        )
        loss.backward()
        optimizer.step()
        assert digits.step(ours, own, images[batch], labels[batch]) == pytest.approx(loss.item(), rel=2e-3)
    assert_close(list(ours.state_dict().values()), list(theirs.state_dict().values()), 2e-3)


def test_dask_chunks_match_the_whole_image():
    output = output_of(sys.executable, str(EXAMPLES / "dask_overlap.py"), timeout=180)
    chunks, difference = re.fullmatch(r"(\d+) chunks.*: (.*)", output).groups()
    assert int(chunks) > 4 and float(difference) < 2e-4


def test_gpt2_has_13_layer_norms_and_generates_the_same_tokens():
    gpt2 = example("gpt2")
    model, tokenizer = gpt2.GPT2(), gpt2.load_tokenizer()
    prompt, compiled = tokenizer.encode("The capital of France is").ids, fn.compile(model.logits)
    tokens = gpt2.generate(model, compiled, prompt, 10)
    assert tokens == gpt2.generate(model, model.logits, prompt, 10) and "French" in tokenizer.decode(tokens)
    found = steps(compiled.explain(model.embed(np.array(tokens)), np.array(0)))
    assert sum(step.endswith("layer_norm") for step in found) == 13
