"""Constructors of cases, with seeded inputs. The list of cases is in `suites`."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from .model import Arrays, Case
from .oracle import oracles

Shape = tuple[int, ...]

DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32, "float64": np.float64}
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": Case.tolerance, "float64": 1e-10}


def label(shape: Shape) -> str:
    return "x".join(map(str, shape))


def normal(rng: np.random.Generator, *shape: int, dtype: str = "float32") -> np.ndarray:
    return rng.standard_normal(shape, np.float32).astype(DTYPES[dtype], copy=False)


def conv(
    inputs: int,
    outputs: int,
    size: tuple[int, int],
    *,
    kernel: int = 3,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    batch: int = 1,
) -> Case:
    """A convolution with a bias, padded so that stride 1 keeps the size."""
    fan_in = inputs // groups * kernel**2

    def make(rng: np.random.Generator) -> Arrays:
        return {
            "x": normal(rng, batch, inputs, *size),
            "weight": normal(rng, outputs, inputs // groups, kernel, kernel) / fan_in**0.5,
            "bias": normal(rng, outputs),
        }

    unusual = {"stride": stride, "dilation": dilation, "groups": groups, "batch": batch}
    name = f"{kernel}x{kernel} {inputs}->{outputs} at {label(size)}"
    name += "".join(f", {key} {value}" for key, value in unusual.items() if value != 1)
    options = {"stride": stride, "padding": kernel // 2 * dilation, "dilation": dilation, "groups": groups}
    pixels = batch * ((size[0] - 1) // stride + 1) * ((size[1] - 1) // stride + 1)
    return Case(name, "conv2d", make, options, flops=2 * pixels * outputs * fan_in)


def resize(shape: Shape, size: tuple[int, int], *, align_corners: bool = False) -> Case:
    name = f"resize {label(shape)} to {label(size)}" + (", aligned" if align_corners else "")
    options = {"size": size, "align_corners": align_corners}
    # The peers compute coordinates in float32, which costs them digits on a wide image.
    return Case(name, "resize", lambda rng: {"x": normal(rng, *shape)}, options, tolerance=1e-3)


def photo(shape: Shape, size: tuple[int, int], mode: str = "bilinear", dtype: str = "uint8") -> Case:
    def make(rng: np.random.Generator) -> Arrays:
        # Waves under a little noise, on which OpenCV's other filter gives nearly the same.
        rows, columns = np.ogrid[: shape[0], : shape[1]]
        waves = (110 + 100 * np.sin(rows / 90) * np.cos(columns / 70)).astype(np.uint8)
        x = waves.reshape(shape[:2] + (1,) * len(shape[2:])) + rng.integers(0, 16, shape, np.uint8)
        return {"x": x.astype(dtype, copy=False)}

    name = f"{label(shape)} to {label(size)}, {mode}" + (f", {dtype}" if dtype != "uint8" else "")
    return Case(name, "resize_image", make, {"size": size, "mode": mode}, tolerance=2 / 255)


def pool(op: str, shape: Shape, kernel: int, stride: int, padding: int = 0) -> Case:
    name = f"{op} {kernel}x{kernel}, stride {stride}, {label(shape)}"
    options = {"kernel_size": kernel, "stride": stride, "padding": padding}
    return Case(name, op, lambda rng: {"x": normal(rng, *shape)}, options)


def norm(op: str, shape: Shape, dtype: str = "float32", **options: object) -> Case:
    """Any norm, forward or backward, with its weight (and bias) and the default eps."""
    kind = op.removesuffix("_backward")
    backward = kind != op
    width = shape[-1] if kind in ("layer_norm", "rms_norm") else shape[1]

    def make(rng: np.random.Generator) -> Arrays:
        def parameter(low: float, high: float) -> np.ndarray:
            return rng.uniform(low, high, width).astype(DTYPES[dtype])

        # weight / divisor < 1, so that repeating a call in place never reaches infinity.
        arrays = {"x": normal(rng, *shape, dtype=dtype), "weight": parameter(0.5, 1)}
        if backward:
            arrays["grad"] = normal(rng, *shape, dtype=dtype)
        elif kind != "rms_norm":
            arrays["bias"] = parameter(-1, 1)
        if op == "batch_norm_backward":
            _, mean, var = oracles.batch_norm_train(arrays["x"])
            arrays |= {"mean": mean.astype(np.float32), "var": var.astype(np.float32)}
        elif op in ("batch_norm", "channel_norm"):
            spread = "var" if op == "batch_norm" else "divisor"
            arrays |= {"mean": parameter(-1, 1), spread: parameter(1, 2)}
        return arrays

    name = f"{kind} + {options['activation']}" if "activation" in options else kind
    name += f" {label(shape)}"
    name += f", groups {options['num_groups']}" if "num_groups" in options else ""
    name += f", {dtype}" if dtype != "float32" else ""
    return Case(name, op, make, options, TOLERANCES[dtype])


def in_turn(rows: int, width: int) -> Case:
    """A NumPy matrix product, then a layer norm of it."""
    alone = norm("layer_norm", (rows, width))

    def make(rng: np.random.Generator) -> Arrays:
        return alone.inputs(rng) | {"matrix": normal(rng, width, width)}

    def oracle(x: np.ndarray, matrix: np.ndarray, **affine: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        product = x.astype(np.float64) @ matrix
        return product, oracles.layer_norm(product, **affine)

    name = f"{rows}x{width} @ {width}x{width}, layer_norm"
    return replace(alone, name=name, op="in_turn", inputs=make, oracle=oracle)
