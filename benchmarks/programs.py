"""NumPy programs that are timed compiled, and their cases."""

from collections.abc import Callable

import numpy as np

from .cases import Shape, label, normal
from .model import Arrays, Case


def products(x: np.ndarray, matrix: np.ndarray, *, steps: int) -> np.ndarray:
    for _ in range(steps):
        x = x @ matrix
    return x


def activations(x: np.ndarray, g: np.ndarray) -> np.ndarray:
    return np.where(x > 0, x, g * x) * np.clip(x + 3, 0, 6) / 6 - abs(x)


def _case(title: str, program: Callable[..., object], make: Callable[..., Arrays], **constants: int) -> Case:
    def oracle(name: str, constants: dict[str, int], **arrays: np.ndarray) -> np.ndarray:
        return program(*(array.astype(np.float64) for array in arrays.values()), **constants)

    return Case(title, "program", make, {"name": program.__name__, "constants": constants}, oracle=oracle)


def tiny_steps(steps: int, size: int) -> Case:
    def make(rng: np.random.Generator) -> Arrays:
        # Orthogonal, so that the values neither vanish nor blow up.
        return {"x": normal(rng, size, size), "matrix": np.linalg.qr(normal(rng, size, size)).Q}

    return _case(f"one of {steps} products of {size}x{size}", products, make, steps=steps)


def elementwise(shape: Shape) -> Case:
    def make(rng: np.random.Generator) -> Arrays:
        return {"x": normal(rng, *shape), "g": normal(rng, shape[1], 1, 1)}

    return _case(label(shape), activations, make)
