"""The table of convolution algorithms. Each is a row here and a file beside this one."""

import math
from dataclasses import replace
from functools import partial

from fastnorm.arrays.lengths import is_free
from fastnorm.executor.queue import Queue
from fastnorm.launch.conv.algorithms.depthwise import DEPTHWISE, DEPTHWISE_RINGS, DEPTHWISE_VOLUME
from fastnorm.launch.conv.algorithms.direct import DIRECT
from fastnorm.launch.conv.algorithms.direct_int16 import DIRECT_INT16
from fastnorm.launch.conv.algorithms.direct_rows import DIRECT_ROWS, FEW_PLANES
from fastnorm.launch.conv.algorithms.few_outputs import FEW_OUTPUTS
from fastnorm.launch.conv.algorithms.pointwise import POINTWISE
from fastnorm.launch.conv.algorithms.pointwise_int8 import POINTWISE_INT8
from fastnorm.launch.conv.algorithms.small_groups import SMALL_GROUPS
from fastnorm.launch.conv.algorithms.winograd import WINOGRAD
from fastnorm.launch.conv.algorithms.winograd_1d import WINOGRAD_1D
from fastnorm.launch.conv.algorithms.winograd_int16 import WINOGRAD_INT16
from fastnorm.launch.conv.problem import Problem
from fastnorm.launch.conv.winograd_parts import LONG_SIGNAL, shortest_paying

# In order of preference. Each cost is tuned against the direct sums', and not against the other rows'.
ALGORITHMS = (
    DEPTHWISE_VOLUME,
    DEPTHWISE_RINGS,
    DEPTHWISE,
    SMALL_GROUPS,
    POINTWISE_INT8,
    WINOGRAD_INT16,
    WINOGRAD_1D,
    DIRECT_INT16,
    POINTWISE,
    FEW_OUTPUTS,
    FEW_PLANES,
    WINOGRAD,
    DIRECT_ROWS,
)


def _launch_first(queue: Queue, problem: Problem) -> None:
    """Launch the first algorithm that applies, beats the direct sum and takes the weights."""
    for algorithm in ALGORITHMS:
        if algorithm.applies(problem) and algorithm.cost(problem) < 1 and algorithm.attempt(queue, problem):
            return
    DIRECT.attempt(queue, problem)


def convolve(queue: Queue, problem: Problem) -> None:
    """A plan records two algorithms for a signal of free length, if short and long ones need their own."""
    batch, _, *lengths = problem.out.shape
    if problem.in_plan and is_free(lengths[-1]) and (shortest := shortest_paying(problem.geometry)):
        *others, width = problem.nominal_shape
        problem = replace(problem, nominal_shape=(*others, max(width, LONG_SIGNAL)))
        if WINOGRAD_1D.applies(problem) and WINOGRAD_1D.cost(problem) < 1:
            short = partial(_launch_first, queue, replace(problem, requested="direct"))
            queue.choose(
                queue.is_below(batch * math.prod(lengths), shortest),
                short,
                partial(_launch_first, queue, problem),
            )
            return
    _launch_first(queue, problem)
