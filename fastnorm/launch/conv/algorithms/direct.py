"""The direct sum, with the lanes across the outputs. It serves every convolution."""

import math
from functools import partial

import numpy as np

from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Queue
from fastnorm.launch.conv.filters import Filters, Unpack
from fastnorm.launch.conv.problem import Algorithm, Problem
from fastnorm.launch.matmul.packing import packed_filters, unpack


def _unpacker(filters: Filters, packed: np.ndarray) -> Unpack | None:
    if not (isinstance(filters.weight, np.ndarray) and filters.weight.flags.c_contiguous):
        return None
    unpack_matrix = partial(unpack, kernels.products[packed.dtype], packed)
    return lambda weight: unpack_matrix(weight.reshape(len(weight), -1), math.prod(weight.shape[1:]))


def _packed_to_last(queue: Queue, weight: Array, groups: int) -> Array:
    return packed_filters(queue, weight, groups, lasts=True)


def pack_panels(queue: Queue, filters: Filters, dtype: np.dtype, groups: int) -> Array:
    return filters.packed(queue, dtype, _packed_to_last, groups, unpacker=_unpacker if groups == 1 else None)


def has_panels(filters: Filters, dtype: np.dtype, groups: int) -> bool:
    return filters.has_packed(dtype, _packed_to_last, groups)


def _pack(queue: Queue, problem: Problem) -> Array:
    return pack_panels(queue, problem.filters, problem.compute_type, problem.geometry.groups)


def _launch(queue: Queue, problem: Problem, packed: Array) -> None:
    problem.launch(queue, kernels.convolution[problem.x.dtype].direct, packed)


DIRECT = Algorithm(lambda _: True, lambda _: 1, _pack, _launch)
