"""Winograd's method along one axis, for signals and for the windows that are not 3x3 at stride 1."""

from functools import partial
from typing import NamedTuple

from fastnorm import blas
from fastnorm.arrays.arguments import FLOAT32
from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Queue
from fastnorm.executor.signatures.convolution import Windows
from fastnorm.executor.signatures.winograd import FilterTransform1dCall, Parts, Winograd1dCall
from fastnorm.launch.conv import winograd_parts
from fastnorm.launch.conv.algorithms.direct_int16 import direct_cost
from fastnorm.launch.conv.algorithms.direct_rows import DIRECT_ROWS
from fastnorm.launch.conv.algorithms.few_outputs import has_few_outputs
from fastnorm.launch.conv.algorithms.winograd import has_3x3_windows
from fastnorm.launch.conv.problem import Algorithm, Problem
from fastnorm.launch.conv.winograd_guard import allows_winograd, guard_gains, launch_guarded
from fastnorm.launch.matmul.packing import panels
from fastnorm.runtime import isa

# On a signal, int16 takes so much longer than its estimate, since few taps share each quantized input.
_INT16_ON_SIGNALS = 1.35


class _Transformed(NamedTuple):
    packed: Array
    parts: Parts
    gains: Array
    for_blas: bool


def _applies(problem: Problem) -> bool:
    geometry = problem.geometry
    return (
        allows_winograd(problem)
        and winograd_parts.can_transform(geometry)
        and not (has_3x3_windows(geometry) or has_few_outputs(problem))
    )


def _choice(problem: Problem) -> tuple[float, Parts | None]:
    sheets = winograd_parts.sheets_of(problem.geometry, problem.nominal_shape)
    return winograd_parts.choose_parts(sheets, problem.in_plan, problem.packs_every_time)


def _cost(problem: Problem) -> float:
    """It must also beat the other direct sums, which come later in the table."""
    along_rows = DIRECT_ROWS.cost(problem) if DIRECT_ROWS.applies(problem) else 1
    handicap = _INT16_ON_SIGNALS if problem.geometry.is_one_row else 1
    return _choice(problem)[0] / min(direct_cost(problem) * handicap, along_rows, 1)


def _transform_filters(queue: Queue, weight: Array, windows: Windows, parts: Parts, for_blas: bool) -> Array:
    (outputs, channels), (deep, down, across) = weight.shape[:2], windows
    window, beside = (down, across.size) if down.size > 1 else (across, 1)
    packed = panels(queue, outputs, parts.planes * deep.size * beside * channels, FLOAT32, lasts=True)
    weight = weight.reshape(outputs, channels, deep.size, window.size, beside)
    call = FilterTransform1dCall(
        weight=weight, packed=packed, stride=window.stride, for_blas=for_blas, parts=parts
    )
    queue.launch(kernels.products[FLOAT32].transform_filters_1d, call)
    return packed


def _pack(queue: Queue, problem: Problem) -> _Transformed | None:
    filters, parts, for_blas = problem.filters, _choice(problem)[1], blas.backend(isa.current()) == "blas"
    if parts is None or winograd_parts.may_read_only_padding(problem.geometry):
        return None
    if (gains := guard_gains(queue, filters)) is None:
        return None
    windows = winograd_parts.unpadded_windows(problem.geometry)
    packed = filters.packed(queue, FLOAT32, _transform_filters, windows, parts, for_blas)
    return _Transformed(packed, parts, gains, for_blas)


def _launch(queue: Queue, problem: Problem, transformed: _Transformed) -> None:
    packed, parts, gains, for_blas = transformed
    queue.note(f"F({parts.tile},{parts.taps})")
    binder = kernels.winograd[problem.x.dtype].convolve_1d
    launch_guarded(queue, problem, binder, partial(Winograd1dCall, parts=parts), packed, gains, for_blas)


WINOGRAD_1D = Algorithm(_applies, _cost, _pack, _launch)
