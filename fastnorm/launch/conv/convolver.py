"""A convolution's options. A call checks its arrays and hands a Problem to the table of algorithms."""

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import FLOAT64, NEGATIVE_SLOPE, Sizes, choice, floats, remembering, shaped
from fastnorm.arrays.lengths import nominal
from fastnorm.arrays.memory import overlaps_askew
from fastnorm.executor.queue import NOW, Array, Epilogue, Queue
from fastnorm.executor.signatures.base import FusedActivation
from fastnorm.launch.conv import algorithms
from fastnorm.launch.conv.algorithms.winograd import has_3x3_windows
from fastnorm.launch.conv.filters import Filters
from fastnorm.launch.conv.geometry import Geometry, geometry_of
from fastnorm.launch.conv.problem import Problem
from fastnorm.launch.conv.winograd_costs import MOST_CHANNELS
from fastnorm.launch.elementwise.activations import fused_activation
from fastnorm.launch.images import Destination, caller_shape, fitted, has_channels_last, image, kernel_axes
from fastnorm.runtime.precision import PRECISIONS, effective

_geometry_of = remembering(geometry_of)


class Convolver:
    """Runs one convolution, on arrays of any shape that suits its filters."""

    def __init__(
        self,
        function: str,
        filters: Filters,
        geometry: Geometry,
        activation: FusedActivation,
        algorithm: str = "auto",
        nhwc: bool = False,
        precision: str = "default",
    ) -> None:
        self.function, self.filters, self.geometry = function, filters, geometry
        self.activation, self.algorithm, self.nhwc = activation, algorithm, nhwc
        self._precision, self._windows = precision, geometry.as_volume()
        self.effective_precision()
        _, down, across = self._windows
        if algorithm == "winograd" and not (has_3x3_windows(geometry) and down.dilation == 1):
            raise ValueError(
                f"{function}: algorithm 'winograd' needs 3x3 filters, stride, dilation and groups of 1 and "
                f"at most {MOST_CHANNELS} channels, not weight {filters.weight.shape}, stride "
                f"{down.stride, across.stride}, dilation {down.dilation, across.dilation} and "
                f"{geometry.groups} groups"
            )

    @classmethod
    def checked(
        cls,
        function: str,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        algorithm: str = "auto",
        precision: str = "default",
        channel_axis: int = 1,
        activation: str | None = None,
        negative_slope: float = NEGATIVE_SLOPE,
        rank: int = 2,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        output_padding: Sizes | None = None,
    ) -> "Convolver":
        weight = floats(function, "weight", weight)
        choice(function, "algorithm", algorithm, ("auto", "winograd", "direct"))
        choice(function, "precision", precision, PRECISIONS)
        geometry = _geometry_of(
            function, weight.shape, stride, padding, dilation, groups, rank, output_padding
        )
        length = geometry.outputs if output_padding is None else geometry.channels
        bias = None if bias is None else shaped(function, "bias", bias, (length,))
        fused = fused_activation(function, activation, negative_slope)
        return cls(
            function,
            Filters(weight[:, :, None] if rank == 1 else weight, bias),
            geometry,
            fused,
            algorithm,
            has_channels_last(function, channel_axis, rank + 2),
            precision,
        )

    def effective_precision(self) -> str:
        precision = effective(self._precision)
        if precision == "high" and self.algorithm == "winograd":
            raise ValueError(f"{self.function}: algorithm 'winograd' cannot go with precision 'high'")
        return precision

    def __call__(
        self, x: ArrayLike, residual: ArrayLike | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        return self.job(NOW, x, residual, out, in_plan=False)  # type: ignore[arg-type, return-value]

    def job(
        self,
        queue: Queue,
        x: Array,
        residual: Array | None,
        out: Array | None,
        epilogue: Epilogue | None = None,
        *,
        in_plan: bool,
    ) -> Array:
        """`in_plan` and not the queue decides the algorithm, so a recorded eager call keeps its bits."""
        function, nhwc, geometry = self.function, self.nhwc, self.geometry
        source = image(queue, function, x, nhwc, geometry.ndim)
        dtype, shape = source.array.dtype, geometry.output_shape(function, source.array.shape)
        if self.algorithm == "winograd" and dtype == FLOAT64:
            raise ValueError(f"{function}: algorithm 'winograd' computes in float32, but x is float64")
        to = Destination(queue, function, source, shape, out, not geometry.is_depthwise)
        if residual is not None:
            if queue is NOW:
                residual = shaped(function, "residual", residual, caller_shape(shape, nhwc))
            residual = fitted(queue, kernel_axes(residual, nhwc), dtype, to.planar)
            if out is not None and isinstance(residual, np.ndarray) and overlaps_askew(to.array, residual):
                residual = residual.copy("K")
        if shape[0] == 0:
            return to.result()
        if epilogue and nhwc:
            epilogue = epilogue._replace(operands=[kernel_axes(array, nhwc) for array in epilogue.operands])
        precision = self.effective_precision()
        problem = Problem(
            x=source.array,
            residual=residual,
            out=to.array,
            x_is_planar=source.planar,
            out_is_planar=to.planar,
            filters=self.filters,
            geometry=geometry,
            windows=self._windows,
            activation=self.activation,
            epilogue=epilogue,
            nominal_shape=tuple(max(nominal(length), 1) for length in shape) if in_plan else shape,
            requested="direct" if precision == "high" else self.algorithm,
            precision=precision,
            in_plan=in_plan,
        )
        algorithms.convolve(queue, problem)
        return to.result()
