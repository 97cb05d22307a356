"""The direct sum from planes to planes, with the lanes along the rows."""

from dataclasses import replace

from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Queue
from fastnorm.launch.conv.algorithms.few_outputs import MOST_TERMS, has_few_outputs
from fastnorm.launch.conv.geometry import in_vectors
from fastnorm.launch.conv.problem import Algorithm, Problem

# What it costs the other kernel to transpose an output, in multiply-adds.
_TRANSPOSE_COST = 12
# More terms would make the patches too large.
_DEEPEST = 8192
# The most terms times their dilation. A patch holds all the inputs between its taps.
_WIDEST_SPAN = 1 << 20


def _depth(problem: Problem) -> int:
    return problem.geometry.channels // problem.geometry.groups * problem.geometry.taps


def _applies(problem: Problem) -> bool:
    if not (problem.x_is_planar and problem.out_is_planar):
        return False
    (_, down, across), depth = problem.windows, _depth(problem)
    allows_stride = depth <= MOST_TERMS and problem.x.dtype == problem.compute_type
    return (
        down.stride == across.stride <= (2 if allows_stride else 1)
        and down.dilation == 1
        and depth <= _DEEPEST
        and depth * across.dilation <= _WIDEST_SPAN
    )


def _cost(problem: Problem) -> float:
    across, depth, (height, width) = problem.windows.across, _depth(problem), problem.nominal_shape[-2:]
    outputs = problem.geometry.outputs // problem.geometry.groups
    # A strided image is taken row by row. Otherwise the places between the rows are computed too.
    halo = -width % 16 if across.stride > 1 else (across.size - 1) * across.dilation * (height > 1)
    along_rows = depth * (outputs + outputs % 2) * in_vectors(height * (width + halo))
    return along_rows / ((depth + _TRANSPOSE_COST) * in_vectors(outputs) * height * width)


def _by_output(_: Queue, weight: Array) -> Array:
    return weight[...]


def pack_by_output(queue: Queue, problem: Problem) -> Array:
    """The kernel reads dense weights as they are, so they may be the caller's own."""
    return problem.apart_from_out(problem.filters.packed(queue, problem.compute_type, _by_output))


def _launch(queue: Queue, problem: Problem, packed: Array) -> None:
    problem.launch(queue, kernels.convolution[problem.x.dtype].direct_rows, packed)


DIRECT_ROWS = Algorithm(_applies, _cost, pack_by_output, _launch)
# The same algorithm, where it is preferred even to Winograd's.
FEW_PLANES = replace(DIRECT_ROWS, applies=lambda problem: has_few_outputs(problem) and _applies(problem))
