"""A user's program, which mypy checks in `make lint` and nothing runs.

Each line that must be rejected ignores that very error, and mypy reports an ignore that is not needed.
"""

from typing import assert_type

import numpy as np

import fastnorm as fn

x = np.ones((1, 4, 8, 8), np.float32)
t = fn.Tensor(x)


class Foreign:
    """Has what PyTorch's tensors have."""

    __array_priority__ = 1000


def arrays_give_arrays() -> None:
    assert_type(fn.layer_norm(x, eps=1e-6), np.ndarray)
    assert_type(fn.layer_norm([1.0, 2.0], [1, 1]), np.ndarray)
    assert_type(fn.rms_norm(Foreign()), np.ndarray)
    assert_type(fn.resize(x=x, size=(2, 2), out=x), np.ndarray)
    assert_type(fn.add_rms_norm(x, x), tuple[np.ndarray, np.ndarray])
    assert_type(fn.batch_norm_train(x).mean, np.ndarray)
    assert_type(fn.PreparedConv2d(x)(x), np.ndarray)


def tensors_give_tensors() -> None:
    assert_type(fn.layer_norm(t), fn.Tensor)
    assert_type(fn.conv2d(x, t, padding="same"), fn.Tensor)
    assert_type(fn.group_norm(t, 2, x, out=t), fn.Tensor)
    assert_type(fn.batch_norm_train(t).var, fn.Tensor)
    assert_type(fn.PreparedConv2d(x)(t, residual=x), fn.Tensor)
    assert_type(fn.Tensor(x).relu(), fn.Tensor)
    assert_type(t.silu_().layer_norm_(t, eps=1e-6).sigmoid().batch_norm_(x, x), fn.Tensor)
    assert_type((-t + 1).exp() @ (2 * t), fn.Tensor)
    assert_type(t.sum(0) > 0, fn.Tensor)


@fn.compile
def bare(x: np.ndarray, scale: float = 1) -> np.ndarray:
    return fn.rms_norm(x) * scale


@fn.compile(exact=True)
@fn.no_grad()
def exact(x: fn.Tensor) -> fn.Tensor:
    return x.gelu()


class Block(fn.nn.Module):
    @fn.compile
    def forward(self, x: fn.Tensor) -> fn.Tensor:
        x += 1
        return x


def compiling_keeps_types() -> None:
    assert_type(bare(x, scale=2), np.ndarray)
    assert_type(exact(t), fn.Tensor)
    assert_type(Block().forward(t), fn.Tensor)
    assert_type(bare.explain(x), str)
    assert_type(Block().forward.stablehlo(t), str)
    assert_type(fn.compile(fn.nn.ReLU()).explain(x), str)
    assert_type(fn.compile(fn.layer_norm).explain(x), str)
    fn.compile(fn.add_rms_norm)(x, x)
    fn.compile(fn.softmax, exact=True)(t, axis=0).relu()
    assert_type(fn.onnx.load(b"").explain({"x": x}), str)


def mistakes() -> None:
    fn.layer_norm(x, epsilon=1)  # type: ignore[call-arg]
    fn.resiez(x, 2)  # type: ignore[attr-defined]
    fn.group_norm(x)  # type: ignore[call-arg]
    fn.layer_norm(x, eps="small")  # type: ignore[arg-type]
    fn.layer_norm(None)  # type: ignore[arg-type]
    fn.layer_norm(x).relu()  # type: ignore[attr-defined]
    t.rellu()  # type: ignore[attr-defined]
    t.layer_norm_(epsilon=1)  # type: ignore[call-arg]
    bare(x, scael=2)  # type: ignore[call-arg]
    bare.explian(x)  # type: ignore[attr-defined]
    fn.compile(bare, exakt=True)  # type: ignore[call-overload]
    fn.nn.Linaer(2, 2)  # type: ignore[attr-defined]
