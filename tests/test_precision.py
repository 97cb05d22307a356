"""A precision reaches the kernels, however the call is made."""

import pickle

import numpy as np
import onnx
import oracles
import pytest
from arrays import assert_same_bits, normal
from onnx_files import model_of

import fastnorm as fn
from fastnorm.cli import main
from fastnorm.launch.conv import winograd_costs
from fastnorm.launch.matmul import integer_weights
from fastnorm.runtime.precision import PRECISIONS

WEIGHT = normal((64, 64, 3, 3))
MODEL = model_of("(float[n, 64, h, w] x) => (float y)", "y = Conv<pads=[1, 1, 1, 1]>(x, w)", w=WEIGHT)


def convolve(x, **options):
    return fn.conv2d(x, WEIGHT, padding=1, **options)


def again(thing):
    return pickle.loads(pickle.dumps(thing))


def layer(precision):
    conv = fn.nn.Conv2d(64, 64, 3, padding=1, bias=False)
    conv.load_state_dict({"weight": WEIGHT})
    return fn.compile(conv, precision=precision)


def command(precision, x):
    onnx.save(MODEL, "model.onnx")
    np.save("x.npy", x)
    assert main(["run", "model.onnx", "x.npy", "-o", "y.npy", "--precision", precision]) == 0
    return np.load("y.npy")


CALLS = {
    "conv2d": lambda p, x: convolve(x, precision=p),
    "Tensor": lambda p, x: convolve(fn.Tensor(x), precision=p),
    "prepared": lambda p, x: again(fn.PreparedConv2d(WEIGHT, padding=1, precision=p))(x),
    "compiled": lambda p, x: fn.compile(precision=p)(convolve)(x),
    "exact": lambda p, x: fn.compile(convolve, exact=True, precision=p)(x),
    "inside a compiled function": lambda p, x: fn.compile(lambda x: convolve(x, precision=p))(x),
    "nested": lambda p, x: fn.compile(fn.compile(convolve, precision=p))(x),
    "pickled": lambda p, x: fn.no_grad()(again(layer(p)))(x),
    "recording gradients": lambda p, x: layer(p)(fn.Tensor(x)).detach(),
    "ONNX": lambda p, x: again(fn.onnx.load(MODEL.SerializeToString(), precision=p))(x),
    "command": command,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_huge_pixel_leaves_other_windows_alone(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = normal((1, 64, 24, 24))
    expected, x[0, :, 13, 13] = convolve(x, algorithm="direct"), 1e30
    results = [np.asarray(call(precision, x)) for precision in ("high", "default")]
    assert [(abs(y - expected) > 1e-3).any((0, 1)).sum() for y in results] == [9, 9]
    # The default still takes Winograd's method elsewhere.
    assert (results[0] != results[1]).mean() > 0.5


@pytest.mark.parametrize("name", [name for name in CALLS if name != "exact"])
def test_fast_rounds_to_16_bits(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(integer_weights, "_int16_is_faster", lambda: True)
    monkeypatch.setattr(winograd_costs, "int16_pays", lambda *_: True)
    x = normal((1, 64, 24, 24))
    exact = oracles.conv2d(x, WEIGHT, padding=1)
    errors = [np.linalg.norm(np.asarray(CALLS[name](p, x)) - exact) for p in ("default", "fast")]
    assert 10 * errors[0] < errors[1] < 3e-3 * np.linalg.norm(exact)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "exact"])
def test_int8_leaves_a_wider_window_to_fast(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = normal((1, 64, 24, 24))
    assert_same_bits(*(np.asarray(CALLS[name](precision, x)) for precision in ("int8", "fast")))


@pytest.mark.parametrize("wrap", [lambda f: f, fn.compile], ids=["alone", "nested"])
def test_products_are_plain_sums(wrap):
    x = normal((40, 200)) * np.float32(10.0) ** np.linspace(-12, 12, 200, dtype="f")
    identity = np.eye(200, dtype="f")
    fn.compile(lambda x: x @ identity)(x)
    assert_same_bits(wrap(fn.compile(lambda x: x @ identity, precision="high"))(x), x)


@pytest.mark.parametrize("stride", [1, 2])
def test_fast_transposed_windows_that_do_not_overlap_take_a_bias(stride, monkeypatch):
    monkeypatch.setattr(integer_weights, "_int16_is_faster", lambda: True)
    x, weight, bias = normal((2, 64, 3, 5)), normal((64, 50, stride, stride)), normal((50,))
    # The convolution after it asks for the channels last.
    body = f"r = ConvTranspose<strides={[stride] * 2}>(x, w, b)  y = Conv(r, identity)"
    identity = np.eye(50, dtype="f")[..., None, None]
    model = model_of("(float[n, 64, h, v] x) => (float y)", body, identity=identity, w=weight, b=bias)
    exact = np.einsum("nchw,coij->nohiwj", x, weight, dtype=float).reshape(2, 50, 3 * stride, -1)
    found = fn.onnx.load(model.SerializeToString(), precision="fast")(x)
    np.testing.assert_allclose(found, exact + bias[:, None, None], 0, 0.01)


def test_wrong_choices():
    x = normal((1, 64, 8, 8))
    with pytest.raises(ValueError, match="'winograd' cannot go with precision 'high'"):
        convolve(x, algorithm="winograd", precision="high")
    with pytest.raises(ValueError, match="'winograd' cannot go with precision 'high'"):
        fn.compile(lambda x: convolve(x, algorithm="winograd"), precision="high")(x)
    for precision in ("fast", "int8"):
        with pytest.raises(ValueError, match=f"exact=True cannot go with precision '{precision}'"):
            CALLS["exact"](precision, x)
    for call in ("conv2d", "prepared", "compiled", "ONNX"):
        with pytest.raises(ValueError, match="precision must be one of"):
            CALLS[call]("highest", x)


def test_the_command_line_explains_each_precision(capsys):
    with pytest.raises(SystemExit):
        main(["profile", "--help"])
    said = capsys.readouterr().out
    assert all(f"{name}:" in said for name in PRECISIONS if name != "default")
