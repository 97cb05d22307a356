"""Fourier transforms against NumPy's in float64, both as products (short) and as FFTs (long)."""

import numpy as np
import pytest
from arrays import assert_within, normal
from onnx_files import load


def as_complex(x):
    return x.astype(float) @ [1, 1j][: x.shape[-1]]


def check(found, expected):
    assert found.dtype == np.float32
    assert_within(found, np.stack([expected.real, expected.imag], -1)[..., : found.shape[-1]], 1e-4)


@pytest.mark.parametrize(("given", "length"), [(12, 12), (12, 7), (5, 16), (300, 300), (300, 171), (90, 256)])
@pytest.mark.parametrize(
    ("name", "parts"), [("fft", 1), ("fft", 2), ("ifft", 1), ("ifft", 2), ("rfft", 1), ("irfft", 2)]
)
def test_dft(name, parts, given, length):
    body = f"y = DFT<inverse={int('i' in name)}, onesided={int('r' in name)}>(x, length, axis)"
    model = load(f"(float[n, {given}, 3, {parts}] x) => (float[] y)", body, 20, length=length, axis=1)
    for batch in (2, 0):
        x = normal((batch, given, 3, parts))
        check(
            model(x),
            getattr(np.fft, name)(as_complex(x).real if name == "rfft" else as_complex(x), length, 1),
        )


@pytest.mark.parametrize(("length", "step"), [(20, 5), (4, 9), (400, 160)])
@pytest.mark.parametrize("parts", [1, 2])
def test_stft_of_any_length_takes_one_plan(prepared, length, step, parts):
    body, window = f"y = STFT<onesided={2 - parts}>(x, step, window)", normal((length,))
    model = load(f"(float[b, n, {parts}] x) => (float[] y)", body, step=step, window=window)
    for batch, samples in [(2, 1000), (1, 777), (3, 401)]:
        x = normal((batch, samples, parts))
        frames = np.lib.stride_tricks.sliding_window_view(as_complex(x), length, 1)[:, ::step]
        check(model(x), np.fft.fft(frames * window)[..., : length // 2 + 1 if parts == 1 else None])
    assert len(prepared) == 1
    with pytest.raises(ValueError, match="do not fit"):
        model(normal((1, length - 1, parts)))


def test_a_window_of_any_size(prepared):
    model = load("(int64 n) => (float[] y)", "y = BlackmanWindow<periodic=0>(n)")
    for size in (10, 33, 400):
        assert_within(model(np.int64(size)), np.blackman(size), 1e-6)
    assert len(prepared) == 2
