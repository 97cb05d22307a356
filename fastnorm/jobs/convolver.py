"""A convolution's options, and its filters in the forms that the kernels read."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnorm import blas
from fastnorm.arrays.arguments import (
    COMPUTE_TYPES,
    FLOAT64,
    FusedActivation,
    Pair,
    Shape,
    choice,
    floats,
    fused_activation,
    integer,
    shaped,
    window_pair,
)
from fastnorm.arrays.memory import overlaps_askew
from fastnorm.jobs import winograd as _winograd
from fastnorm.jobs.images import (
    Destination,
    Image,
    Window,
    caller_shape,
    fitted,
    has_channels_last,
    image,
    kernel_axes,
)
from fastnorm.jobs.queue import NOW
from fastnorm.runtime import isa
from fastnorm.runtime.threads import get_num_threads

# In multiply-adds for each output.
_TRANSPOSE_COST = 12


class Geometry(NamedTuple):
    windows: tuple[Window, Window]
    padding_after: Pair
    channels: int
    outputs: int
    groups: int

    def output_shape(self, function: str, shape: Shape) -> Shape:
        batch, channels, height, width = shape
        if channels != self.channels:
            raise ValueError(f"{function}: x must have {self.channels} channels, not {channels}")
        (down, across), (below, right) = self.windows, self.padding_after
        rows = (height + down.padding + below - (down.size - 1) * down.dilation - 1) // down.stride + 1
        columns = (
            width + across.padding + right - (across.size - 1) * across.dilation - 1
        ) // across.stride + 1
        if min(rows, columns, height, width) < 1:
            raise ValueError(
                f"{function}: x's plane of {height}x{width} must, with its padding, hold the "
                f"{down.size}x{across.size} filter at dilation {down.dilation, across.dilation}"
            )
        return batch, self.outputs, rows, columns


def geometry_of(
    function: str, weight_shape: Shape, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Geometry:
    if len(weight_shape) != 4 or 0 in weight_shape:
        raise ValueError(
            f"{function}: weight must have the 4 axes (out, in / groups, height, width), none empty, "
            f"not shape {weight_shape}"
        )
    outputs, group_channels, *sizes = weight_shape
    strides, dilations = (
        window_pair(function, "stride", stride, 1),
        window_pair(function, "dilation", dilation, 1),
    )
    groups = integer(function, "groups", groups, 1)
    if outputs % groups:
        raise ValueError(f"{function}: groups must divide the {outputs} output channels, not be {groups}")
    if not isinstance(padding, str):
        totals = [2 * one for one in window_pair(function, "padding", padding, 0)]
    elif choice(function, "padding", padding, ("same", "valid")):
        totals = [0, 0]
    elif strides == (1, 1):
        totals = [(size - 1) * step for size, step in zip(sizes, dilations)]
    else:
        raise ValueError(f"{function}: padding 'same' needs stride 1, not {stride}")
    down, across = map(Window, sizes, strides, dilations, [total // 2 for total in totals])
    after = (totals[0] - down.padding, totals[1] - across.padding)
    return Geometry((down, across), after, group_channels * groups, outputs, groups)


class Convolver:
    """Runs one convolution. It borrows the weights, and prepares each form of them once."""

    def __init__(
        self,
        function: str,
        weight: np.ndarray,
        bias: np.ndarray | None,
        geometry: Geometry,
        activation: FusedActivation,
        algorithm: str = "auto",
        nhwc: bool = False,
    ) -> None:
        self.function, self.weight, self.bias, self.geometry = function, weight, bias, geometry
        self.activation, self.algorithm, self.nhwc = activation, algorithm, nhwc
        down, across = geometry.windows
        self._suits_winograd = (
            down[:3] == across[:3] == (3, 1, down.dilation)
            and geometry.groups == 1
            and geometry.channels <= _winograd.MOST_CHANNELS
        )
        self._is_depthwise = 1 < geometry.groups == geometry.channels == geometry.outputs
        if algorithm == "winograd" and not (self._suits_winograd and down.dilation == 1):
            raise ValueError(
                f"{function}: algorithm 'winograd' needs 3x3 filters, stride, dilation and groups of 1 and "
                f"at most {_winograd.MOST_CHANNELS} channels, not weight {weight.shape}, stride "
                f"{down.stride, across.stride}, dilation {down.dilation, across.dilation} and "
                f"{geometry.groups} groups"
            )
        self._forms: dict[tuple[Any, ...], tuple[np.ndarray, np.ndarray]] = {}

    @classmethod
    def checked(
        cls,
        function: str,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        algorithm: str = "auto",
        channel_axis: int = 1,
        activation: str | None = None,
        negative_slope: float = 0.01,
        **geometry: Any,
    ) -> "Convolver":
        weight = floats(function, "weight", weight)
        choice(function, "algorithm", algorithm, ("auto", "winograd", "direct"))
        found = geometry_of(function, weight.shape, **geometry)
        bias = None if bias is None else shaped(function, "bias", bias, weight.shape[:1])
        fused = fused_activation(function, activation, negative_slope)
        return cls(function, weight, bias, found, fused, algorithm, has_channels_last(function, channel_axis))

    def __call__(
        self, x: ArrayLike, residual: ArrayLike | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        function = self.function
        source = image(NOW, function, x, self.nhwc)
        dtype, shape = source.array.dtype, self.geometry.output_shape(function, source.array.shape)
        if self.algorithm == "winograd" and dtype == FLOAT64:
            raise ValueError(f"{function}: algorithm 'winograd' computes in float32, but x is float64")
        to = Destination(NOW, function, source, shape, out, any_layout=not self._is_depthwise)
        if residual is not None:
            residual = shaped(function, "residual", residual, caller_shape(shape, self.nhwc))
            residual = fitted(NOW, kernel_axes(residual, self.nhwc), dtype, to.planar)
            if out is not None and overlaps_askew(to.array, residual):
                residual = residual.copy("K")
        if shape[0]:
            self._method(dtype, shape)(source, to, residual)
        return to.result()

    def _method(
        self, dtype: np.dtype, shape: Shape
    ) -> Callable[[Image, Destination, np.ndarray | None], None]:
        if self.algorithm == "winograd" or (
            self.algorithm == "auto"
            and self._suits_winograd
            and dtype != FLOAT64
            and _winograd.pays(*self._phases(shape))
        ):
            return self._by_winograd
        return self._by_depthwise if self._is_depthwise else self._by_direct

    def _phases(self, shape: Shape) -> Shape:
        """The sizes of the undilated convolution that Winograd runs for a result of this shape."""
        (batch, outputs, height, width), step = shape, self.geometry.windows[0].dilation
        return batch * step**2, self.geometry.channels, outputs, -(-height // step), -(-width // step)

    def _prepared(self, dtype: np.dtype, prepare: Any, *options: Any) -> tuple[np.ndarray, np.ndarray]:
        """The filters as ``prepare(weight, *options)`` gives them, and the bias."""
        key = (dtype, prepare, *options)
        if key not in self._forms:
            compute = COMPUTE_TYPES[dtype]
            filters = prepare(np.ascontiguousarray(self.weight, compute), *options)
            bias = np.zeros(len(self.weight), compute) if self.bias is None else self.bias.astype(compute)
            self._forms[key] = filters, bias
        return self._forms[key]

    def _by_winograd(self, source: Image, to: Destination, residual: np.ndarray | None) -> None:
        x, kernel = source.array, isa.winograd[source.array.dtype]
        sizes = self._phases(to.array.shape)
        tile, with_blas = _winograd.choose_tile(*sizes), blas.backend(isa.current()) == "blas"
        filters, bias = self._prepared(x.dtype, kernel.transform_filters, tile, with_blas)
        # BLAS may round differently for another block size, and the bits must not follow the threads.
        block = _winograd.block_tiles(tile, 2 if with_blas else get_num_threads(), *sizes)
        plan = (x, source.planar, filters, tile, block, self.geometry.windows)
        with blas.single_threaded_sgemm if with_blas else nullcontext(0) as sgemm:
            kernel.convolve(*plan, sgemm, to.array, to.planar, bias, residual, self.activation)

    def _by_direct(self, source: Image, to: Destination, residual: np.ndarray | None) -> None:
        x, kernel, geometry = source.array, isa.convolution[source.array.dtype], self.geometry
        along_rows = source.planar and to.planar and _rows_pay(geometry, *to.array.shape[2:])
        preparation = (np.copy,) if along_rows else (kernel.pack_filters, geometry.groups)
        filters, bias = self._prepared(x.dtype, *preparation)
        plan = (x, source.planar, filters, along_rows, geometry.windows, geometry.groups)
        kernel.direct(*plan, to.array, to.planar, bias, residual, self.activation)

    def _by_depthwise(self, source: Image, to: Destination, residual: np.ndarray | None) -> None:
        x, kernel = source.array, isa.convolution[source.array.dtype]
        filters, bias = self._prepared(x.dtype, _depthwise_filters, source.planar)
        kernel.depthwise(
            x, source.planar, filters, self.geometry.windows, to.array, bias, residual, self.activation
        )


@lru_cache(256)
def _rows_pay(geometry: Geometry, height: int, width: int) -> bool:
    """Whether a planar image is convolved faster with the lanes along its rows than across the outputs."""
    down, across = geometry.windows
    channels, outputs = geometry.channels // geometry.groups, geometry.outputs // geometry.groups
    depth, halo = channels * down.size * across.size, (across.size - 1) * across.dilation
    # Dilation and great depth would make its patches too large.
    if {down.stride, across.stride, down.dilation, across.dilation} != {1} or depth > 8192:
        return False
    along_rows = depth * (outputs + outputs % 2) * _winograd.in_vectors(height * (width + halo))
    return along_rows < (depth + _TRANSPOSE_COST) * _winograd.in_vectors(outputs) * height * width


def _depthwise_filters(weight: np.ndarray, planar: bool) -> np.ndarray:
    taps = weight.reshape(len(weight), -1)
    return (taps if planar else taps.T).copy()
