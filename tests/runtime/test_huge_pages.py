"""A large model's small layers share chunks of memory."""

import numpy as np
from arrays import assert_within, normal
from onnx_files import load

from fastnorm.runtime.huge_pages import WeightPages, in_weight_pages

FLOAT32 = np.dtype(np.float32)


def test_arrays_lie_side_by_side_and_on_cache_lines():
    with WeightPages(1 << 30).in_use():
        arrays = [in_weight_pages(400_001, FLOAT32) for _ in range(30)]
        assert in_weight_pages(1 << 20, FLOAT32) is None
    for number, array in enumerate(arrays):
        array[:] = number
    assert all(array.shape == (400_001,) and (array == number).all() for number, array in enumerate(arrays))
    assert not any(array.ctypes.data % 64 for array in arrays)
    assert len({id(array.base) for array in arrays}) == 2


def test_small_models_and_plain_calls_share_nothing():
    with WeightPages(1 << 20).in_use():
        assert in_weight_pages(100, FLOAT32) is None
    assert in_weight_pages(100, FLOAT32) is None


def test_a_large_model_packs_its_layers_there(monkeypatch):
    sizes, take = [], WeightPages.take
    monkeypatch.setattr(WeightPages, "take", lambda pages, size: sizes.append(size) or take(pages, size))
    weights = {f"w{layer}": normal((512, 512), seed=layer) / 22 for layer in range(33)}
    body = " ".join(f"x{layer + 1} = MatMul(x{layer}, w{layer})" for layer in range(33))
    model, x = load("(float[1, 512] x0) => (float x33)", body, **weights), normal((1, 512))
    exact = np.linalg.multi_dot([x.astype(float), *weights.values()])
    assert_within(model(x), exact, 1e-4 * abs(exact).max())
    assert sizes == [1 << 20] * 33
