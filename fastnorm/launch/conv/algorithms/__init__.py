"""The table of convolution algorithms. Each is a row here and a file beside this one."""

from fastnorm.executor.queue import Queue
from fastnorm.launch.conv.algorithms.depthwise import DEPTHWISE, DEPTHWISE_RINGS, DEPTHWISE_VOLUME
from fastnorm.launch.conv.algorithms.direct import DIRECT
from fastnorm.launch.conv.algorithms.direct_int16 import DIRECT_INT16
from fastnorm.launch.conv.algorithms.direct_rows import DIRECT_ROWS, FEW_PLANES
from fastnorm.launch.conv.algorithms.few_outputs import FEW_OUTPUTS
from fastnorm.launch.conv.algorithms.pointwise import POINTWISE
from fastnorm.launch.conv.algorithms.small_groups import SMALL_GROUPS
from fastnorm.launch.conv.algorithms.winograd import WINOGRAD
from fastnorm.launch.conv.algorithms.winograd_1d import WINOGRAD_1D
from fastnorm.launch.conv.algorithms.winograd_int16 import WINOGRAD_INT16
from fastnorm.launch.conv.problem import Problem

# In order of preference. Each cost is tuned against the direct sum's, and not against the other rows'.
ALGORITHMS = (
    DEPTHWISE_VOLUME,
    DEPTHWISE_RINGS,
    DEPTHWISE,
    SMALL_GROUPS,
    WINOGRAD_INT16,
    WINOGRAD_1D,
    DIRECT_INT16,
    POINTWISE,
    FEW_OUTPUTS,
    FEW_PLANES,
    WINOGRAD,
    DIRECT_ROWS,
)


def convolve(queue: Queue, problem: Problem) -> None:
    """Launch the first algorithm that applies, beats the direct sum and takes the weights."""
    for algorithm in ALGORITHMS:
        if algorithm.applies(problem) and algorithm.cost(problem) < 1 and algorithm.attempt(queue, problem):
            return
    DIRECT.attempt(queue, problem)
