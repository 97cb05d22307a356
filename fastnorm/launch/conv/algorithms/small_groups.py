"""A channels-last image in groups of 4 or 8 channels, which each lie within one vector."""

from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Queue
from fastnorm.executor.signatures.convolution import GroupPackingCall
from fastnorm.launch.conv.geometry import in_vectors
from fastnorm.launch.conv.problem import Algorithm, Problem
from fastnorm.launch.matmul.packing import panels

_WIDTHS = 4, 8


def _applies(problem: Problem) -> bool:
    _, _, channels, outputs, groups = problem.geometry
    return (
        groups > 1
        and channels == outputs
        and channels // groups in _WIDTHS
        and channels // groups <= kernels.products[problem.compute_type].lanes
        and not problem.x_is_planar
        and problem.geometry.ndim == 4
    )


def _cost(problem: Problem) -> float:
    """The direct sum idles the lanes that a group does not fill, and is slower at a stride."""
    width = problem.geometry.channels // problem.geometry.groups
    return width / kernels.products[problem.compute_type].lanes / problem.windows.across.stride


def _by_shift(queue: Queue, weight: Array) -> Array:
    channels, width = weight.shape[:2]
    packed = panels(queue, in_vectors(channels), weight.size // channels, weight.dtype)
    call = GroupPackingCall(weight=weight.reshape(channels, width, -1), packed=packed)
    queue.launch(kernels.convolution[weight.dtype].pack_small_groups, call)
    return packed


def _pack(queue: Queue, problem: Problem) -> Array:
    return problem.filters.packed(queue, problem.compute_type, _by_shift)


def _launch(queue: Queue, problem: Problem, packed: Array) -> None:
    problem.launch(queue, kernels.convolution[problem.x.dtype].small_groups, packed)


SMALL_GROUPS = Algorithm(_applies, _cost, _pack, _launch)
