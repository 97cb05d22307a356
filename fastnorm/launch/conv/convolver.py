"""A convolution's options, and the choice of its kernel."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnorm import blas
from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT32, FLOAT64, Shape, choice, floats, shaped
from fastnorm.arrays.lengths import nominal
from fastnorm.arrays.memory import overlaps, overlaps_askew
from fastnorm.arrays.region import Region
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Epilogue, Queue, Work
from fastnorm.executor.signatures.base import FusedActivation
from fastnorm.launch.conv import winograd as _winograd
from fastnorm.launch.conv.filters import (
    Filters,
    by_output,
    by_output_and_tap,
    by_shift,
    by_tap,
    transformed,
)
from fastnorm.launch.conv.geometry import POINT, Geometry, geometry_of
from fastnorm.launch.conv.window_parts import part_offsets, transformed_parts
from fastnorm.launch.elementwise.activations import NO_ACTIVATION, fused_activation
from fastnorm.launch.elementwise.copies import copied, copy, deliver
from fastnorm.launch.elementwise.machine import run_program
from fastnorm.launch.elementwise.terms import BOOL
from fastnorm.launch.images import (
    Destination,
    Image,
    caller_axes,
    caller_shape,
    fitted,
    has_channels_last,
    image,
    image_order,
    is_matrix,
    kernel_axes,
)
from fastnorm.launch.matmul import integers
from fastnorm.launch.matmul.integer_weights import quantizing_pays
from fastnorm.launch.matmul.packing import packed_filters, pairs_pay
from fastnorm.launch.matmul.products import linear
from fastnorm.runtime import isa
from fastnorm.runtime.precision import PRECISIONS, effective

# In multiply-adds for each output.
_TRANSPOSE_COST = 12
# The product has methods of its own for so few rows.
_FEW_PIXELS = 16
# Widths that have a kernel of their own, if they fit in a vector.
_NARROW_GROUPS = 4, 8
# With so few, finishing the sums in their registers saves more than pairing the terms.
_FEW_CHANNELS = 128
# The most that are summed without a break.
_FEW_TERMS = 256
_FEW_OUTPUTS = 4
# Terms times their dilation. A patch along the rows holds all the inputs between its taps.
_WIDEST_SPAN = 1 << 20
# Of summing a vector's lanes, in multiply-adds of vectors.
_FOLDING_COST = 4


class Convolver:
    """Runs one convolution. In a plan, nominal lengths choose the kernel, so one form serves every shape."""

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
        self._precision = precision
        self.effective_precision()
        self._deep, down, across = (POINT, *geometry.windows)[-3:]
        self._suits_winograd = (
            down[:3] == across[:3] == (3, 1, down.dilation)
            and geometry.groups == 1
            and geometry.channels * self._deep.size <= _winograd.MOST_CHANNELS
        )
        splits = min(down.size, across.size) > 1 == down.dilation == across.dilation == geometry.groups
        self._parts = 0
        if splits and geometry.ndim == 4 and not self._suits_winograd:
            self._parts = math.prod(len(part_offsets(*one[:2])) for one in (down, across))
        self._is_depthwise = geometry.is_depthwise
        if algorithm == "winograd" and not (self._suits_winograd and down.dilation == 1):
            raise ValueError(
                f"{function}: algorithm 'winograd' needs 3x3 filters, stride, dilation and groups of 1 and "
                f"at most {_winograd.MOST_CHANNELS} channels, not weight {filters.weight.shape}, stride "
                f"{down.stride, across.stride}, dilation {down.dilation, across.dilation} and "
                f"{geometry.groups} groups"
            )
        self._numbers = (activation[0], *geometry.window_numbers())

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
        negative_slope: float = 0.01,
        rank: int = 2,
        **geometry: Any,
    ) -> "Convolver":
        weight = floats(function, "weight", weight)
        choice(function, "algorithm", algorithm, ("auto", "winograd", "direct"))
        choice(function, "precision", precision, PRECISIONS)
        found = geometry_of(function, weight.shape, rank=rank, **geometry)
        length = found.channels if "output_padding" in geometry else found.outputs
        bias = None if bias is None else shaped(function, "bias", bias, (length,))
        fused = fused_activation(function, activation, negative_slope)
        return cls(
            function,
            Filters(weight[:, :, None] if rank == 1 else weight, bias),
            found,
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
        return self.job(NOW, x, residual, out)

    def job(
        self,
        queue: Queue,
        x: Array,
        residual: Array | None,
        out: Array | None,
        epilogue: Epilogue | None = None,
    ) -> Array:
        function, nhwc, geometry = self.function, self.nhwc, self.geometry
        source = image(queue, function, x, nhwc, geometry.ndim)
        dtype, shape = source.array.dtype, geometry.output_shape(function, source.array.shape)
        if self.algorithm == "winograd" and dtype == FLOAT64:
            raise ValueError(f"{function}: algorithm 'winograd' computes in float32, but x is float64")
        to = Destination(queue, function, source, shape, out, not self._is_depthwise)
        if residual is not None:
            if queue is NOW:
                residual = shaped(function, "residual", residual, caller_shape(shape, nhwc))
            residual = fitted(queue, kernel_axes(residual, nhwc), dtype, to.planar)
            if out is not None and overlaps_askew(to.array, residual):
                residual = residual.copy("K")
        if shape[0] == 0:
            return to.result()
        if (
            self._is_depthwise
            and geometry.ndim == 5
            and (self._deep, geometry.padding_after[0]) != (POINT, 0)
        ):
            self._layer_by_layer(queue, source.array, residual, to, epilogue)
            return to.result()
        if queue is not NOW:
            shape = tuple(max(nominal(length), 1) for length in shape)
        precision = self.effective_precision()
        algorithm = "direct" if precision == "high" else self.algorithm
        narrows = precision == "fast" and geometry.groups == 1 and geometry.ndim == 4
        narrows = narrows and quantizing_pays(geometry.channels, geometry.outputs, dtype)
        # Winograd's lanes run across the outputs, so very few are better summed directly.
        is_thin = algorithm != "winograd" and geometry.groups == 1 and geometry.outputs <= _FEW_OUTPUTS
        by_dots = is_thin and not source.planar and self._dots_pay(shape[-1], dtype)
        by_rows = is_thin and source.planar and to.planar and self._goes_along_rows(shape, dtype)
        is_direct = dtype == FLOAT64 or by_dots or by_rows
        tile = 0 if is_direct else self._tile(shape, algorithm, narrows, queue is not NOW)
        if narrows and not (self.filters.narrow_tiles(tile) if tile else self.filters.narrowed()):
            narrows = False
            tile = 0 if is_direct else self._tile(shape, algorithm, False, queue is not NOW)
        operands = queue, source.array, residual, to.array, epilogue
        if tile and (gains := self.filters.tile_gains(queue)) is not None:
            self._by_tiles(queue, source, residual, to, epilogue, tile, gains, narrows)
        elif narrows and not tile:
            self._on_integers(*operands)
        elif queue is NOW or not self._as_product(*operands, algorithm):
            self._directly(queue, source, residual, to, epilogue, shape, by_dots)
        return to.result()

    def _followed(self, to: Destination, epilogue: Epilogue | None) -> list[Array]:
        """The arrays of the epilogue's program."""
        return [to.array, *(kernel_axes(one, self.nhwc) for one in epilogue.operands)] if epilogue else []

    def _bias(self, queue: Queue, to: Destination) -> Array:
        bias = self.filters.bias_in(queue, COMPUTE_TYPES[to.array.dtype])
        return bias.copy() if queue is NOW and overlaps(to.array, bias) else bias

    def _directly(
        self,
        queue: Queue,
        source: Image,
        residual: Array | None,
        to: Destination,
        epilogue: Epilogue | None,
        shape: Shape,
        by_dots: bool,
    ) -> None:
        dtype, geometry = source.array.dtype, self.geometry
        compute = COMPUTE_TYPES[dtype]
        if by_dots:
            kernel = kernels.convolution[dtype].few_outputs
            filters = self.filters.form(queue, compute, by_output_and_tap)
        else:
            kernel, filters = self._direct_kernel(queue, dtype, shape, source.planar, to.planar)
        if queue is NOW and overlaps(to.array, filters):
            filters = filters.copy()
        arrays, followed = (
            [source.array, filters, self._bias(queue, to), residual, to.array],
            self._followed(to, epilogue),
        )
        numbers = source.planar, to.planar, *self._numbers, geometry.groups, kernels.products[compute].product
        # The rows of a volume's channel are not one span.
        if epilogue and not (self._is_depthwise and to.planar and geometry.ndim == 5):
            queue.launch(kernel, arrays + followed, numbers, self.activation[1:], epilogue.program)
            return
        queue.launch(kernel, arrays, numbers, self.activation[1:])
        if epilogue:
            run_program(queue, epilogue.program, followed)

    def _by_tiles(
        self,
        queue: Queue,
        source: Image,
        residual: Array | None,
        to: Destination,
        epilogue: Epilogue | None,
        tile: int,
        gains: Array,
        narrows: bool,
    ) -> None:
        """Winograd's method, and then direct sums for any tiles that it found uneven."""
        dtype, windows, filters = source.array.dtype, self.geometry.windows, self.filters
        if queue is NOW and overlaps(to.array, filters.weight):
            filters = Filters(filters.weight.copy(), None)
        with_blas = not narrows and self._deep.size == 1 and blas.backend(isa.current()) == "blas"
        if narrow := narrows and filters.narrow_tiles(tile):
            queue.note("int16")
            (form, balance), narrowing = narrow, isa.integers().quantizer
        else:
            make, strides = (
                (transformed_parts, [one.stride for one in windows]) if self._parts else (transformed, [])
            )
            form, balance, narrowing = filters.form(queue, FLOAT32, make, tile, with_blas, *strides), None, 0
        images, _, _, height, width = self._phases(to.array.shape)
        uneven, flag = queue.empty((images, -(-height // tile), -(-width // tile)), BOOL), queue.flag()
        followed = self._followed(to, epilogue)
        # The outputs of a dilated tile are no box.
        program = epilogue.program if epilogue and windows[-1].dilation == 1 else None
        x, others = source.array, (self._bias(queue, to), residual, to.array)
        last = () if program is None else followed
        numbers, reals = (source.planar, to.planar, *self._numbers, tile), self.activation[1:]
        with queue.within(blas.single_threaded_sgemm) if with_blas else nullcontext(0) as sgemm:
            arrays = x, form, *others, gains, uneven, flag, balance, *last
            own = kernels.products[FLOAT32].product, sgemm, narrowing
            queue.launch(kernels.winograd[dtype].convolve, arrays, (*numbers, *own), reals, program)
        mending = partial(_mending, filters, dtype, numbers, reals, program)
        queue.rarely(flag, mending, (x, *others, uneven, *last), filters.weight)
        if epilogue and program is None:
            run_program(queue, epilogue.program, followed)

    def _goes_along_rows(self, shape: Shape, dtype: np.dtype) -> bool:
        """Whether a direct sum from planes to planes has its lanes along the rows."""
        (*_, down, across), _, channels, outputs, groups = self.geometry
        depth, (height, width) = channels // groups * self._deep.size * down.size * across.size, shape[-2:]
        if down.stride == across.stride == 1:
            halo = (across.size - 1) * across.dilation if height > 1 else 0
        elif down.stride == across.stride == 2 and depth <= _FEW_TERMS and dtype == COMPUTE_TYPES[dtype]:
            halo = -width % 16  # it is taken row by row
        else:
            return False
        fits = down.dilation == 1 and depth * across.dilation <= _WIDEST_SPAN
        return fits and _rows_pay(depth, outputs // groups, halo, height, width)

    def _dots_pay(self, width: int, dtype: np.dtype) -> bool:
        """Whether a channels-last image is convolved faster with the lanes across its channels."""
        windows, _, channels, outputs, _ = self.geometry
        lanes, taps = kernels.products[COMPUTE_TYPES[dtype]].lanes, math.prod(one.size for one in windows)
        terms = taps * -(-channels // lanes)
        dots = (terms + _FOLDING_COST) * outputs * (width + -width % lanes)
        return terms <= _FEW_TERMS and dots < taps * channels * -(-outputs // lanes) * width

    def _tile(self, shape: Shape, algorithm: str, narrows: bool, in_plan: bool) -> int:
        """Winograd's, or 0 for a direct sum."""
        if algorithm == "direct":
            return 0
        if self._suits_winograd:
            sizes = self._phases(shape)
            pays = algorithm == "winograd" or _winograd.pays(*sizes, in_plan)
            return _winograd.choose_tile(*sizes, narrows, in_plan) if pays else 0
        if self._parts and not narrows:
            taps = math.prod(one.size for one in self.geometry.windows)
            return _winograd.tile_for_parts(*self._phases(shape), self._parts, taps, in_plan)
        return 0

    def _layer_by_layer(
        self, queue: Queue, x: Array, residual: Array | None, to: Destination, epilogue: Epilogue | None
    ) -> None:
        """A volume's depthwise convolution is a sum of those of its planes, one for each layer of taps."""
        (layers, stride, dilation, before), geometry, out = self._deep, self.geometry, to.array
        dtype, order, span = (
            COMPUTE_TYPES[x.dtype],
            image_order(to.planar, 5),
            (out.shape[2] - 1) * stride + 1,
        )
        end = before + x.shape[2]
        depth = end + max(geometry.padding_after[0], 0)
        padded = queue.empty((*x.shape[:2], depth, *x.shape[3:]), dtype, order)
        for margin in (padded[:, :, :before], padded[:, :, end:]):
            copy(queue, margin, np.zeros((), dtype))
        copy(queue, padded[:, :, before:end], x)
        in_place = out.dtype == dtype and not (queue is NOW and overlaps(out, self.filters.weight))
        total = out if in_place else queue.empty(out.shape, dtype, order)
        flat = geometry._replace(
            windows=(POINT, *geometry.windows[1:]), padding_after=(0, *geometry.padding_after[1:])
        )
        for layer in range(layers):
            filters = self.filters.part(("layer", layer), partial(self.filters.layer, layer))
            activation = self.activation if layer == layers - 1 else NO_ACTIVATION
            planes = padded[:, :, layer * dilation : layer * dilation + span : stride]
            Convolver(self.function, filters, flat, activation).job(queue, planes, residual, total)
            residual = total
        deliver(queue, total, out)
        if epilogue:
            run_program(
                queue, epilogue.program, [out, *(kernel_axes(one, self.nhwc) for one in epilogue.operands)]
            )

    def _with_channels_last(
        self, x: Array, residual: Array, out: Array, epilogue: Epilogue | None
    ) -> tuple[Any, ...]:
        if epilogue and not self.nhwc:
            epilogue = epilogue._replace(operands=[caller_axes(one, True) for one in epilogue.operands])
        return *(None if one is None else caller_axes(one, True) for one in (x, residual, out)), epilogue

    def _on_integers(
        self, queue: Queue, x: Array, residual: Array, out: Array, epilogue: Epilogue | None
    ) -> None:
        x, residual, out, epilogue = self._with_channels_last(x, residual, out, epilogue)
        bias = self.filters.bias_in(queue, FLOAT32).reshape(-1)
        bias = bias.copy() if queue is NOW else bias  # `out` may share its memory
        finish = integers.OutputStage(None, bias, residual, self.activation, epilogue)
        weights = self.filters.narrowed()
        assert weights is not None
        integers.convolve(queue, x, None, weights, self.geometry.windows, out, finish)

    def _as_product(
        self, queue: Queue, x: Array, residual: Array, out: Array, epilogue: Epilogue | None, algorithm: str
    ) -> bool:
        """Run a 1x1 convolution as a linear layer, if its pixels are the rows of a matrix."""
        windows, after, channels, outputs, groups = self.geometry
        if groups != 1 or any((one.size, one.padding, end) != (1, 0, 0) for one, end in zip(windows, after)):
            return False
        if x.dtype != FLOAT32 or Region in (type(self.filters.weight), type(self.filters.bias)):
            return False
        if not all(one is None or is_matrix(one) for one in (x, residual, out)):
            return False
        pixels = nominal(out.size) // outputs
        pairs = (
            algorithm == "auto" and channels > _FEW_CHANNELS and pairs_pay(pixels, channels, outputs, x.dtype)
        )
        if not pairs and pixels > _FEW_PIXELS:
            return False
        x = x[(..., *(slice(None, None, one.stride) for one in windows))]
        x = x if is_matrix(x) else copied(queue, x, x.dtype, image_order(False, x.ndim))
        x, residual, out, epilogue = self._with_channels_last(x, residual, out, epilogue)
        linear(queue, x, self.filters.as_matrix(pairs), None, residual, self.activation, out, epilogue)
        return True

    def _phases(self, shape: Shape) -> Shape:
        """The sizes of the undilated convolution that Winograd runs for a result of this shape."""
        (batch, outputs, *planes, height, width), step = shape, self.geometry.windows[-1].dilation
        channels = self.geometry.channels * self._deep.size
        return batch * math.prod(planes) * step**2, channels, outputs, -(-height // step), -(-width // step)

    def _direct_kernel(
        self, queue: Queue, dtype: np.dtype, shape: Shape, from_planes: bool, to_planes: bool
    ) -> tuple[int, Array]:
        """And the filters that it reads."""
        module, compute, form = kernels.convolution[dtype], COMPUTE_TYPES[dtype], self.filters.form
        (*_, down, across), _, channels, outputs, groups = self.geometry
        if self._is_depthwise:
            kernel = module.depthwise_3x3 if down[:2] == across[:2] == (3, 1) else module.depthwise
            if not from_planes and across.size in (3, 5, 7) and across.stride <= 2 and across.dilation == 1:
                is_square = down[:3] == across[:3] and across.size == 3
                kernel = module.depthwise_bands if is_square else module.depthwise_runs
            return kernel, form(queue, compute, by_output if from_planes else by_tap)
        if groups > 1 and channels == outputs and channels // groups in _NARROW_GROUPS and not from_planes:
            is_known = type(self.filters.weight) is not Region
            if is_known and channels // groups <= kernels.products[compute].lanes and self.geometry.ndim == 4:
                return module.narrow_groups, form(queue, compute, by_shift)
        if from_planes and to_planes and self._goes_along_rows(shape, dtype):
            return module.direct_rows, form(queue, compute, by_output)
        return module.direct, form(queue, compute, packed_filters, groups)


def _mending(
    filters: Filters,
    dtype: np.dtype,
    numbers: Sequence[int],
    reals: Sequence[float],
    program: np.ndarray | None,
    queue: Queue,
) -> Work:
    """What sums the uneven tiles directly. Most data has none, so its form of the filters is made late."""
    kernel, form = kernels.convolution[dtype].mending, filters.form(queue, FLOAT32, packed_filters, 1)
    numbers = *numbers, kernels.products[FLOAT32].product
    return lambda arrays: queue.launch(kernel, (arrays[0], form, *arrays[1:]), numbers, reals, program)


@lru_cache(256)
def _rows_pay(depth: int, outputs: int, halo: int, height: int, width: int) -> bool:
    """Whether a planar image is convolved faster with the lanes along its rows than across the outputs."""
    along_rows = depth * (outputs + outputs % 2) * _winograd.in_vectors(height * (width + halo))
    across_outputs = (depth + _TRANSPOSE_COST) * _winograd.in_vectors(outputs) * height * width
    # Great depth would make its patches too large.
    return depth <= 8192 and along_rows < across_outputs
